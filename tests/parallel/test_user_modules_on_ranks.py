"""What a user adds is run on several ranks as on one, or is refused."""

import traceback
import warnings
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import RowwiseParallel

import dsv3
from dsv3 import Layout, Trainer
from dsv3.errors import UsageError
from dsv3.parallel.shards import local_shards
from tests.parallel.additions import ADDITIONS, CONFIG, SUBCLASSED, Adapted, Branch, model_with
from tests.parallel.test_user_modules import TOKENS, generated, greedy, share, step
from tests.ranks import on_ranks

LAYOUTS = {
    "tp": Layout(tp=2),
    "sp": Layout(tp=2, sp=True, recompute="selective"),
    "ep": Layout(ep=2, recompute="full"),
    "cp": Layout(cp=2),
    "pp": Layout(pp=2),
    "zero1": Layout(zero=1),
    "zero3": Layout(zero=3),
    "overlap": Layout(ep=2, overlap=True, recompute="selective"),
    "overlap zero3": Layout(ep=2, overlap=True, zero=3),
}
QUICK = [("everything", name) for name in LAYOUTS if name != "pp"]
QUICK += [("z_loss", "zero3"), ("z_loss", "pp"), ("logit_loss", "pp"), ("stock_styles", "sp")]
QUICK += [("subclassed_parts", "tp")]
REFUSED = [*((a, "pp") for a in SUBCLASSED), ("subclassed_parts", "sp"), ("subclassed_parts", "cp")]
EVERY = [(a, name) for a in ADDITIONS for name in LAYOUTS if (a, name) not in REFUSED]


@cache
def on_one_rank(addition):
    return step(model := model_with(addition)), model.state_dict()


def trains_as_on_one_rank(addition, layout):
    model = model_with(addition, LAYOUTS[layout], "meta" if layout in ("tp", "zero3") else "cpu")
    losses, weights = on_one_rank(addition)
    torch.testing.assert_close(step(model), losses)
    found = {own.name: (own.tensor, weights[own.name][own.box]) for own in local_shards(model)}
    torch.testing.assert_close(*({n: pair[i] for n, pair in found.items()} for i in (0, 1)))


def a_plain_call_averages_every_gradient():
    (plain := model_with("everything"))(TOKENS).square().mean().backward()
    for layout in "tp", "sp", "cp", "zero3":
        model = model_with("everything", LAYOUTS[layout])
        model(share(TOKENS, model)).square().mean().backward()
        for name, p in model.named_parameters():
            if (wanted := plain.get_parameter(name).grad) is not None:
                torch.testing.assert_close(p.grad.full_tensor(), wanted, msg=f"{name} {layout}")


def generation_runs_wrappers_and_styles():
    wanted = greedy(model_with("everything"))
    for layout in "tp", "ep":
        assert generated(model_with("everything", LAYOUTS[layout])) == wanted


def stock_styles_split_the_weights():
    mine = model_with("stock_styles", LAYOUTS["tp"]).model.layers["0"].mlp.mine
    assert isinstance(mine.up.weight, DTensor)
    assert mine.up.weight.to_local().shape == mine.down.weight.to_local().T.shape == (6, 16)


def a_module_added_late_is_refused():
    (model := model_with("root_hook", LAYOUTS["ep"])).late = Branch()
    with pytest.raises(UsageError, match=r"late\.up\.weight was added .* before parallelize"):
        Trainer(model)


def stock_fully_shard_is_refused():
    fully_shard(model := model_with("root_hook"), mesh=dist.init_device_mesh("cpu", (2,)))
    for use in Trainer, lambda model: dsv3.save_pretrained(model, "unused"):
        with pytest.raises(UsageError, match=r"Layout\(zero=3\)"):
            use(model)


def a_weight_outside_every_stage_is_refused():
    with pytest.raises(UsageError, match="shift belongs to no pipeline stage"):
        model_with("subclass", LAYOUTS["pp"])


def a_plan_cannot_split_our_linears_another_way():
    plan = {"model.layers.0.self_attn.kv_b_proj": RowwiseParallel()}
    with pytest.raises(UsageError, match=r"can't change how .*kv_b_proj is split"):
        dsv3.parallelize(model_with("root_hook"), LAYOUTS["tp"], plan=plan)


def weights_among_the_routed_experts_are_refused():
    (model := model_with("root_hook")).model.layers["1"].mlp.experts.mine = Branch()
    with pytest.raises(UsageError, match=r"experts\.mine\.up\.weight .* Wrap the whole `mlp`"):
        dsv3.parallelize(model, LAYOUTS["ep"])


