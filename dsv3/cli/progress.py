"""The progress of training: a live bar in a terminal, and plain lines when piped."""

import sys
import time
from datetime import timedelta
from typing import Any, Self

from rich import progress
from rich.console import Console

from dsv3.cli.output import say, speaks

LINES, SECONDS = 20, 30  # When piped: this many lines a run, and one at least this often.


class Progress:
    def __init__(self, steps: int, aside: bool) -> None:
        self.steps, self.aside = steps, aside
        self.began = self.printed = time.monotonic()
        self.done = 0
        self.live = speaks() and (sys.stderr if aside else sys.stdout).isatty()
        columns = progress.BarColumn(10), progress.TextColumn("{task.description}", markup=False)
        self.bar = progress.Progress(*columns, console=Console(stderr=aside), transient=True)
        self.task = self.bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        if self.live:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.bar.stop()

    def show(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self.done += 1
        left = timedelta(seconds=round((now - self.began) / self.done * (self.steps - step)))
        parts = [f"step {step}/{self.steps}", f"loss {metrics['loss']:.3f}"]
        if "indexer_loss" in metrics:
            parts.append(f"indexer {metrics['indexer_loss']:.3f}")
        parts.append(f"{metrics['tokens_per_s']:,.0f} tokens/s")
        if "max_load" in metrics:
            parts.append(f"max load {metrics['max_load']:.2f}×")
        line = "  ".join([*parts, f"{left} left"])
        self.bar.update(self.task, completed=step, description=line)
        due = self.done == 1 or step % -(-self.steps // LINES) == 0 or now > self.printed + SECONDS
        if step == self.steps or (due and not self.live):
            self.printed = now
            say(line, aside=self.aside)
        if "eval_loss" in metrics:
            unused = metrics.get("unused_experts")
            note = "" if unused is None else f", {unused} experts unused"
            say(f"Held-out loss {metrics['eval_loss']:.3f} nats a token{note}", aside=self.aside)
