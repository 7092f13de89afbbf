"""What a user adds is run, on one rank as plain autograd would, and on several as on one."""

import traceback
import warnings
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import dsv3
from dsv3 import Layout, Trainer
from dsv3.errors import UsageError
from dsv3.parallel.shards import local_shards
from tests.parallel.additions import ADDITIONS, CONFIG, SUBCLASSED, Adapted, Branch, model_with
from tests.ranks import on_ranks

TOKENS = torch.randint(CONFIG.vocab_size, (4, 8), generator=torch.Generator().manual_seed(0))
SCORED = torch.arange(8) < torch.tensor([[8], [5], [8], [3]])
LAYOUTS = {
    "tp": Layout(tp=2),
    "sp": Layout(tp=2, sp=True, recompute="selective"),
    "ep": Layout(ep=2, recompute="full"),
    "cp": Layout(cp=2),
    "pp": Layout(pp=2),
    "zero1": Layout(zero=1),
    "zero3": Layout(zero=3),
}
QUICK = [("everything", name) for name in LAYOUTS if name != "pp"]
QUICK += [("z_loss", "zero3"), ("z_loss", "pp"), ("logit_loss", "pp"), ("stock_styles", "sp")]
QUICK += [("subclassed_parts", "tp")]
REFUSED = [*((a, "pp") for a in SUBCLASSED), ("subclassed_parts", "sp"), ("subclassed_parts", "cp")]
EVERY = [(a, name) for a in ADDITIONS for name in LAYOUTS if (a, name) not in REFUSED]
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
