import gc
import os
from importlib.util import find_spec

import pytest
import torch

# Both are read when triton and transformers are first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"

if torch.__version__ < "2.12":  # Its rule for meta tensors takes `out_dtype` for `beta`.
    _RULES = torch.library.Library("aten", "IMPL")
    _RULES.impl("addmm.dtype_out", lambda *_, out, **__: out, "Meta", allow_override=True)

gc.set_threshold(50_000)  # Each full collection walks all of torch and transformers.
torch.set_num_threads(1)
if find_spec("hypothesis"):  # No `gpu` test needs it, and a GPU host may lack it.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=25, database=None
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run every N-th test, from I")


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("shard").split("/"))
    items[:] = items[first - 1 :: step]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=torch.cuda.is_available())
def _release_gpu_memory():
    """Other processes may be testing on the same GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def short_run(tmp_path_factory):
    """The folder of a finished run of three steps. Tests must not change it."""
    from dsv3_tools.__main__ import main

    out = tmp_path_factory.mktemp("short")
    flags = "--steps 3 --batch-size 4 --seq-len 16 --device cpu --backend eager --out"
    assert main(["train", *flags.split(), str(out)]) == 0
    return out
