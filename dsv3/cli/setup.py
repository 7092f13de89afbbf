"""From flags to a model on this rank: the steps that train, verify and generate share."""

import os
from argparse import Namespace
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli.flags import layout_from
from dsv3.cli.output import speaks
from dsv3.config import Config
from dsv3.config.presets import PRESETS
from dsv3.hub import locate
from dsv3.parallel.layout import Layout

if TYPE_CHECKING:
    import torch

    from dsv3.model.transformer import DeepseekV3


@dataclass(frozen=True)
class Setup:
    config: Config
    folder: Path | None  # Of the weights; None where they are fresh.
    layout: Layout
    device: "torch.device"
    dtype: "torch.dtype"
    backend: str
    seed: int
    timeout: timedelta
    fp8: bool = False

    def join(self) -> None:
        """Meet the other ranks. Whatever can be refused should have been by now."""
        from dsv3.parallel import launch

        launch.join(self.device, self.timeout)

    def model(self, training: bool = False, filled: bool = True) -> "DeepseekV3":
        """For training it is float32, so that the `Trainer` can take exact masters from it."""
        import torch

        from dsv3.parallel.build import build

        self.join()
        if self.fp8 and not training:
            return self._held_in_fp8()
        own_masters = self.layout.zero == 3 and self.layout.least_world_size > 1
        model = build(
            self.config,
            layout=self.layout,
            device=self.device,
            dtype=torch.float32 if training and not own_masters else self.dtype,
            backend=self.backend,
            seed=self.seed,
            training=training,
        )
        return self.fill(model) if filled else model

    def _held_in_fp8(self) -> "DeepseekV3":
        from dsv3.checkpoint.hf.folder import Folder
        from dsv3.checkpoint.hf.fp8_models import fresh_model
        from dsv3.checkpoint.hf.pretrained import load_from

        options = {key: getattr(self, key) for key in ("layout", "device", "backend", "seed")}
        if not self.folder:
            return fresh_model(self.config, dtype=self.dtype, **options)
        return load_from(Folder(self.folder).checked(), self.config, self.dtype, True, **options)

    def fill(self, model: "DeepseekV3") -> "DeepseekV3":
        from dsv3.checkpoint.hf.pretrained import load_weights
        from dsv3.parallel.parallelize import fill_fresh

        if self.folder:
            load_weights(model, self.folder)
        else:
            fill_fresh(model)
        return model

    def describe(self, model: "DeepseekV3", seq_len: int = 1) -> str:
        from dsv3.backends import attention_kernel

        picked, usual = model.backend.on(self.device), Layout(dp=1, etp=1)
        backend = picked.name
        if backend == "triton" and self.device.type == "cpu":
            backend += " (interpreted)"
        elif backend == "triton":
            rows = self.config, seq_len, self.layout.cp, self.dtype, self.device
            backend += f" (attention by {attention_kernel(picked, *rows)})"
        chosen = ((f.name, getattr(self.layout, f.name)) for f in fields(Layout))
        layout = " ".join(f"{k}={v}" for k, v in chosen if v != getattr(usual, k))
        ranks = self.layout.least_world_size
        return (
            f"backend {backend}, {str(self.dtype).removeprefix('torch.')}{' with FP8' * self.fp8}, "
            f"{ranks} {self.device.type} rank{'s' * (ranks > 1)}{f': {layout}' * bool(layout)}"
        )


def set_up(args: Namespace) -> Setup:
    """Check the model, the layout and the device. No rank has met another yet."""
    folder = weights_folder(args.model)
    config = Config.load(folder or args.model).override(args.set)
    layout = layout_from(args).resolve(int(os.getenv("WORLD_SIZE", "1")), config)
    import torch

    kind = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "cpu" and args.backend == "triton":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
    from dsv3.backends import get_backend, require_device
    from dsv3.checkpoint.hf.pretrained import folder_config
    from dsv3.parallel.launch import local_device

    if folder:
        config = folder_config(folder).override(args.set)
    if not speaks():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    dtype = getattr(torch, args.dtype or ("bfloat16" if kind == "cuda" else "float32"))
    timeout = timedelta(seconds=args.timeout)
    device = local_device(kind)
    require_device(args.backend, device)
    if args.fp8:
        from dsv3.fp8.backend import require_fp8

        require_fp8(get_backend(args.backend), device)
    return Setup(config, folder, layout, device, dtype, args.backend, args.seed, timeout, args.fp8)


def weights_folder(source: str) -> Path | None:
    """None for a preset or a config.json."""
    if source.lower() in PRESETS:
        return None
    from dsv3.checkpoint.hf.assets import MODEL_FILES

    path = locate(source, MODEL_FILES, PRESETS)
    return path if path.is_dir() else None
