import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv3 import Config, DeepseekV3, Layout, parallelize
from dsv3.cli.flags import batch_from
from dsv3.cli.main import RANK_COMMANDS, parse
from dsv3.errors import UsageError
from dsv3.parallel.build import build
from dsv3.parallel.layout import SCHEDULES
from dsv3.parallel.pipeline.stages import balanced_split, plan_stages

TINY = Config()


@pytest.mark.parametrize(
    ("fields", "world_size", "message"),
    [
        ({"tp": 3}, 3, "tp=3 does not divide 4 heads; use 1, 2 or 4"),
        ({"ep": 3}, 3, "ep=3 does not divide 16 experts"),
        ({"etp": 3}, 3, "etp=3 does not divide 64 columns"),
        ({"ep": 4}, 6, "does not divide the 6 rank.*Use ep 1 or 2"),
        ({"ep": 2}, 1, "start 2 ranks"),
        ({"tp": 2, "pp": 2}, 6, "needs 4 ranks, but the world size is 6"),
        ({"dp": 2}, 4, "needs 2 ranks.*without dp"),
        ({"pp": 4, "schedule": "dualpipev"}, 4, "8 stages, but the model has 4 layers; use pp=2"),
        ({"pp": 2, "split": (1, 1, 2)}, 2, "split has 3 stages.*needs 2"),
        ({"pp": 2, "split": (1, 2)}, 2, "add up to the model's 4 layers"),
        ({"pp": 3, "split": (2, 0, 2)}, 3, "at least one in each"),
        ({"tp": 0}, 1, "tp must be a whole number"),
        ({"zero": 2}, 1, "zero must be one of 0, 1, 3"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_numbers(fields, world_size, message):
    with pytest.raises(UsageError, match=message):
        Layout(**fields).resolve(world_size, TINY)


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        ("--batch-size 5", {"dp": 2}, "dp=2 does not divide a batch size of 5; use 4 or 6"),
        ("--batch-size 8 --micro-batch-size 3", {}, "use 1, 2, 4 or 8"),
        ("--batch-size 2", {"dp": 2, "pp": 2}, "too few micro-batches.*batch size of 4"),
        ("--batch-size 4 --micro-batch-size 4", {"pp": 2}, "too few micro-batches.*use 1 or 2"),
        ("--seq-len 30", {"cp": 2}, "multiple of 4: 28 or 32"),
    ],
)
def test_a_batch_that_cannot_work_is_refused_with_the_nearest(flags, fields, message):
    with pytest.raises(UsageError, match=message):
        batch_from(parse("", RANK_COMMANDS, flags.split(), "train"), Layout(**fields), TINY)


@given(
    st.fixed_dictionaries(dict.fromkeys(("pp", "dp", "cp", "tp"), st.integers(1, 40))),
    st.sampled_from(list(SCHEDULES)),
    st.booleans(),
    st.none() | st.integers(1, 5),
)
def test_the_default_batch_is_never_refused(degrees, schedule, sp, micro):
    layout, args = Layout(**degrees, schedule=schedule, sp=sp), parse("", RANK_COMMANDS, ["train"])
    args.micro_batch_size = micro
    batch = batch_from(args, layout, TINY)
    count, rest = divmod(batch.size, layout.dp * batch.micro_size)
    assert not rest and layout.accepts(count) and batch.seq_len % layout.sequence_multiple == 0


@pytest.mark.parametrize(
    "fields", [{}, {"dp": 8}, {"cp": 2, "tp": 4, "sp": True}, {"pp": 2, "dp": 4}]
)
def test_the_default_batch_is_the_same_for_ordinary_layouts(fields):
    batch = batch_from(parse("", RANK_COMMANDS, ["train"]), Layout(**fields), TINY)
    assert (batch.size, batch.seq_len) == (16, 128)


def test_a_model_is_parallelized_only_once():
    with pytest.raises(UsageError, match="already"):
        parallelize(parallelize(DeepseekV3(TINY), Layout()), Layout())


def test_a_model_too_large_is_refused_before_it_is_allocated():
    with pytest.raises(UsageError, match=r"too large.*dsv3 plan"):
        build(Config.load("kimi-k2"))


def test_stages_are_balanced_by_cost_not_by_count():
    assert balanced_split([4, 1, 1, 1, 1, 1, 1], 2, 3) == (1, 4, 2)
    layout = Layout(pp=16, schedule="dualpipev")
    stages = plan_stages(build(Config.load("deepseek-v3"), device="meta"), layout)
    assert [stage.rank for stage in stages] == [*range(16), *reversed(range(16))]
    assert [layer for stage in stages for layer in stage.layers] == list(range(61))
    assert not stages[-1].layers  # Two heads and the prediction module outweigh any other stage.
