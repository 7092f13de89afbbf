"""The FLOPs that a model needs, whatever computes it: the numerator of MFU."""

from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.planning.dry_run import Job


def flops_per_token(model: DeepseekV3, job: Job) -> float:
    """Forward and backward, with the prediction modules and causal attention, and nothing redone.

    Frozen weights have no gradient to compute, and an adapter is too small to count.
    """
    config, roles = model.config, roles_of(model)
    used = config.num_experts_per_tok / config.n_routed_experts
    layers = model.model.layers.named_parameters("model.layers")
    weights = sum(p.numel() * (used if roles[n].expert else 1) for n, p in layers if p.ndim > 1)
    weights += (1 + config.num_nextn_predict_layers) * config.vocab_size * config.hidden_size
    seen = job.seq_len if job.indexer_warmup else min(config.index_topk or job.seq_len, job.seq_len)
    keys = seen - seen * (seen - 1) / (2 * job.seq_len)  # The mean over the queries.
    width = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    attention = len(model.model.layers) * config.num_attention_heads * width * keys
    if job.indexer_warmup:
        return 2 * (weights + attention)
    return (4 if job.lora else 6) * weights + 6 * attention
