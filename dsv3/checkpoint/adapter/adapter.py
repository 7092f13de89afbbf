"""What every saved adapter offers, whether it lies in PEFT's folder or in a checkpoint."""

import json
import shlex
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsv3.checkpoint.adapter.base import Base, fingerprint, settings_of
from dsv3.checkpoint.hf import token_ids
from dsv3.checkpoint.hf.assets import is_tokenizer_file, read_companions
from dsv3.checkpoint.hf.folder import Folder
from dsv3.config import Config
from dsv3.config.lora import Lora
from dsv3.files import file_error, printable
from dsv3.lora.modules import is_factor
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import local_shards
from dsv3.run_states import has_vocabulary


class Adapter:
    """Opening one checks it against the model's config, and reads no values."""

    path: Path
    lora: Lora  # With the size of every matrix that it adapts.
    base: Base
    trained: dict[str, Any]  # The `SETTINGS` of the model that it was trained on, where known.
    dropout = False  # Whether it was trained with that.

    def read(self, name: str) -> Tensor:
        raise NotImplementedError

    def factor(self, name: str) -> Tensor:
        """The whole of the model's factor of this name, in float32."""
        if not (values := self.read(name).float()).isfinite().all():
            raise file_error(self.path, f"its values for {name} are not all finite.")
        return values

    def check_base(self, source: Folder) -> None:
        if self.base.fingerprint:
            self.warn_if_not(Base(str(source.path), fingerprint(source)))

    def warn_if_not(self, base: Base) -> None:
        """Weights of the right shapes may be another model's, or only another type of the same."""
        if self.base.fingerprint not in (None, base.fingerprint):
            note = (
                f"{self.path} was trained on {self.base.name}, and {base.name} holds other "
                "weights. That is harmless only if they are the same model in another type."
            )
            warnings.warn(printable(note), stacklevel=1)

    def differences(self, config: Config) -> str:
        """The flags that would give `config` the settings that it was trained under."""
        own = settings_of(config)
        pairs = ((key, value) for key, value in self.trained.items() if value != own[key])
        words = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in pairs)
        return " ".join(f"--set {shlex.quote(word)}" for word in words)

    def companions(self, of_base: dict[str, bytes]) -> dict[str, bytes]:
        """The base's small files under the adapter's own, such as its tokenizer."""
        own = read_companions(self.path)
        if not has_vocabulary(self.path):
            return of_base | {n: data for n, data in own.items() if not is_tokenizer_file(n)}
        if own.get(token_ids.TOKENIZER) != of_base.get(token_ids.TOKENIZER):
            own |= token_ids.stated(token_ids.document(own, token_ids.GENERATION))
        return {name: data for name, data in of_base.items() if not is_tokenizer_file(name)} | own

    @torch.no_grad()
    def fill(self, model: DeepseekV3) -> None:
        """`model` was built with this adapter's `lora`, and has its base's weights."""
        if flags := self.differences(model.config):
            note = f"{self.path} was trained under another config. For the same, add {flags}"
            warnings.warn(printable(note), stacklevel=1)
        for shard in local_shards(model):
            if is_factor(shard.name) and shard.tensor.numel():
                shard.tensor.copy_(self.factor(shard.name)[shard.box])
        vars(model)["companions"] = self.companions(vars(model).get("companions", {}))
