"""Records packed or padded into rows, and what one eager rank makes of each record alone."""

from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F

from dsv3 import Layout, Trainer, record_routing
from dsv3.parallel.shards import local_shards
from dsv3.parallel.state import parallel_of
from tests.parallel.layouts import AWKWARD, awkward_model

WIDTH = 20  # So that no cp or sp divides the 19 inputs.
# A record of one token, one that is shorter than the prediction depth, and rows that are not full.
LENGTHS = [[7, 1, 2, 10], [20], [3, 9, 5], [12, 8]]
CHOSEN, EXPERTS = AWKWARD["num_experts_per_tok"], AWKWARD["n_routed_experts"]


def records():
    """Each one's row, its place there, its tokens, and which of them are scored."""
    generator = torch.Generator().manual_seed(3)
    for row, lengths in enumerate(LENGTHS):
        for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
            tokens = torch.randint(AWKWARD["vocab_size"], (length,), generator=generator)
            scored = torch.rand(length, generator=generator) < 0.7
            yield row, slice(start, start + length), tokens, scored


def packed():
    """The padding is one more document, with nothing scored."""
    tokens, positions = torch.zeros(2, len(LENGTHS), WIDTH, dtype=torch.int64)
    scored = torch.zeros_like(tokens, dtype=torch.bool)
    for row, place, ids, own in records():
        tokens[row, place], scored[row, place] = ids, own
        positions[row, place.start :] = torch.arange(WIDTH - place.start)
    return tokens, scored, positions


def padded():
    """The first record of each row, with padding on the left, the right, or both."""
    tokens, mask = torch.ones(2, len(LENGTHS), WIDTH, dtype=torch.int64)
    scored = torch.ones_like(tokens, dtype=torch.bool)
    for row, place, ids, own in records():
        if not place.start:
            left = (WIDTH - len(ids)) * (row + 1) // 4
            mask[row] = F.pad(torch.ones_like(ids), (left, WIDTH - left - len(ids)))
            tokens[row, mask[row] == 1], scored[row, mask[row] == 1] = ids, own
    return tokens, scored, mask


@cache
def alone(first_only=False):
    """The losses, gradients, expert load and largest logits of a step of one call a record."""
    trainer = Trainer(awkward_model("eager"), qk_clip=1e9)
    rows = [
        (ids[None], own[None]) for _, at, ids, own in records() if not (first_only and at.start)
    ]
    rows = [(ids, own) for ids, own in rows if own[:, 1:].any()]
    counts = {"num_tokens": sum(own[:, 1:].sum() for _, own in rows), "num_sequences": len(rows)}
    calls = [trainer.forward_backward(ids, own, **counts) for ids, own in rows]
    gradients = {name: p.grad.clone() for name, p in trainer.model.named_parameters()}
    return {name: sum(call[name] for call in calls) for name in calls[0]}, gradients, trainer.step()


@cache
def logits_alone():
    model = awkward_model("eager").requires_grad_(False)
    return [(row, place, model(ids[None])[0]) for row, place, ids, _ in records()]


def error(found, expected):
    return ((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12)).item()


def gradient_error(trainer, expected):
    boxes, errors = {shard.name: shard.box for shard in local_shards(trainer.model)}, [0.0]
    for master in trainer._masters.all:
        if master.values.numel():
            whole = expected[master.name]
            own = master.own(whole[boxes[master.name]].contiguous())
            errors.append(float((master.gradient - own).abs().max() / (whole.abs().max() + 1e-12)))
    return torch.tensor(errors).max().item()  # Python's own max would lose a NaN.


def trainer_for(case, **options):
    case = dict(case)
    backend = case.pop("backend", "torch")
    model = awkward_model(backend, Layout(**case) if case else None)
    return Trainer(model, micro_batch_size=1 if "pp" in case else 2, **options)


def share(trainer, *tensors):
    return [x.chunk(trainer.data_ranks)[trainer.data_rank] for x in tensors]


