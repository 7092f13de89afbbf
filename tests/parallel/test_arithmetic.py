"""The counting behind layouts, on drawn sizes and without ranks."""

from collections import Counter
from functools import cache
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from dsv3 import Config, DeepseekV3, Layout
from dsv3.errors import UsageError
from dsv3.optim.buckets import Bucket
from dsv3.parallel.layout import SCHEDULES
from dsv3.parallel.mesh import all_lines
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.parallel.shards import own_box
from dsv3.planning.schedules import actions

HEADS, EXPERTS, COLUMNS, LAYERS = 12, 24, 18, 7
CONFIG = Config(
    num_attention_heads=HEADS,
    n_routed_experts=EXPERTS,
    moe_intermediate_size=COLUMNS,
    num_hidden_layers=LAYERS,
)
degree, schedules = st.sampled_from([1, 2, 3, 4, 6, 5]), st.sampled_from(list(SCHEDULES))
layouts = st.builds(
    Layout,
    pp=st.integers(1, 4),
    dp=st.none() | degree,
    cp=st.integers(1, 3),
    tp=degree,
    ep=degree,
    etp=st.none() | degree,
    schedule=schedules,
)


@settings(max_examples=200)
@given(layouts, st.integers(1, 6), st.sampled_from([0, 0, 0, 1]))
def test_a_layout_resolves_exactly_if_its_degrees_fit(layout, copies, spare):
    pp, cp, tp, ep = layout.pp, layout.cp, layout.tp, layout.ep
    dp, etp = layout.dp or copies, layout.etp or (tp if ep == 1 else 1)
    world_size = pp * dp * cp * tp + spare * (pp * cp * tp > 1)
    fits = world_size == pp * dp * cp * tp and dp * cp * tp % (ep * etp) == 0
    fits &= HEADS % tp == EXPERTS % ep == COLUMNS % etp == 0
    if not fits or pp * SCHEDULES[layout.schedule] > LAYERS:
        with pytest.raises(UsageError):
            layout.resolve(world_size, CONFIG)
        return
    resolved = layout.resolve(world_size, CONFIG)
    assert resolved == Layout(**vars(layout) | {"dp": dp, "etp": etp})
    assert resolved.least_world_size == world_size and world_size % layout.least_world_size == 0
    assert resolved.resolve(world_size, CONFIG) == resolved


@given(st.integers(1, 4), st.integers(1, 3), degree, degree, degree)
def test_each_dimensions_groups_partition_the_ranks(pp, cp, tp, ep, etp):
    layout = Layout(pp=pp, cp=cp, tp=tp, ep=ep, etp=etp)
    lines, world_size = all_lines(layout), layout.least_world_size
    for name, groups in lines.items():
        assert sorted(rank for group in groups for rank in group) == list(range(world_size)), name
    for name in ("pp", "cp", "tp", "ep", "etp"):
        assert {len(group) for group in lines[name]} == {getattr(layout, name)}, name

    def places(*names):
        """Each rank's index along these dimensions."""
        indices = [{r: i for group in lines[n] for i, r in enumerate(group)} for n in names]
        return [tuple(index[rank] for index in indices) for rank in range(world_size)]

    for grid in ("pp dp cp tp", "pp edp ep etp", "pp dp_cp tp", "pp edp ep_etp", "pp dp_cp_tp"):
        assert places(*grid.split()) == sorted(set(places(*grid.split()))), grid


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.lists(st.tuples(degree, st.sampled_from([Shard(0), Shard(1), Replicate()])), max_size=3),
)
def test_shards_tile_a_tensor_once_and_are_cut_as_torch_cuts(shape, dims):
    sizes, placements = [size for size, _ in dims], tuple(place for _, place in dims)
    whole, held = torch.arange(shape[0] * shape[1]).view(shape), torch.zeros(shape)
    for index in product(*map(range, sizes)):
        mesh = SimpleNamespace(size=sizes.__getitem__, get_local_rank=index.__getitem__)
        box, expected = tuple(own_box(whole.shape, mesh, placements)), whole
        for size, place, at in reversed([*zip(sizes, placements, index, strict=True)]):
            if place.is_shard():
                parts = expected.chunk(size, place.dim)
                expected = parts[at] if at < len(parts) else expected.narrow(place.dim, 0, 0)
        assert torch.equal(whole[box], expected)
        if not any(at for at, place in zip(index, placements, strict=True) if place.is_replicate()):
            held[box] += 1
    assert (held == 1).all()


@given(st.lists(st.integers(0, 200), min_size=1, max_size=5), st.integers(2, 7))
def test_zero_1_gives_each_value_one_master(sizes, ranks):
    named = {str(n): nn.Parameter(torch.randn(size)) for n, size in enumerate(sizes)}
    runs = {name: [] for name in named}
    for rank in range(ranks):
        axis = SimpleNamespace(size=ranks, index=rank)
        parallel = SimpleNamespace(
            layout=Layout(zero=1),
            gradient_axis=lambda *_, axis=axis: axis,
            copy_axis=lambda _: None,
            owns=lambda *_: True,
        )
        for master in Bucket(named, parallel, torch.float32).masters:
            assert master.start == len(runs[master.name])
            runs[master.name] += master.values.tolist()
    assert runs == {name: weight.tolist() for name, weight in named.items()}


@cache
def meta_model(layers, predictions):
    config = Config(num_hidden_layers=layers, num_nextn_predict_layers=predictions)
    with torch.device("meta"):
        return DeepseekV3(config, "eager")


@settings(max_examples=100)
@given(st.sampled_from([1, 4, 9]), st.integers(0, 1), st.integers(1, 4), schedules, st.data())
def test_stages_cover_each_layer_once_or_are_refused(layers, predictions, pp, schedule, data):
    model = meta_model(layers, predictions)
    count = pp * data.draw(st.integers(1, 3))
    cuts = sorted(data.draw(st.lists(st.integers(0, layers), min_size=count - 1, max_size=count)))
    drawn = [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)]
    for split in (None, drawn):
        try:
            layout = Layout(pp=pp, schedule=schedule, split=split).resolve(pp, model.config)
        except UsageError:
            continue
        stages = plan_stages(model, layout)
        assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
        assert all(stage.layers for stage in stages[1:-1])
        assert [s for s in stages if s.first] == stages[:1]
        assert [s for s in stages if s.last] == stages[-1:]
        assert Counter(s.rank for s in stages) == dict.fromkeys(range(pp), layout.stages / pp)


@settings(max_examples=60)
@given(st.integers(1, 4), schedules, st.integers(1, 24))
def test_micro_batches_divide_the_share_and_torchs_schedule_runs_them(pp, schedule, sequences):
    layout, allowed = Layout(pp=pp, schedule=schedule), []
    for wanted in range(sequences + 2):
        try:
            allowed.append(layout.micro_batch_size(sequences, wanted))
        except UsageError:
            continue
        count, rest = divmod(sequences, wanted)
        assert allowed[-1] == wanted and not rest
        done = Counter(actions(layout, count, sequences % pp))
        assert len(done) == 3 * layout.stages // pp and set(done.values()) == {count}
    if allowed:
        assert layout.micro_batch_size(sequences) == max(allowed)
    else:
        with pytest.raises(UsageError, match="too few micro-batches"):
            layout.micro_batch_size(sequences)
