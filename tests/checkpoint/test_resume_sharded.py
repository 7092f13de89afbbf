import os
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dsv3.checkpoint.hf.convert import convert
from dsv3.errors import UsageError
from tests.checkpoint.folders import differing, tensors_in
from tests.checkpoint.runs import (
    assert_same_run,
    checkpoints,
    copy_at_step_2,
    metrics,
    saved_tensors,
    signal_after_step,
    train,
    write_tokens,
)
from tests.checkpoint.test_damage import file_size_limit, flip
from tests.ranks import on_ranks

# The float32 layouts come first.
QUICK = ["--pp=2 --ep=2", "--tp=2 --sp --zero=1", "--dtype=bfloat16 --zero=3"]
MORE = [
    "--ep=2",
    "--tp=2 --ep=2 --zero=3",
    "--pp=2 --zero=1",
    "--dtype=bfloat16 --ep=2 --zero=1",
    "--dtype=bfloat16 --pp=2 --ep=2 --set=tie_word_embeddings=true",
]


def in_float32(layouts):
    return [layout for layout in layouts if "bfloat16" not in layout]


def _copy(source, target):
    if dist.get_rank() == 0:
        copy_at_step_2(source, target)
    dist.barrier()
    return target


def _before(folder, number):
    """The run whose checkpoint the layout of this number takes over."""
    return folder / (f"{number - 1}" if number else "alone")


def _on_rank(folder, layouts):
    folder, rank, seen = Path(folder), dist.get_rank(), {}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(dist.get_world_size()))
    for number, layout in enumerate(layouts):
        train(folder / f"{number}", *layout.split())
        train(_copy(folder / f"{number}", folder / f"{number}-same"), "--resume", *layout.split())
    for number, layout in enumerate(in_float32(layouts)):
        other = _copy(_before(folder, number), folder / f"{number}-other")
        train(other, "--resume", *layout.split())

    groups = dist.get_pg_count()
    out, layout = folder / "troubled", layouts[0].split()
    with signal_after_step(1) if rank == 3 else nullcontext():
        seen["status"] = train(out, *layout)
    with file_size_limit(1000) if rank == 2 else nullcontext():
        try:
            train(out, *layout, "--resume", "--steps=9")
        except UsageError as error:
            seen["full"] = [str(error), checkpoints(out) if rank == 0 else None]
    dist.barrier()
    with signal_after_step(2):
        train(out, *layout, "--resume")
    if rank == 0:
        flip(out / "checkpoints/step-3/__1_0.distcp")
    dist.barrier()
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(out, *layout, "--resume")
    return seen | {
        "warned": [str(w.message) for w in caught],
        "groups": dist.get_pg_count() - groups,
    }


@pytest.fixture(scope="module", params=[QUICK, pytest.param(MORE, marks=pytest.mark.slow)])
def launch(unbroken, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("sharded")
    write_tokens(folder)
    shutil.copytree(unbroken, folder / "alone")
    return folder, on_ranks(4, _on_rank, str(folder), request.param), request.param


def assert_equal_to_rounding(ours, theirs):
    for a, b in zip(metrics(ours), metrics(theirs), strict=True):
        assert a == pytest.approx(b, rel=1e-5)
    expected, found = saved_tensors(theirs), saved_tensors(ours)
    for name in (name for name in expected if not name.startswith("random.")):
        assert (found[name] - expected[name]).norm() <= 2e-5 * expected[name].norm(), name


def test_same_layout_resumes_bit_for_bit(launch, tmp_path):
    folder, _, layouts = launch
    for number, layout in enumerate(layouts):
        run, converted = folder / f"{number}", tmp_path / f"{number}"
        assert_same_run(folder / f"{number}-same", run)
        convert(run, converted, torch.bfloat16 if "bfloat16" in layout else torch.float32)
        assert not differing(tensors_in(converted), tensors_in(run / "model")), layout


def test_other_layout_and_world_size_resume_to_rounding(launch, out):
    """Each is compared with the run that wrote its checkpoint, so that both have its first steps.

    Adam's first update is lr · g / (|g| + 1e-8), which magnifies the rounding of a gradient near
    zero. Layouts that each start from step 0 end a hundred times further apart than these do.
    """
    folder, _, layouts = launch
    for number in range(len(in_float32(layouts))):
        assert_equal_to_rounding(folder / f"{number}-other", _before(folder, number))
        alone = copy_at_step_2(folder / f"{number}", out.with_name(f"{number}"))
        train(alone, "--resume")
        assert_equal_to_rounding(alone, folder / f"{number}")


def test_signal_full_disk_and_damage_on_one_rank_reach_all(launch):
    folder, seen, _ = launch
    assert seen[0]["full"][1] == ["step-1"]
    for rank in seen:
        assert rank["status"] == 143 and "File too large" in rank["full"][0]
        assert ["step-3 is damaged: __1_0.distcp" in text for text in rank["warned"]] == [True]
    assert_same_run(folder / "troubled", folder / "0")


def test_saves_make_no_process_group(launch):
    assert [rank["groups"] for rank in launch[1]] == [0] * 4
