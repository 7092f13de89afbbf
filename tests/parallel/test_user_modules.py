"""What a user adds is run on one rank as plain autograd would run it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel

import dsv3
from dsv3 import Layout, Trainer
from dsv3.errors import UsageError
from tests.parallel.additions import CONFIG, Adapted, model_with

TOKENS = torch.randint(CONFIG.vocab_size, (4, 8), generator=torch.Generator().manual_seed(0))
SCORED = torch.arange(8) < torch.tensor([[8], [5], [8], [3]])
PROMPTS = [[1, 2, 3, 4, 5], [7, 8]]


def share(x, model):
    dp = model.parallel.mesh["dp"] if hasattr(model, "parallel") else None
    return x.chunk(dp.size)[dp.index] if dp else x


def step(model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1)):
    """SGD at a rate of 1, so that the weights show the gradients."""
    trainer = Trainer(model, optimizer(model), clip=None, micro_batch_size=1)
    losses = trainer.forward_backward(share(TOKENS, model), share(SCORED, model))
    trainer.step()
    return losses


@pytest.mark.parametrize("addition", ["subclass", "root_hook", "wrapped_linears", "z_loss"])
def test_the_trainer_follows_the_models_own_forward(addition):
    model, twin = model_with(addition), model_with(addition)
    for each in model, twin:
        each.config = replace(CONFIG, aux_loss_alpha=0, num_nextn_predict_layers=0)
    added = []
    for module in twin.modules():
        if isinstance(module, dsv3.AuxiliaryLoss):
            module.register_forward_hook(lambda _, args, out: added.append(out))
    live = SCORED[:, 1:]
    loss = F.cross_entropy(twin(TOKENS[:, :-1])[live], TOKENS[:, 1:][live])
    extra = sum(losses[live].mean() for losses in added)
    (loss + 0.5 * extra).backward()

    trainer = Trainer(model, micro_batch_size=2)
    found = trainer.forward_backward(TOKENS, SCORED)
    assert found["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    assert found.get("z_loss", 0) == pytest.approx(extra.item() if added else 0, rel=1e-5)
    assert trainer.evaluate(TOKENS, SCORED)["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    for name, p in twin.named_parameters():
        if p.grad is not None:
            torch.testing.assert_close(model.get_parameter(name).grad, p.grad)


@torch.no_grad()
def greedy(model):
    rows = [list(prompt) for prompt in PROMPTS]
    for row in rows * 6:
        row.append(int(model(torch.tensor([row]))[0, -1].argmax()))
    return rows


def generated(model, **options):
    return [row.tolist() for row in dsv3.generate(model, PROMPTS, max_new_tokens=6, **options)]


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize(
    "addition", ["subclass", "root_hook", "wrapped_linears", "subclassed_parts"]
)
def test_generate_makes_the_models_own_greedy_choice(addition, speculate):
    model = model_with(addition)
    assert generated(model, speculate=speculate) == greedy(model)


def test_generate_runs_a_hook_on_kv_b_proj():
    model = model_with("z_loss")
    before = greedy(model)
    model.model.layers["0"].self_attn.kv_b_proj.register_forward_hook(lambda _, a, out: -4 * out)
    assert generated(model) == greedy(model) != before


def test_generate_refuses_an_attention_that_the_cache_cannot_serve():
    attention = (model := model_with("z_loss")).model.layers["1"].self_attn
    attention.__class__ = type("Mine", (type(attention),), {"attend": lambda *_: None})
    for mine in attention, nn.Identity():
        model.model.layers["1"].self_attn = mine
        with pytest.raises(UsageError, match="Layer 1 has an attention of your own"):
            generated(model)


def test_a_model_under_torch_compile_trains_and_generates_without_its_graph():
    def refuse(*_):
        raise AssertionError("the model was traced")

    plain, wrapped = model_with("z_loss"), torch.compile(model_with("z_loss"), backend=refuse)
    assert generated(wrapped) == generated(plain)
    torch.testing.assert_close(step(wrapped), step(plain))


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("way", ["wrapper", "hook", "in place"])
def test_a_users_dropout_is_redone_with_the_same_mask(recompute, way):
    def gradients(layout):
        block = (model := model_with("root_hook")).model.layers["1"]
        if way == "wrapper":
            block.self_attn.kv_b_proj = nn.Sequential(nn.Dropout(0.5), block.self_attn.kv_b_proj)
        elif way == "in place":
            block.input_layernorm = nn.Sequential(block.input_layernorm, nn.Dropout(0.5, True))
        dsv3.parallelize(model, layout)
        if way == "hook":
            block.self_attn.kv_b_proj.register_forward_hook(lambda _, args, out: F.dropout(out))
        Trainer(model).forward_backward(TOKENS)
        return {name: p.grad for name, p in model.named_parameters()}

    torch.testing.assert_close(gradients(Layout(recompute=recompute)), gradients(Layout()))


def test_a_forward_that_returns_no_logits_is_refused():
    (model := model_with("z_loss")).register_forward_hook(lambda _, args, out: {"logits": out})
    with pytest.raises(UsageError, match="return a tensor of logits"):
        Trainer(model).forward_backward(TOKENS)


def test_a_forward_that_runs_the_model_twice_is_refused():
    class Twice(dsv3.DeepseekV3):
        def forward(self, tokens):
            return super().forward(tokens) + super().forward(tokens)

    with pytest.raises(UsageError, match=r"must call DeepseekV3\.forward once"):
        Trainer(Twice(CONFIG)).forward_backward(TOKENS)


def test_a_module_may_have_roles_of_another_kind():
    (model := model_with("z_loss")).roles = ["user", "assistant"]
    torch.testing.assert_close(step(model), step(model_with("z_loss")))


def test_an_auxiliary_loss_that_is_not_one_for_each_token_is_refused():
    model = model_with("z_loss")
    model.routers()[1].register_forward_hook(lambda m, _, out: (m.z_loss(out.logits), out)[1])
    with pytest.raises(UsageError, match="z_loss needs one value for each token"):
        Trainer(model).forward_backward(TOKENS)


class Zeroed(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight), nn.init.ones_(self.bias)


def built_on_meta(make):
    with torch.device("meta"):
        model = dsv3.DeepseekV3(CONFIG, seed=0)
        model.mine = make()
    return dsv3.parallelize(model, Layout(), device="cpu").mine


def test_a_module_on_meta_starts_as_its_reset_parameters_or_its_roles_say():
    class Declared(nn.Linear):
        roles = {"weight": dsv3.Role(init="zeros"), "bias": dsv3.Role(init="ones")}

    for mine in built_on_meta(lambda: Zeroed(3, 2)), built_on_meta(lambda: Declared(3, 2)):
        assert (mine.weight.tolist(), mine.bias.tolist()) == ([[0] * 3] * 2, [1, 1])
    assert 0 < built_on_meta(lambda: nn.Linear(4, 2)).weight.abs().max() <= 0.5


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(2), nn.Linear(4, 2)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.out.weight)


def test_children_on_meta_start_before_their_parent():
    mine = built_on_meta(Parent)
    assert mine.norm.weight.tolist() == [1, 1] and not mine.out.weight.any()
    assert 0 < mine.out.bias.abs().max() <= 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_buffer_that_reset_parameters_leaves_out_is_refused(dtype):
    def make():
        (mine := Parent()).register_buffer("table", torch.ones(2, dtype=dtype))
        return mine

    with pytest.raises(UsageError, match=r"mine\.table is on the meta device"):
        built_on_meta(make)


def test_zeros_that_meta_has_lost_are_not_made_random():
    def make():
        nn.init.zeros_((mine := Adapted(nn.Identity(), 3, 2)).extra.weight)
        return mine

    with pytest.raises(UsageError, match=r"mine\.extra\.weight is on the meta device"):
        built_on_meta(make)


def test_a_plans_key_that_matches_nothing_is_refused():
    with pytest.raises(UsageError, match="matches no module"):
        dsv3.parallelize(model_with("branches"), Layout(), plan={"layers.*.up": ColwiseParallel()})
