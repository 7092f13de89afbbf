"""The time model: its parts on made-up traces, and the whole beside published runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dsv3.config import Config
from dsv3.parallel.layout import Layout
from dsv3.planning import routing, schedules, search, streams
from dsv3.planning.dry_run import Job
from dsv3.planning.flops import flops_per_token
from dsv3.planning.gpus import GPUS
from dsv3.planning.memory import estimate, meta_model, observe
from dsv3.planning.meter import Meter, padded_flops, traffic
from dsv3.planning.products import Product
from dsv3.planning.streams import Efficiency, Kernel, Start, Wait
from tests.planning import published_runs

H100 = GPUS["h100"]
SECOND = Kernel(streams.MATMULS, 1.0, 0.0, False)
BETWEEN = np.array([0, 50e9])  # A second's worth.
V3 = Config.load("deepseek-v3").override(["num_hidden_layers=8", "first_k_dense_replace=0"])
V3 = V3.override(["num_nextn_predict_layers=0", "vocab_size=1024"])


def played(*events, launch=0.0):
    times = streams.play([events], H100, Efficiency(1, 1, launch))[0]
    return dict(zip(streams.NAMES, times.round(3), strict=False))


def test_traffic_costs_only_what_outlasts_the_kernels_before_its_wait():
    start, wait = Start(0, 3 * BETWEEN, True, False), Wait(0, False)
    assert played(start, wait, SECOND)["traffic_between_nodes"] == 3
    assert played(start, SECOND, wait)["traffic_between_nodes"] == 2
    hidden = played(start, *[SECOND] * 4, wait)["traffic_between_nodes"]
    assert 0 < hidden < 3 * streams.CONTENTION


def test_collectives_queue_on_one_link_and_not_across_the_two():
    def both(sizes):
        first, second = Start(0, BETWEEN, True, False), Start(1, sizes, True, False)
        return sum(played(first, second, Wait(0, False), Wait(1, False)).values())

    assert (both(BETWEEN), both(np.array([450e9, 0]))) == (2, 1)


def test_launches_cost_nothing_until_the_host_has_waited():
    small = [Kernel(streams.OTHER_KERNELS, 0.0, 0.0, False)] * 10
    assert played(SECOND, *small, launch=0.01)["host"] == 0.01
    assert played(SECOND, Wait(None, True), *small, launch=0.01)["host"] == 0.11


def test_waiting_for_counts_on_a_side_stream_does_not_drain_the_kernels():
    counts = Start(0, np.array([1.0, 0]), True, False)
    assert played(counts, SECOND, Wait(0, True), SECOND, launch=0.01)["host"] == 0.02


def test_small_matmuls_and_small_groups_yield_less():
    def share(m, n, k, groups=None):
        a, b, out = (torch.empty(*x, device="meta") for x in ((m, k), (k, n), (m, n)))
        product = Product(a, b[None], out, torch.empty(groups)) if groups else Product(a, b, out)
        return product.flops / padded_flops(product, H100.sms)

    assert share(8192, 8192, 8192) > 0.95 > 0.1 > share(256, 512, 8192)
    assert share(8192, 2048, 7168, 4) > 0.85 > 0.4 > share(8192, 2048, 7168, 256)


def test_traffic_leaves_the_node_only_where_the_ranks_do():
    assert traffic("all_reduce", 8, range(8), 8).tolist() == [14, 0]
    assert traffic("all_to_all", 4, range(0, 32, 8), 8).tolist() == [0, 3]


def test_even_routing_reaches_as_many_nodes_as_the_groups_allow():
    nodes = routing.choices(V3, 64, None, 1, nodes=2) // 128
    assert (nodes.amin(1) != nodes.amax(1)).all()


def idle(schedule, count=32, forward=1):
    layout, seconds = Layout(pp=4, schedule=schedule), {"forward": forward, "backward": 2 * forward}
    total = schedules.step_seconds(layout, count, lambda turn: seconds.get(turn[0][0], forward))
    return total - 3 * forward * count * layout.stages // 4


def test_bubble_is_the_textbook_one_for_1f1b_and_less_for_the_others():
    assert idle("1f1b", forward=2) == 3 * 6
    assert idle("interleaved") == 3 * 3
    assert idle("dualpipev") < 3 * 3


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "dualpipev"])
def test_a_long_step_is_extrapolated_to_what_playing_it_all_gives(schedule):
    layout = Layout(pp=4, ep=2, schedule=schedule, overlap=True, recompute="full")

    def seconds(turn):
        return sum((1 + (part == "backward")) * (1 + stage / 8) for part, stage in turn)

    delays = [0.3] * (layout.stages - 1)
    whole = max(slot.end for slot in schedules.timeline(layout, 96, seconds, delays))
    assert schedules.step_seconds(layout, 96, seconds, delays) == pytest.approx(whole, rel=0.01)


def v3_job(**layout):
    layout = Layout(ep=16, zero=1, gpus_per_node=8, **layout)
    return Job(V3, layout.resolve(16 * layout.pp, V3), 16 * 32, 1, 4096)


@pytest.fixture(scope="module")
def finder():
    return search.Search(V3, H100)


def step_of(finder, job):
    return finder.cost(job).step(job, finder.stages(job))


@pytest.mark.parametrize("layout", [{}, {"pp": 2}, {"pp": 2, "schedule": "dualpipev"}])
def test_overlap_hides_traffic_and_changes_no_kernel(finder, layout):
    plain, hidden = (step_of(finder, v3_job(**layout, overlap=x)) for x in (False, True))
    assert hidden.parts["traffic_between_nodes"] < 0.75 * plain.parts["traffic_between_nodes"]
    assert hidden.times[streams.KERNELS] == pytest.approx(plain.times[streams.KERNELS])
    job = v3_job(**layout, overlap=True)
    cost, stages = finder.cost(job), finder.stages(job)
    assert cost.least_seconds(job, stages) <= hidden.seconds
    assert cost.step(job, stages, ideal=True).seconds <= hidden.seconds


def test_skew_slows_the_experts_and_their_traffic(finder):
    even, uneven = (step_of(x, v3_job()).parts for x in (finder, search.Search(V3, H100, 2)))
    assert uneven["matmuls"] > 1.3 * even["matmuls"]
    assert uneven["traffic_in_node"] > 1.3 * even["traffic_in_node"]
    assert uneven["attention"] == even["attention"]


def test_a_whole_backward_put_together_from_its_halves_is_the_traced_one():
    def backward(split):
        meters = []
        job = replace(v3_job(), config=V3.override(["num_hidden_layers=1"]))
        observe(job, 0, lambda m: meters.append(Meter(H100, m)) or meters[0], rounds=[split])
        events = meters[0].trace["backward", 0]
        return [event if isinstance(event, Kernel) else type(event) for event in events]

    assert backward(True) == backward(False)


def test_v3_needs_the_flops_that_megatron_counts():
    config = Config.load("deepseek-v3")
    job = Job(config, Layout(), 1, 1, 4096)
    # Megatron-Bridge's table has 338 TFLOP/s beside 1,297 tokens/s.
    assert flops_per_token(meta_model(config), job) == pytest.approx(338e12 / 1297, rel=0.01)


@pytest.mark.sweep
def test_the_rough_peak_rules_out_no_stage_of_the_published_layout():
    job, stages, profile = published_runs.traced(published_runs.RUNS[-1], False)
    for row in estimate(job, stages, detail=False):
        rough = profile.rough_peak(job, [s for s in stages if s.rank == row["stage"]])
        assert 0.85 < rough / row["peak_bytes"] <= 1


def test_published_runs_are_met_within_a_fifth_at_the_median():
    errors = {x.name: abs(published_runs.ratio(x, streams.FITTED) - 1) for x in published_runs.RUNS}
    assert np.median(list(errors.values())) < 0.2
    # That one sends a token once for each expert, in one hop. docs/plan.md has the rest.
    assert [name for name, error in errors.items() if error > 0.5] == ["torchtitan, V3, 512 H100s"]


@pytest.mark.slow
def test_the_constants_and_the_error_that_plan_shows_are_those_of_the_fit():
    best, without = published_runs.fit()
    pairs = zip(published_runs.RUNS, without, strict=True)
    errors = [abs(published_runs.ratio(*pair) - 1) for pair in pairs]
    found = {"published_runs": len(errors), "median": np.median(errors), "worst": max(errors)}
    found["median_by_source"] = np.median(published_runs.errors_by_source())
    assert best == streams.FITTED
    assert found == pytest.approx(streams.ERROR, abs=0.02)
