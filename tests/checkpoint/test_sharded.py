"""Loading and saving on four ranks, all in one launch."""

import errno
import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dsv3 import Layout, load_pretrained, save_pretrained
from dsv3.checkpoint.hf.tensor_files import Reader
from dsv3.errors import UsageError
from dsv3.parallel.shards import local_shards
from tests.checkpoint.folders import differing, make_fp8, our_folder, rewrite, tensors_in
from tests.ranks import on_ranks

CASES = {
    "ep": ("float32", {"ep": 4}),
    "ep-dp": ("wide-router", {"ep": 2}),
    "tp-ep-etp": ("fp8", {"tp": 4, "ep": 2, "etp": 2}),  # Shards start inside FP8 blocks.
    "zero3": ("bfloat16", {"tp": 2, "ep": 2, "zero": 3}),
    "zero3-fp8": ("fp8", {"zero": 3}),
    "pp": ("float32", {"pp": 2, "ep": 2}),
    "pp-tied": ("tied", {"pp": 2, "tp": 2}),
}


def load_and_save(root):
    root, report = Path(root), {}
    for case, (source, layout) in CASES.items():
        dtype = torch.bfloat16 if source in ("bfloat16", "wide-router") else torch.float32
        with mock.patch.object(Reader, "read", autospec=True, side_effect=Reader.read) as read:
            model = load_pretrained(root / source, dtype=dtype, layout=Layout(**layout))
        whole = load_pretrained(root / source, dtype=dtype).state_dict()
        gathered = {
            name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        boxes = [call.args[2] for call in read.call_args_list if call.args[2]]
        report[case] = {
            "wrong": [name for name, t in gathered.items() if not torch.equal(t, whole[name])],
            "read": sum(math.prod(s.stop - s.start for s in box) for box in boxes),
            "held": sum(piece.tensor.numel() for piece in local_shards(model)),
        }
        save_pretrained(model, root / case)
    full = OSError(errno.ENOSPC, "No space left on device") if dist.get_rank() == 1 else None
    with (
        mock.patch("dsv3.checkpoint.hf.writing.MAX_FILE_BYTES", 5000),
        mock.patch.object(os, "fsync", side_effect=full),
        pytest.raises(UsageError) as refusal,
    ):
        save_pretrained(model, root / "ep")
    return report | {"refusal": str(refusal.value)}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("sharded")
    meant = {
        "float32": tensors_in(our_folder(root / "float32")),
        "bfloat16": tensors_in(our_folder(root / "bfloat16", torch.bfloat16)),
        "tied": tensors_in(our_folder(root / "tied", tie_word_embeddings=True)),
        "fp8": make_fp8(our_folder(root / "fp8")),
    }
    router = {"model.layers.1.mlp.gate.weight": torch.randn(8, 36)}
    meant["wide-router"] = meant["bfloat16"] | router
    rewrite(our_folder(root / "wide-router"), meant["wide-router"])
    return root, meant, on_ranks(4, load_and_save, str(root))


@pytest.mark.parametrize("case", CASES)
def test_each_rank_gets_its_own_part_and_reads_no_other(launch, case):
    reports = [report[case] for report in launch[2]]
    assert [report["wrong"] for report in reports] == [[]] * 4
    compared_with_copies = 4 * 67 * 36  # They are small, so one rank compares them for all.
    assert [report["read"] - report["held"] for report in reports] == [
        compared_with_copies,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("case", CASES)
def test_sharded_saving_gives_back_every_bit(launch, case):
    root, meant, _ = launch
    assert not differing(tensors_in(root / case), meant[CASES[case][0]])
    assert len(list((root / case).glob("*.safetensors"))) > 1
    assert load_pretrained(root / case).config.num_nextn_predict_layers == 1


def test_one_full_disk_stops_every_rank_and_leaves_nothing(launch):
    root, _, reports = launch
    assert all("No space left" in report["refusal"] for report in reports)
    assert not list((root / "ep").glob(".*"))
