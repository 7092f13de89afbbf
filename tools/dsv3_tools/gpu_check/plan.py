"""The steps of the check, the most valuable first."""

from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
# The test files that go first, each with the processes that share its tests, since a process
# compiles on one core, and the GiB of GPU memory that one of them is expected to need.
KERNEL_TESTS = {
    "tests/kernels/test_real_sizes.py": (4, 7),
    "tests/kernels/*attention*.py": (3, 6),
    "tests/kernels/test_sparse.py": (2, 8),
    "tests/kernels/test_fp8.py": (3, 4),
    "tests/kernels/test_decode.py": (2, 2),
}
# V3's heads, and enough rows an expert for the GEMMs' large tiles.
TRAINED = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256}
TRAINED |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


class Step(NamedTuple):
    name: str
    arguments: list[str]  # Of python.
    gib: int | None = None  # The GPU memory that it needs beside others; None to run alone.
    warm_up: "Step | None" = None  # Compiles its kernels beforehand, while other steps run.


def plan(rehearsal: bool, fp8: bool = True) -> list[Step]:
    """A rehearsal takes the same steps on a CPU, at small sizes; the `gpu` tests are skipped."""
    files = _files_with_gpu_tests()
    kernels = {f: size for kind, size in KERNEL_TESTS.items() for f in files if fnmatch(f, kind)}

    def bench(name: str, words: str, model: str = "deepseek-v3", warm_gib: int = 0) -> Step:
        small = "--model tiny --device cpu --seq-len 8 --batch-size 2 --experts 8"
        size = small if rehearsal else f"--model {model} --device cuda"
        command = f"-m dsv3_tools bench {words} {size} --json --repeats".split()
        warm_up = Step(f"compile-{name}", [*command, "0"], warm_gib) if warm_gib else None
        return Step(f"bench-{name}", [*command, "1" if rehearsal else "5"], None, warm_up)

    def attention(length: int, warm_gib: int = 0) -> Step:
        return bench(f"v3-attention-{length}", f"attention --seq-len {length}", warm_gib=warm_gib)

    steps = [
        _training("training", rehearsal),
        *(
            step
            for path, (n, gib) in kernels.items()
            for step in _tests(path, 1 if rehearsal else n, gib)
        ),
        _training("training-fp8", rehearsal, "--fp8"),
        *(step for path in files if path not in kernels for step in _tests(path)),
        bench("v3-experts", "experts", warm_gib=18),
        attention(4096, warm_gib=8),
        bench("v32-sparse", "sparse --seq-len 16384", "deepseek-v3.2"),
        bench("v3-gemm", "gemm routing sort", warm_gib=7),
        bench("v3-decode", "decode"),
        bench("v3-fp8", "fp8", warm_gib=16),
        attention(32768),
        bench("v32-sparse-65536", "sparse --seq-len 65536", "deepseek-v3.2"),
        bench("v3-step", "block step"),
        bench("v2-lite", "experts", "deepseek-v2-lite", warm_gib=8),
        bench("v3-generate", "generate"),
        attention(16384),
        attention(8192),
        bench("v3-step-fp8", "step --fp8"),
        # One of 8 ranks. With 32 experts it would be V3's layer again.
        bench("kimi-k2", "routing experts --experts 48", "kimi-k2"),
    ]
    return [step for step in steps if fp8 or "fp8" not in step.name]


def _training(name: str, rehearsal: bool, *flags: str) -> Step:
    """The learning rate is low: at the usual one, rounding alone parts two runs' losses by 6%."""
    size, fields = "--device cuda --steps 30 --batch-size 4 --seq-len 1024 --lr 1e-4", TRAINED
    if rehearsal:
        size = "--device cpu --steps 2 --batch-size 1 --seq-len 8 --eval-batches 1"
        fields = {"num_hidden_layers": 2, "num_nextn_predict_layers": 0, "n_routed_experts": 8}
    model = [f"--set={key}={value}" for key, value in fields.items()]
    return Step(name, ["-m", "dsv3_tools.gpu_check.training", *size.split(), *model, *flags], 3)


def _tests(path: str, processes: int = 1, gib: int = 2) -> list[Step]:
    name = path.removesuffix(".py").replace("/test_", "-").replace("/", "-")
    command = ["-m", "pytest", path, "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    if processes == 1:
        return [Step(name, command, gib)]
    shards = range(1, processes + 1)
    return [Step(f"{name}-{n}", [*command, f"--shard={n}/{processes}"], gib) for n in shards]


def _files_with_gpu_tests() -> list[str]:
    """The other files may import what a GPU host lacks."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path.relative_to(ROOT)) for path in files if b"mark.gpu" in path.read_bytes()]
