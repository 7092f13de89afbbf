"""Opens what stands for an adapter: PEFT's folder, a hub name, a LoRA run or its checkpoint."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from dsv3.checkpoint.adapter.adapter import Adapter
from dsv3.checkpoint.adapter.base import Base, settings_of
from dsv3.checkpoint.adapter.locating import locate_adapter
from dsv3.checkpoint.adapter.peft_config import BASE, MTP_WEIGHTS, WEIGHTS
from dsv3.checkpoint.adapter.peft_folder import PeftFolder
from dsv3.checkpoint.hf import names
from dsv3.checkpoint.hf.assets import COMPANIONS
from dsv3.checkpoint.resume.manager import newest_whole
from dsv3.checkpoint.resume.step_folder import StepFolder
from dsv3.config import Config
from dsv3.files import file_error, printable, user_path
from dsv3.lora.attach import matrices_of
from dsv3.parallel.shards import LocalShard
from dsv3.run_states import ADAPTER_CONFIG


def open_adapter(source: str | Path, config: Config) -> Adapter:
    """The adapter at `source`, checked against the model of `config`."""
    paths = locate_adapter(source, [WEIGHTS, MTP_WEIGHTS, BASE, *COMPANIONS])
    if (paths[0] / ADAPTER_CONFIG).exists():
        return PeftFolder(paths[0], config)
    found = newest_whole(paths, lambda step: StepAdapter(step, config))
    if found.path != user_path(source):
        note = f"Taking the adapter of step {found.step.position.step}, from {found.path}."
        warnings.warn(printable(note), stacklevel=1)
    return found


class StepAdapter(Adapter):
    """The float32 masters in a checkpoint of a LoRA run."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.step = path, StepFolder(path)
        if not self.step.lora:
            raise file_error(path, "it holds a whole model, and no adapter. Give it as the model.")
        self.lora, self.base = self.step.lora, Base(*self.step.base)
        self.trained = settings_of(self.step.config)
        ours, theirs = matrices_of(config), matrices_of(self.step.config)
        fix = f"It is an adapter for another model: use it with {self.base.name}."
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, (rank, _) in self.lora._sizes.items():
            if name not in ours and names.layer_of(name) in names.prediction_layers(
                self.step.config
            ):
                continue
            needed = ours[name].shapes(rank) if name in ours else {}
            for factor, shape in theirs[name].shapes(rank).items():
                if needed.get(factor) != shape:
                    room = f"needs {list(needed[factor])}" if needed else "has no such matrix"
                    cause = f"{factor} has the shape {list(shape)}, where this model {room}."
                    raise file_error(path, f"{cause} {fix}")
            self.shapes |= needed
        if (layers := self.step.config.num_hidden_layers) != config.num_hidden_layers:
            cause = f"its model has {layers} layers, and this one {config.num_hidden_layers}."
            raise file_error(path, f"{cause} {fix}")
        self.step.verify()

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        with self.step.reading():
            self.step.reader.fill([LocalShard(name, values, shape, (0,) * len(shape), True)])
        return values
