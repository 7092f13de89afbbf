"""From flags to a model on this rank: the steps that train, verify and generate share."""

import os
import warnings
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv3.cli.flags import configured, interpret_on_cpu, layout_from, lora_from
from dsv3.cli.output import say, speaks
from dsv3.config import Config
from dsv3.config.lora import Lora, as_flags
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError
from dsv3.files import file_error, printable, user_path
from dsv3.hub import locate
from dsv3.parallel.layout import Layout
from dsv3.run_states import CONFIG, has_vocabulary, logged_step, refuse_an_adapter, step_folders

if TYPE_CHECKING:
    import torch

    from dsv3.checkpoint.adapter.adapter import Adapter
    from dsv3.checkpoint.adapter.base import Base
    from dsv3.checkpoint.hf.folder import Folder
    from dsv3.model.transformer import DeepseekV3


@dataclass
class Setup:
    config: Config
    # The tokenizer's: the model's folder, or that of an adapter with its own. Fresh weights
    # have none. A hub's has only the small files until `fetch`.
    folder: Path | None
    layout: Layout
    device: "torch.device"
    dtype: "torch.dtype"
    backend: str
    seed: int
    timeout: timedelta
    fp8: bool
    args: Namespace
    source: "Folder | None"
    lora: Lora | None = None  # From the flags or from `adapter`, with the size of every matrix.
    adapter: "Adapter | None" = None

    def choose_adapter(self) -> None:
        """Check the LoRA flags and --adapter against `config`."""
        from dsv3.checkpoint.adapter.sources import open_adapter
        from dsv3.lora.attach import matrices_of, sized

        if lora := lora_from(self.args):
            self.lora = lora = sized(lora, matrices_of(self.config))
        if (name := getattr(self.args, "adapter", None)) is None:
            return
        self.adapter = open_adapter(name, self.config)
        self.lora = own = self.adapter.lora
        main = matrices_of(replace(self.config, num_nextn_predict_layers=0))  # All that PEFT has.
        if lora and any(own._sizes.get(name) != lora._sizes.get(name) for name in main):
            cause = f"it has {as_flags(own)}, and this command {as_flags(lora)}."
            raise file_error(self.adapter.path, f"{cause} Leave the LoRA flags out.")
        if has_vocabulary(self.adapter.path):
            self.folder = self.adapter.path

    def base(self) -> "Base":
        """What an adapter is trained on. Without its weights at hand, it has no fingerprint."""
        from dsv3.checkpoint.adapter.base import Base, fingerprint

        if not self.source:
            return Base(f"{self.args.model} --seed {self.seed}", f"seed {self.seed}")
        known = self.lora and not self.source.problems
        return Base(self.args.model, fingerprint(self.source) if known else None)

    def join(self) -> None:
        """Meet the other ranks. Whatever can be refused should have been by now."""
        from dsv3.parallel import launch

        launch.join(self.device, self.timeout)

    def fetch(self, training: bool = False) -> None:
        """Meet the other ranks, and download a hub's weights once the model is known to fit.

        `config` then loses any MTP module that the files turn out to lack.
        """
        from dsv3.checkpoint.hf import sources, writing
        from dsv3.checkpoint.hf.pretrained import try_building
        from dsv3.generation.batch import check_supported
        from dsv3.parallel.launch import on_rank_zero

        self.join()
        if not (self.source and sources.lacks_weights(self.args.model, self.source)):
            return
        if out := getattr(self.args, "out", None):
            on_rank_zero(lambda: writing.require_writable(user_path(out)))
        options = self._options(training)
        try_building(self.source, self.config, fp8=self._holds_fp8(training), **options)
        self.source = sources.opened(self.args.model, self.source)
        self.folder, self.config = self.source.path, _config(self.args, self.source)
        self.choose_adapter()
        if getattr(self.args, "speculate", False):
            check_supported(self.config, self.layout, True)

    def model(self, training: bool = False, filled: bool = True) -> "DeepseekV3":
        """What is to train is float32, so that the `Trainer` can take exact masters from it.

        An adapter's base is always `filled`, since no checkpoint holds it.
        """
        from dsv3.checkpoint.hf.fp8_models import fresh_model
        from dsv3.checkpoint.hf.pretrained import load_from
        from dsv3.parallel.build import build
        from dsv3.parallel.state import parallel_of
        from dsv3.torch_private import apply_to_tensors

        filled = filled or bool(self.lora)
        self.fetch(training) if filled else self.join()
        if self.adapter and self.source:
            self.adapter.check_base(self.source)
        elif self.adapter:
            self.adapter.warn_if_not(self.base())
        if self.adapter and self.adapter.dropout and training:
            note = f"{self.adapter.path} sets lora_dropout, but dsv3 trains without dropout."
            warnings.warn(printable(note), stacklevel=1)
        options = self._options(training)
        if not self._holds_fp8(training):
            model = build(self.config, **options)
            model = self.fill(model) if filled else model
        elif self.source:
            model = self._adapted(load_from(self.source, self.config, fp8=True, **options))
        else:
            model = self._adapted(fresh_model(self.config, **options))
        if self.lora and not (training or parallel_of(model).dtype):  # Or each call would cast.
            apply_to_tensors(model, lambda t: t.to(self.dtype) if t.requires_grad else t)
        return model

    def _holds_fp8(self, training: bool) -> bool:
        return self.fp8 and bool(self.lora or not training)

    def _adapted(self, model: "DeepseekV3") -> "DeepseekV3":
        from dsv3.checkpoint.hf.pretrained import finish_loading

        if not self.source:
            vars(model)["lora_base"] = self.base()
        finish_loading(model, self.args.model, self.adapter)
        return model

    def _options(self, training: bool) -> dict[str, Any]:
        import torch

        own_masters = self.layout.zero == 3 and self.layout.least_world_size > 1
        dtype = torch.float32 if training and not (own_masters or self.lora) else self.dtype
        keys = "layout", "device", "backend", "seed", "lora"
        options = {key: getattr(self, key) for key in keys} | {"dtype": dtype, "training": training}
        return options | {"indexer_warmup": getattr(self.args, "indexer_warmup", False)}

    def fill(self, model: "DeepseekV3") -> "DeepseekV3":
        """`model` must have been built from `config` after `fetch`."""
        from dsv3.checkpoint.hf.pretrained import fill
        from dsv3.parallel.parallelize import fill_fresh

        if self.source:
            fill(model, self.source)
            vars(model).pop("float32_routers")  # A run saves the routers that it computed with.
        else:
            fill_fresh(model)
        return self._adapted(model)

    def describe(self, model: "DeepseekV3", seq_len: int = 1) -> str:
        from dsv3.backends import attention_kernel
        from dsv3.backends.own import label

        picked, usual = model.backend.on(self.device), Layout(dp=1, etp=1)
        backend = label(picked)
        if picked.built_in.name == "triton" and self.device.type == "cpu":
            backend += " (interpreted)"
        elif backend == "triton":
            rows = self.config, seq_len, self.layout.cp, self.dtype, self.device
            backend += f" (attention by {attention_kernel(picked, *rows)})"
        chosen = ((f.name, getattr(self.layout, f.name)) for f in fields(Layout))
        layout = " ".join(f"{k}={v}" for k, v in chosen if v != getattr(usual, k))
        ranks = self.layout.least_world_size
        types = f"{str(self.dtype).removeprefix('torch.')}{' with FP8' * self.fp8}"
        types += f", LoRA of rank {self.lora.rank}" if self.lora else ""
        return (
            f"backend {backend}, {types}, "
            f"{ranks} {self.device.type} rank{'s' * (ranks > 1)}{f': {layout}' * bool(layout)}"
        )