def documents_errors(case):
    """How far packed rows, and padded ones, are from each record alone."""
    found = {}
    for name, rows in ("position_ids", packed()), ("attention_mask", padded()):
        trainer = trainer_for(case, qk_clip=1e9)
        tokens, scored, given = share(trainer, *rows)
        with torch.no_grad():
            logits = trainer.model(tokens, **{name: given})
        first, errors = trainer.data_rank * len(tokens), [0 * logits.sum().item()]
        for row, place, expected in logits_alone():
            if 0 <= row - first < len(tokens) and (name == "position_ids" or not place.start):
                at = place if name == "position_ids" else given[row - first] == 1
                errors.append(error(logits[row - first, at], expected))
        losses, gradients, stats = alone(name == "attention_mask")
        held_out = trainer.evaluate(tokens, scored, **{name: given})
        own = trainer.forward_backward(tokens, scored, **{name: given})
        found |= {f"{name} {key}": error(own[key], losses[key]) for key in losses}
        found[f"{name} logits"] = torch.tensor(errors).max().item()
        found[f"{name} held out"] = error(held_out["loss"], losses["loss"])
        found[f"{name} gradients"] = gradient_error(trainer, gradients)
        own = trainer.step()
        found |= {f"{name} {k}": error(own[k], stats[k]) for k in ("expert_load", "max_logits")}
    return found


def curved(worth):
    """A loss that needs whole rows at once, as DPO's does."""
    return lambda log_probs, part: (log_probs * worth[part]).sum(1).div(20).tanh().sum()


@cache
def replayed_by_autograd():
    """Random experts and a loss of one's own, by the plain model's logits and `backward`."""
    generator, model = torch.Generator().manual_seed(5), awkward_model("eager")
    tokens, scored, positions = packed()
    experts = torch.rand(*tokens.shape, 3, EXPERTS, generator=generator).argsort()[
        :, 1:, :, :CHOSEN
    ]
    worth = torch.randn(len(tokens), WIDTH - 1, generator=generator)
    logits = model(tokens[:, :-1], position_ids=positions[:, :-1], routed_experts=experts)
    log_probs = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    log_probs = log_probs * (scored & (positions > 0))[:, 1:]
    (loss := curved(worth)(log_probs, slice(None))).backward()
    named = model.named_parameters()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}
    with record_routing(model) as seen:
        model(tokens[:, :-1], position_ids=positions[:, :-1])
    return (experts, worth, log_probs.detach(), seen.routed_experts), loss.detach(), gradients


def reinforcement_errors(case):
    """How far `log_probs`, `loss_fn` and recorded and replayed routing are from the plain model."""
    trainer, (of_rows, loss, gradients) = trainer_for(case), replayed_by_autograd()
    tokens, scored, positions = share(trainer, *packed())
    experts, worth, log_probs, own_choice = share(trainer, *of_rows)
    found, given = {}, {"position_ids": positions, "routed_experts": experts}
    with record_routing(trainer.model) as seen:
        trainer.log_probs(tokens, position_ids=positions)
        found["recorded by the trainer"] = error(seen.routed_experts, own_choice)
        with torch.no_grad():
            trainer.model(tokens[:, :-1], position_ids=positions[:, :-1], routed_experts=experts)
        found["recorded by the model"] = error(seen.routed_experts, experts)
    found["log_probs"] = error(trainer.log_probs(tokens, scored, **given), log_probs)
    losses = trainer.forward_backward(tokens, scored, loss_fn=curved(worth), **given)
    found["other losses"] = float(losses["mtp_loss"] + losses["balance_loss"])
    found |= {"loss": error(losses["loss"], loss), "gradients": gradient_error(trainer, gradients)}
    assert parallel_of(trainer.model).layout.pp == case.get("pp", 1)
    return found


def all_errors(cases):
    return [documents_errors(case) | reinforcement_errors(case) for case in cases]


def assert_close(errors):
    assert not {name: error for name, error in errors.items() if not error < 1e-4}
