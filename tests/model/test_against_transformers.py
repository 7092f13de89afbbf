import pytest
import torch
import transformers

import dsv3

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 80,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "max_position_embeddings": 640,
    "initializer_range": 0.15,
}


def yarn(**fields):
    stretch = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 16}
    return {"rope_parameters": stretch | {"rope_theta": 100.0} | fields}


def experts(total, chosen, groups, kept, **more):
    names = "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"
    return dict(zip(names, (total, chosen, groups, kept), strict=True)) | more


V2 = {"topk_method": "greedy", "n_shared_experts": 2}
MODELS = {
    "v3": ("V3", experts(16, 4, 4, 2) | yarn(mscale=1.0, mscale_all_dim=1.0)),
    "v2-lite": (
        "V2",
        experts(8, 3, 1, 1, q_lora_rank=None, **V2) | yarn(mscale=0.707, mscale_all_dim=0.707),
    ),
    "kimi": (
        "V3",
        experts(12, 6, 1, 1, routed_scaling_factor=2.827)
        | yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0),
    ),
    "v2-groups": (
        "V2",
        experts(12, 3, 4, 2, topk_method="group_limited_greedy", routed_scaling_factor=16.0),
    ),
    "tied-halves-unnormalised": (
        "V3",
        experts(8, 2, 2, 1, tie_word_embeddings=True, rope_interleave=False, norm_topk_prob=False)
        | yarn(truncate=False)
        | {"rms_norm_eps": 0.05, "pad_token_id": 7},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def oracle(request, tmp_path_factory):
    """A folder that transformers wrote, and its logits and gradients under a random upstream."""
    version, fields = MODELS[request.param]
    torch.manual_seed(1)
    config = getattr(transformers, f"Deepseek{version}Config")(**SIZES | fields)
    model = getattr(transformers, f"Deepseek{version}ForCausalLM")(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.normal_(0 if "bias" in name else 1, 0.1)
    folder = tmp_path_factory.mktemp("oracle")
    model.save_pretrained(folder)
    tokens, upstream = torch.randint(101, (2, 21)), torch.randn(2, 101, 21).mT
    tokens[:, 0] = 7
    logits = model(tokens).logits
    logits.backward(upstream)
    gradients = {name: p.grad for name, p in model.named_parameters()}
    for name in [name for name in gradients if name.endswith("gate_up_proj")]:
        halves = gradients.pop(name).chunk(2, 1)
        gradients[name.replace("gate_up", "gate")], gradients[name.replace("gate_up", "up")] = (
            halves
        )
    return folder, tokens, upstream, logits.detach(), gradients


@pytest.mark.filterwarnings("ignore:.*prediction")
@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_logits_and_every_gradient_match(oracle, backend):
    folder, tokens, upstream, expected, gradients = oracle
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = dsv3.load_pretrained(folder, backend=backend, device=device)
    logits = model(tokens.to(device))
    logits.backward(upstream.to(device))
    ours = {name: p.grad for name, p in model.named_parameters()}
    assert ours.keys() == gradients.keys()
    for name, theirs in {"logits": expected, **gradients}.items():
        error = (ours.get(name, logits).cpu() - theirs).abs().max() / theirs.abs().max()
        assert error < 1e-4, name
