"""The CPU time that the host takes to launch each operation, over the stub driver. Needs no GPU.

    python -m tests.kernels.host_time [CHECKOUT...]

Other checkouts are timed in turns with this one, each in a process of its own. The stub returns
at once, so a real driver adds its own time to every launch.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import triton

from tests.kernels import stub_driver

ROOT = Path(__file__).parents[2]
TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 256, 256, 2, 2  # Small, with the tiles of V3.
ROUNDS, CALLS = 60, 10
# Like CUDA's caching allocator, malloc then keeps what is freed.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def cases():
    from dsv3_kernels import ops

    def leaf(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype, requires_grad=True)

    x, weights = leaf(TOKENS, HIDDEN), leaf(TOKENS, TOP_K, dtype=torch.float32)
    stacks = [leaf(EXPERTS, WIDTH, HIDDEN) for _ in range(2)] + [leaf(EXPERTS, HIDDEN, WIDTH)]
    ids, dy = torch.zeros(TOKENS, TOP_K, dtype=torch.int64), torch.empty_like(x)
    buffers = [torch.empty_like(w, dtype=torch.float32) for w in stacks]
    sinks = [lambda add, buffer=buffer: add(buffer) for buffer in buffers]
    offsets, logits = torch.zeros(EXPERTS, dtype=torch.int32), leaf(TOKENS, EXPERTS)
    rows, d_weights = leaf(TOKENS * TOP_K, HIDDEN), torch.empty_like(weights)
    q, kv, k_rope = leaf(1, 64, 2, 192), leaf(1, 64, 2, 256), leaf(1, 64, 64)
    k, v = kv.chunk(2, -1)
    sizes = cycle(range(200, TOKENS * TOP_K))

    def layer(**options):
        return ops.experts(x, weights, ids, *stacks, **options)

    grad, leaves = torch.autograd.grad, [x, weights, *stacks]
    calls = {
        "expert layer, forward and backward": lambda: grad(layer(), leaves, dy),
        "  with a new row count each time": lambda: grad(layer(size=next(sizes)), leaves, dy),
        "  into float32 buffers": lambda: grad(layer(sinks=sinks), leaves[:2], dy),
        "expert layer, no gradients": torch.no_grad()(layer),
        "grouped_mm, no gradients": torch.no_grad()(
            lambda: ops.grouped_mm(rows, stacks[0], offsets)
        ),
        "route, forward and backward": lambda: grad(
            ops.route(logits, None, top_k=TOP_K)[0], logits, d_weights
        ),
    }
    if hasattr(ops, "attention"):  # An older checkout has none.
        calls["attention, no gradients"] = torch.no_grad()(lambda: ops.attention(q, k, k_rope, v))
    return calls


def serve():
    """Print the names of the cases; then, for each name read, the milliseconds of one call."""
    from dsv3_kernels.target import pinned

    torch.set_num_threads(1)
    with pinned(stub_driver.install()[1]):
        calls = cases()
        print(json.dumps(list(calls)), flush=True)
        for line in sys.stdin:
            call = calls[json.loads(line)]
            call()
            start = time.process_time()
            for _ in range(CALLS):
                call()
            print((time.process_time() - start) / CALLS * 1e3, flush=True)


def answer(worker):
    return json.loads(worker.stdout.readline() or sys.exit("A checkout failed; see above."))


def milliseconds(worker, name):
    print(json.dumps(name), file=worker.stdin, flush=True)
    return answer(worker)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", nargs="*", type=Path, help="others, to time beside this one")
    others = parser.parse_args().checkouts
    for checkout in others:
        if not (checkout / "kernels/dsv3_kernels").is_dir():
            parser.error(f"{checkout} has no kernels/dsv3_kernels")
    print(f"torch {torch.__version__}, Triton {triton.__version__}; medians of {ROUNDS} rounds")
    command = [sys.executable, "-c", "from tests.kernels.host_time import serve; serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workers, names = [], []
        for checkout in ROOT, *others:
            env = stub_driver.environment(folder, checkout.resolve() / "kernels") | KEEP_MEMORY
            workers.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            names.append(answer(workers[-1]))
        for name in names[0]:
            able = workers if all(name in known for known in names) else workers[:1]
            rounds = [[milliseconds(worker, name) for worker in able] for _ in range(ROUNDS)]
            line = f"{name:36}{median(times[0] for times in rounds):6.3f} ms"
            for i, checkout in enumerate(others[: len(able) - 1], 1):
                ratio = median(times[0] / times[i] for times in rounds)
                line += f"  {ratio:.2f} of {checkout} ({median(t[i] for t in rounds):.3f} ms)"
            print(line, flush=True)


if __name__ == "__main__":
    main()