def subclasses_that_cannot_be_split_are_refused():
    for layout in "sp", "cp":
        with pytest.raises(UsageError, match="Layer 0 has an attention of your own"):
            model_with("subclassed_parts", LAYOUTS[layout])
    moe = (model := model_with("root_hook")).model.layers["1"].mlp
    moe.__class__ = type("Mine", (type(moe),), {})
    with pytest.raises(UsageError, match=r"1\.mlp is a subclass of MoE"):
        dsv3.parallelize(model, LAYOUTS["tp"])


def weights_that_would_come_untied_are_refused():
    for layout in "tp", "pp", "zero3":
        layers = (model := model_with("root_hook")).model.layers
        layers[1].self_attn.o_proj.weight = layers[0].self_attn.o_proj.weight
        with pytest.raises(UsageError, match=r"o_proj\.weight are one weight"):
            dsv3.parallelize(model, LAYOUTS[layout])
    model = dsv3.DeepseekV3(replace(CONFIG, tie_word_embeddings=True))
    model.lm_head = Adapted(model.lm_head, 16, CONFIG.vocab_size)
    with pytest.raises(UsageError, match=r"lm_head\.base\.weight are one weight"):
        dsv3.parallelize(model, LAYOUTS["tp"])


def a_users_weight_cannot_call_itself_an_expert():
    (model := model_with("root_hook")).mine = nn.Linear(2, 2)
    model.mine.roles = {"weight": dsv3.Role(expert=True)}
    with pytest.raises(UsageError, match=r"mine\.weight has Role\(expert=True\)"):
        dsv3.parallelize(model, LAYOUTS["ep"])


def dropout_keeps_replicated_weights_equal():
    block = (model := model_with("z_loss")).model.layers["0"]
    block.mlp = nn.Sequential(block.mlp, nn.Dropout(0.3))
    torch.manual_seed(dist.get_rank())
    step(dsv3.parallelize(model, LAYOUTS["tp"]))
    first, second = model.parallel.mesh.from_all(model.model.norm.weight.to_local().tolist())
    assert first == second


def _with_a_step_hook(model):
    def normalise(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            p.grad.div_(p.grad.norm() + 1e-3)

    (optimizer := torch.optim.SGD(model.parameters(), 1)).register_step_pre_hook(normalise)
    return optimizer


class ReadsTags(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1})
        for p in model.parameters():
            p.lr_scale = 0.1

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad * getattr(p, "lr_scale", 1))


def step_hooks_and_tags_on_parameters_give_one_ranks_update():
    for make, layout in product((_with_a_step_hook, ReadsTags), ("tp", "zero1")):
        step(whole := model_with("z_loss"), make)
        with warnings.catch_warnings(action="ignore"):  # That ZeRO-1 can't slice.
            step(model := model_with("z_loss", LAYOUTS[layout]), make)
        for own in local_shards(model):
            torch.testing.assert_close(own.tensor, whole.state_dict()[own.name][own.box])


CHECKS = [
    subclasses_that_cannot_be_split_are_refused,
    weights_that_would_come_untied_are_refused,
    a_users_weight_cannot_call_itself_an_expert,
    dropout_keeps_replicated_weights_equal,
    step_hooks_and_tags_on_parameters_give_one_ranks_update,
    a_plain_call_averages_every_gradient,
    generation_runs_wrappers_and_styles,
    stock_styles_split_the_weights,
    a_module_added_late_is_refused,
    stock_fully_shard_is_refused,
    a_weight_outside_every_stage_is_refused,
    a_plan_cannot_split_our_linears_another_way,
    weights_among_the_routed_experts_are_refused,
]


def failures(cases):
    calls = {" ".join(case): (trains_as_on_one_rank, *case) for case in cases}
    found = {}
    for name, (check, *arguments) in (calls | {f.__name__: (f,) for f in CHECKS}).items():
        try:
            found[name] = check(*arguments)
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def launch():
    return on_ranks(2, failures, QUICK)


@pytest.mark.parametrize("name", [*map(" ".join, QUICK), *(f.__name__ for f in CHECKS)])
def test_on_two_ranks(launch, name):
    for rank in launch:
        assert rank[name] is None, rank[name]


@pytest.mark.slow
def test_each_addition_under_each_layout():
    for rank in on_ranks(2, failures, EVERY, timeout=3000):
        assert {name: fault for name, fault in rank.items() if fault} == {}
