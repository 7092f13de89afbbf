"""Trains one small model in bfloat16 and in FP8 from three seeds, and plots the held-out loss.

    python -m tests.fp8.loss_curves FOLDER

Runs that FOLDER already holds are not repeated. The plot needs matplotlib.
"""

import json
import sys
from pathlib import Path
from statistics import mean

from tests import ranks

SEEDS, STEPS = (0, 1, 2), 300
# Every projection has at least 256 inputs and 256 outputs.
MODEL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
FLAGS = f"--steps {STEPS} --batch-size 8 --seq-len 64 --lr 1e-3 --eval-every 50 --eval-batches 16"


def held_out_losses(folder, seed, fp8):
    out = folder / f"{'fp8' if fp8 else 'bfloat16'}-{seed}"
    if not (out / "model").exists():
        command = [sys.executable, "-m", "dsv3.run", "train", *FLAGS.split(), *["--fp8"] * fp8]
        command += ["--dtype", "bfloat16", "--seed", str(seed), "--out", str(out), "--resume"]
        command += [word for key, value in MODEL.items() for word in ("--set", f"{key}={value}")]
        done = ranks.run(command, timeout=3000)
        assert done.returncode == 0, done.stderr
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {step["step"]: step["eval_loss"] for step in steps if "eval_loss" in step}


def compare(folder):
    """For each seed, the curves of bfloat16 and of FP8."""
    return [[held_out_losses(folder, seed, fp8) for fp8 in (False, True)] for seed in SEEDS]


def plot(pairs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = list(pairs[0][0])
    middle = [mean(wide[step] for wide, _ in pairs) for step in steps]
    spread = [
        [
            100 * (pick(wide[s] for wide, _ in pairs) / m - 1)
            for s, m in zip(steps, middle, strict=True)
        ]
        for pick in (min, max)
    ]
    gaps.fill_between(steps, *spread, color="0.88", label="bfloat16's seeds, about their mean")
    for seed, (wide, narrow) in zip(SEEDS, pairs, strict=True):
        hide = "_" * (seed != SEEDS[0])
        losses.plot(steps, list(wide.values()), "C0-", lw=1, label=hide + "bfloat16")
        losses.plot(steps, list(narrow.values()), "C1--", lw=1, label=hide + "FP8")
        gap = [100 * (narrow[step] / wide[step] - 1) for step in steps]
        gaps.plot(steps, gap, "C1.-", lw=1, label=hide + "FP8, against the same seed")
    gaps.axhline(0, color="0.4", lw=0.5)
    losses.set(xlabel="step", ylabel="held-out loss, nats a byte")
    gaps.set(xlabel="step", ylabel="difference, %")
    losses.legend(frameon=False)
    gaps.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    pairs = compare(folder)
    for seed, (wide, narrow) in zip(SEEDS, pairs, strict=True):
        gap = narrow[STEPS] / wide[STEPS] - 1
        print(f"seed {seed}: bfloat16 {wide[STEPS]:.4f}, FP8 {narrow[STEPS]:.4f}, {gap:+.2%}")
    plot(pairs, folder / "fp8-loss.png")
