"""A copy of the metrics for TensorBoard."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsv3.errors import require


def writer_class() -> Any:
    return require("torch.utils.tensorboard", "tensorboard", "--tensorboard").SummaryWriter


def logged(steps: Iterator[dict[str, Any]], folder: Path, first: int) -> Iterator[dict[str, Any]]:
    """Passes `steps` on. What an earlier attempt logged from step `first` on is superseded."""
    with writer_class()(str(folder), purge_step=first, flush_secs=10) as writer:
        for metrics in steps:
            for name, value in metrics.items():
                if name != "step":
                    writer.add_scalar(name, value, metrics["step"])
            yield metrics