def set_up(args: Namespace) -> Setup:
    """Check the model, the layout and the device. No rank has met another, or fetched weights."""
    if not speaks():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    path = None if args.model.lower() in PRESETS else locate(args.model, [CONFIG], PRESETS)
    if path:
        refuse_an_adapter(path)
    config = configured(Config.load(path or args.model), args)
    layout = layout_from(args).resolve(int(os.getenv("WORLD_SIZE", "1")), config)
    import torch

    kind = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    interpret_on_cpu(kind, args.backend)
    from dsv3.backends import get_backend, require_device
    from dsv3.parallel.launch import local_device

    dtype = getattr(torch, args.dtype or ("bfloat16" if kind == "cuda" else "float32"))
    timeout = timedelta(seconds=args.timeout)
    device = local_device(kind)
    require_device(args.backend, device)
    if args.fp8:
        from dsv3.fp8.backend import require_fp8

        require_fp8(get_backend(args.backend), device)
    source = _preview(args) if path and path.is_dir() else None
    folder, config = (source.path, _config(args, source)) if source else (None, config)
    setup = Setup(
        config,
        folder,
        layout,
        device,
        dtype,
        args.backend,
        args.seed,
        timeout,
        args.fp8,
        args,
        source,
    )
    setup.choose_adapter()
    if setup.lora and getattr(args, "qk_clip", None):
        raise UsageError("QK-Clip scales weights which LoRA keeps frozen. Go without --qk-clip.")
    return setup


def _preview(args: Namespace) -> "Folder":
    from dsv3.checkpoint.hf import sources
    from dsv3.checkpoint.hf.pretrained import places_in

    source, given = sources.preview(args.model), user_path(args.model)
    if not sources.lacks_weights(args.model, source):
        source = sources.opened(args.model, source)
    if source.path == given / "model" and not getattr(args, "resume", False):
        step = f" of step {logged_step(given)}" * bool(logged_step(given))
        say(f"Taking the final model{step}, from {source.path}.", aside=True)
    places_in(source, config := configured(source.config, args))
    if config.index_topk and not (source.config.index_topk or getattr(args, "indexer_warmup", 0)):
        cause = "it has no indexer, and a fresh one would choose keys at random."
        raise file_error(source.path, f"{cause} Train one first, with `train --indexer-warmup`.")
    return source


def _config(args: Namespace, source: "Folder") -> Config:
    """The folder's, under the flags that bear on it."""
    from dsv3.checkpoint.hf import token_ids
    from dsv3.checkpoint.resume.step_folder import DamagedError, StepFolder
    from dsv3.data.tokenizer import load_tokenizer

    config = source.config
    if getattr(args, "resume", False) and args.out and not (source.entries or source.index):
        # Only the weights, which a resumed run does not fetch, show whether MTP modules are absent.
        for step in step_folders(user_path(args.out) / "checkpoints"):
            with suppress(DamagedError):
                held = StepFolder(step).config.num_nextn_predict_layers
                config = replace(config, num_nextn_predict_layers=held)
                break
    if (row := config.padding_row) is not None and getattr(args, "tokenizer", None):
        files = {name: text.encode() for name, text in load_tokenizer(args.tokenizer).files.items()}
        was, now = (token_ids.vocabulary(f).get(row) for f in (source.companions(), files))
        if was not in (None, now):  # The row now belongs to another token, which must be trained.
            config = replace(config, extra=config.extra | {"pad_token_id": None})
    return configured(config, args)
