"""Which GPUs the kernels refuse, and that each way in says why."""

from types import SimpleNamespace

import pytest
import torch

from dsv3.backends import Auto, get_backend
from dsv3_kernels import ops, target
from dsv3_tools.__main__ import main

FENCE = (
    r"Triton 3\.6\.0 leaves out a memory fence.*sm_100.*Upgrade Triton to 3\.7\.1.*torch backend"
)


@pytest.fixture
def pretend(monkeypatch):
    def pretend(arch, triton):
        monkeypatch.setattr(target, "INTERPRETED", False)
        monkeypatch.setattr(target, "TRITON_VERSION", triton)
        monkeypatch.setattr(target, "_gpu", lambda index: target.Gpu(arch, name="GPU"))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    return pretend


@pytest.mark.parametrize(
    ("arch", "triton", "runs"),
    [
        (75, (3, 7, 1), False),
        (90, (3, 6, 0), True),
        (100, (3, 6, 0), False),
        (103, (3, 7, 0), False),
        (120, (3, 6, 0), False),
        (100, (3, 7, 1), True),
        (100, (3, 10, 0), True),
    ],
)
def test_auto_takes_torch_where_the_kernels_are_refused(pretend, arch, triton, runs):
    pretend(arch, triton)
    auto = Auto()
    auto.kernels = get_backend("triton")  # As in a CUDA build of torch.
    assert ops.supports("cuda") == runs
    assert auto.on(torch.device("cuda", 0)).name == ("triton" if runs else "torch")


def test_a_launch_on_blackwell_names_the_missing_fence(pretend):
    pretend(100, (3, 6, 0))
    storage = SimpleNamespace(device=torch.device("cuda", 0))
    with pytest.raises(ValueError, match=FENCE):
        target.target_of(SimpleNamespace(device=storage.device, untyped_storage=lambda: storage))


def test_the_triton_backend_is_refused_before_any_work(pretend, tmp_path, capsys):
    pretend(100, (3, 6, 0))
    flags = "--steps 1 --device cuda --backend triton --out"
    assert main(["train", *flags.split(), str(tmp_path / "run")]) == 2
    assert "leaves out a memory fence" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "run").exists()


def test_bench_refuses_it_too(pretend, capsys):
    pretend(100, (3, 6, 0))
    assert main(["bench", "gemm", "--device", "cuda", "--backend", "triton"]) == 2
    assert "leaves out a memory fence" in " ".join(capsys.readouterr().err.split())
