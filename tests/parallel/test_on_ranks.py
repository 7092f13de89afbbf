"""Properties of sharded runs other than their numbers. One launch of four ranks serves all."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize, save_pretrained
from dsv3.errors import NotFiniteError
from dsv3.model.moe import Tokens
from dsv3.parallel import collectives as c
from dsv3.parallel.dispatch import AllToAllDispatcher, Route
from dsv3.parallel.mesh import Mesh
from dsv3.parallel.shards import local_shards
from dsv3.torch_private import default_timeout
from tests.parallel.layouts import AWKWARD, awkward_model, trainer_for
from tests.parallel.spy import Spy
from tests.ranks import on_ranks

TOKENS = torch.randint(53, (8, 17), generator=torch.Generator().manual_seed(0))
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
CHECKS = {}


def on_four_ranks(function):
    CHECKS[function.__name__] = function


def run_checks(folder):
    """The first failure ends all ranks, since the others would wait for the one that failed."""
    for function in CHECKS.values():
        function(*[folder] * function.__code__.co_argcount)
    return len(CHECKS)


def share(trainer):
    return TOKENS.chunk(trainer.data_ranks)[trainer.data_rank]


def traced_step(**case):
    trainer = trainer_for(case)[0]
    with Spy() as spy:
        trainer.forward_backward(share(trainer))
    trainer.step()
    return spy


def mesh_for(**degrees):
    return Mesh(Layout(**degrees).resolve(4, Config()), "cpu")


@on_four_ranks
def collectives_take_strided_inputs_and_gradients():
    axis, generator = mesh_for(tp=4)["tp"], torch.Generator().manual_seed(0)
    for length in (3, 0):
        inputs, grads = (torch.randn(4, 5, 4 * length, 2, generator=generator) for _ in range(2))
        inputs, grads, rank = inputs.transpose(1, 3), grads.transpose(1, 3), axis.index
        own = slice(rank * length, (rank + 1) * length)
        joined = torch.cat([inputs[r, :, :length] for r in range(4)], 1)
        spread = torch.cat([grads[r, :, :length] for r in range(4)], 1)
        short, grad = inputs[rank, :, :length], grads[rank]
        for x, steps, upstream, expected, expected_grad in (
            (inputs[rank], (c.AllReduce, c.Identity), grad, inputs.sum(0), grad),
            (inputs[rank], (c.Identity, c.AllReduce), grad, inputs[rank], grads.sum(0)),
            (short, (c.AllGather, c.ReduceScatter), grad, joined, grads.sum(0)[:, own]),
            (short, (c.AllGather, c.Split), grad, joined, grad[:, own]),
            (
                inputs[rank],
                (c.ReduceScatter, c.AllGather),
                grad[:, :length],
                inputs.sum(0)[:, own],
                spread,
            ),
        ):
            x = x.detach().requires_grad_()
            y = c.exchange(x, *(step(axis) for step in steps))
            y.backward(upstream)
            torch.testing.assert_close((y, x.grad), (expected, expected_grad))


@on_four_ranks
def all_to_all_takes_uneven_and_empty_shards():
    axis, sizes = (
        mesh_for(ep=4)["ep"],
        torch.tensor([[0, 2, 0, 1], [0] * 4, [3, 1, 0, 0], [1, 5, 0, 2]]),
    )
    send, receive = sizes[axis.index].tolist(), sizes[:, axis.index].tolist()
    x = torch.full((3, sum(send)), float(axis.index)).T.requires_grad_()
    y = c.exchange(x, c.AllToAll(axis, send, receive), c.AllToAll(axis, receive, send))
    (axis.index * y.sum()).backward()
    assert y[:, 0].tolist() == [rank for rank, n in enumerate(receive) for _ in range(n)]
    assert x.grad[:, 2].tolist() == [rank for rank, n in enumerate(send) for _ in range(n)]


@on_four_ranks
def ranks_with_no_tokens_neither_hang_nor_change_the_result():
    plain = awkward_model("eager", **ONE_LAYER).model.layers["0"].mlp
    for backend in ("eager", "torch", "triton"):
        moe = awkward_model(backend, Layout(ep=4), **ONE_LAYER).model.layers["0"].mlp
        for length in (0, int(dist.get_rank() == 1)):
            x = torch.randn(1, length, 32, requires_grad=True)
            got, expected = (torch.autograd.grad(m(x)[0].square().sum(), x) for m in (moe, plain))
            torch.testing.assert_close(got, expected)


@on_four_ranks
def a_plain_call_gives_whole_logits_and_averaged_gradients():
    plain, tokens = awkward_model(), TOKENS[:, :15]
    expected = plain(tokens)
    expected.square().mean().backward()
    for layout in (
        Layout(ep=2, tp=2),
        Layout(cp=2, tp=2, sp=True, ep=4),
        Layout(ep=2, zero=3),
        Layout(pp=2, tp=2, schedule="dualpipev"),
    ):
        model = awkward_model("torch", layout)
        dp = model.parallel.mesh["dp"]
        logits = model(tokens.chunk(dp.size)[dp.index])
        torch.testing.assert_close(logits, expected.chunk(dp.size)[dp.index])
        if layout.pp == 1:
            logits.square().mean().backward()
            for name, p in model.named_parameters():
                if (gradient := plain.get_parameter(name).grad) is not None:
                    torch.testing.assert_close(p.grad.full_tensor(), gradient)


@on_four_ranks
def ranks_seeded_differently_get_rank_zeros_weights():
    whole = DeepseekV3(Config(**AWKWARD), seed=0).state_dict()
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = DeepseekV3(Config(**AWKWARD), seed=dist.get_rank())
        parallelize(model, Layout(tp=2, ep=2, zero=3), device="cpu")
        assert all(torch.equal(p.tensor, whole[p.name][p.box]) for p in local_shards(model))


@on_four_ranks
def no_rank_builds_more_than_its_part():
    with Spy() as spy:
        model = awkward_model("torch", Layout(ep=4), n_routed_experts=64, **ONE_LAYER)
    stack = model.model.layers["0"].mlp.experts.gate_proj
    assert isinstance(stack, DTensor) and stack.device_mesh.mesh_dim_names == ("ep", "etp")
    assert spy.largest == stack.numel() // 4


@on_four_ranks
def a_users_optimizer_and_repeated_passes_work_under_each_zero_stage():
    def two_passes(model):
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.9), clip=None)
        for tokens in (TOKENS, TOKENS.flip(1)):
            trainer.forward_backward(tokens.chunk(trainer.data_ranks)[trainer.data_rank])
        trainer.step()
        return model

    whole = two_passes(awkward_model()).state_dict()
    for zero in (0, 1, 3):
        for piece in local_shards(two_passes(awkward_model("torch", Layout(pp=2, zero=zero)))):
            torch.testing.assert_close(piece.tensor, whole[piece.name][piece.box])


@on_four_ranks
def steps_evaluations_and_saves_make_no_process_group(folder):
    case = {"pp": 2, "ep": 2, "zero": 3}
    trainer = trainer_for(case)[0]
    expected = Trainer(awkward_model()).evaluate(TOKENS)
    with mock.patch("torch.distributed.distributed_c10d._new_process_group_helper") as made:
        torch.testing.assert_close(trainer.evaluate(share(trainer)), expected)
        for length in (17, 9):
            trainer.forward_backward(share(trainer)[:, :length])
            trainer.step()
            trainer.evaluate(share(trainer))
        save_pretrained(trainer.model, f"{folder}/saved")
        trainer_for(case)
    assert not made.called


@on_four_ranks
def zero_3_sums_the_heads_chunks_in_float32():
    heads = []
    for zero in (0, 3):
        model = awkward_model("torch", Layout(zero=zero), torch.bfloat16, **ONE_LAYER)
        trainer = Trainer(model)
        trainer.forward_backward(share(trainer))
        heads.append(model.lm_head.weight.grad.full_tensor())
    torch.testing.assert_close(*heads, rtol=1e-5, atol=1e-7)


@on_four_ranks
def a_word_past_the_vocabulary_is_not_read_as_zeros():
    with pytest.raises(RuntimeError, match="from 0 to 52"):
        awkward_model("torch", Layout(tp=4), **ONE_LAYER)(TOKENS + 53)


@on_four_ranks
def a_nan_on_one_rank_stops_all_before_the_update():
    trainer = trainer_for({"pp": 2, "ep": 2, "split": (3, 2)})[0]
    if dist.get_rank() == 3:
        next(p for p in local_shards(trainer.model) if "4.mlp.experts" in p.name).tensor.fill_(
            torch.nan
        )
    trainer.forward_backward(share(trainer))
    with pytest.raises(NotFiniteError, match=r"model\.layers\.4 "):
        trainer.step()


@on_four_ranks
def the_members_of_each_group_issue_the_same_collectives():
    """NCCL hangs on differences of order, dtype or size that Gloo lets pass."""
    for case in (
        {"tp": 2, "sp": True, "ep": 4, "zero": 3, "recompute": "full"},
        {"pp": 2, "ep": 2, "zero": 1, "schedule": "zero-bubble", "dtype": "bfloat16"},
        {"cp": 2, "tp": 2, "ep": 2, "backend": "eager"},
    ):
        trainer = trainer_for(case)[0]
        with Spy() as spy:
            trainer.forward_backward(share(trainer))
            trainer.step()
            trainer.evaluate(share(trainer))
        own = defaultdict(list)
        for e in spy.events:
            if e.dim and e.op not in ("send", "recv_"):  # All-to-all's rows differ by design.
                own[e.dim, e.ranks].append((e.op, e.dtype, e.shape["all_to_all" in e.op :]))
        everyone = trainer.model.parallel.mesh.from_all(dict(own))
        assert len(own) > 2
        assert all(everyone[r][group] == own[group] for group in own for r in group[1])


@on_four_ranks
def gradients_are_reduced_once_a_step_during_the_last_backward():
    for zero, op in ((0, "allreduce_"), (1, "_reduce_scatter_base_")):
        one, two = (traced_step(zero=zero, micro=size) for size in (2, 1))
        assert one.count(op, "dp_cp") == two.count(op, "dp_cp") == 7 + 3  # Layers, and the rest.
        after_first = two.events[[e.op for e in two.events].index(op) :]
        assert 0.1 < sum(not e.dim for e in after_first) / sum(not e.dim for e in two.events) < 0.4


@on_four_ranks
def split_backward_does_no_work_twice_and_defers_weight_gradients():
    counts = {}
    for schedule in ("interleaved", "zero-bubble", "dualpipev"):
        spy = traced_step(pp=2, tp=2, micro=2, schedule=schedule, split=(2, 1, 1, 1))
        totals = torch.tensor([spy.count(op) for op in ("mm", "addmm_", "_grouped_mm")])
        dist.all_reduce(totals)
        counts[schedule] = totals.tolist()
    assert counts["interleaved"] == counts["zero-bubble"] == counts["dualpipev"]


@on_four_ranks
def selective_recomputation_repeats_no_collective():
    none, selective, full = (
        [e for e in traced_step(tp=2, sp=True, cp=2, ep=4, recompute=mode).events if e.dim]
        for mode in ("none", "selective", "full")
    )
    assert selective == none and len(full) > len(none)


@on_four_ranks
def context_parallelism_sends_only_the_latent_and_the_rotary_key():
    sent = {e.shape[-1] for e in traced_step(cp=4).events if e.dim == "cp" and len(e.shape) == 3}
    assert sent == {AWKWARD["kv_lora_rank"] + AWKWARD["qk_rope_head_dim"]}


@on_four_ranks
def training_never_gathers_the_logits():
    events = traced_step(tp=4, model={"vocab_size": 211}).events
    assert {e.shape[0] for e in events if e.op == "all_gather_into_tensor"} == {4 * 2}
    assert max(e.shape[-1] for e in events if e.dim == "tp") == 32


def hidden_behind(events, op, dim):
    """For each such collective, the shapes of the matmuls between its launch and the next wait."""
    for at, event in enumerate(events):
        if (event.op, event.dim) == (op, dim):
            end = next(n for n in range(at, len(events)) if events[n].op == "wait_tensor")
            yield [e.shape for e in events[at:end] if not e.dim]


@on_four_ranks
def shared_experts_run_while_the_tokens_travel():
    events = traced_step(ep=4, model=ONE_LAYER).events
    assert [(32, 12), (32, 12), (32, 32)] in hidden_behind(events, "all_to_all_single", "ep_etp")


@on_four_ranks
def column_weight_gradients_run_while_the_input_gradient_is_summed():
    events = traced_step(
        tp=4, model=ONE_LAYER | {"first_k_dense_replace": 1, "intermediate_size": 44}
    ).events
    hidden = [shape for shapes in hidden_behind(events, "all_reduce", "tp") for shape in shapes]
    assert hidden.count((11, 32)) == 2  # gate_proj and up_proj
    assert (14, 10) in hidden and (10, 12) in hidden  # kv_b_proj and q_b_proj


@on_four_ranks
def a_layer_waits_on_the_host_once():
    mesh, model = mesh_for(ep=4, gpus_per_node=2), awkward_model(**ONE_LAYER)
    tokens = Tokens(torch.randn(9, 32), torch.rand(9, 3), torch.rand(9, 8).topk(3).indices)
    tolist = mock.Mock(side_effect=torch.Tensor.tolist)
    with Spy() as spy, mock.patch.object(torch.Tensor, "tolist", lambda tensor: tolist(tensor)):
        sent = AllToAllDispatcher(tokens, Route(mesh, 2, model.backend, fp8=False))
        sent.combine(sent.receive().x)
    assert tolist.call_count == 1
    assert not {"_local_scalar_dense", "nonzero"} & spy.names


@on_four_ranks
def many_collectives_in_flight_leave_the_heap_whole():
    """With torch's two workers in a Gloo group, the loop may crash the process."""
    mesh, x = mesh_for(tp=4), torch.ones(1, 2)
    gather, reduce = c.AllGather(mesh["pp"]), c.AllReduce(mesh["pp"])  # One rank never waits.
    for _ in range(1000):
        in_flight = [(step, step.launch(x)) for step in (gather, gather, reduce) * 3]
        assert all(torch.equal(step.settle(y), x) for step, y in in_flight)
    for group in mesh.cpu_group, *(axis.group for axis in mesh.axes.values()):
        options = group._get_backend(x.device).options
        assert (options._threads, options._timeout) == (1, default_timeout())


@pytest.mark.sweep
def test_all_checks_hold_on_four_ranks(tmp_path):
    assert on_ranks(4, run_checks, str(tmp_path)) == [len(CHECKS)] * 4
