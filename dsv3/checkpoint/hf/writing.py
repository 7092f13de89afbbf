"""Writes a Hugging Face folder so that it never looks whole before it is.

Everything is written into a hidden folder within the target first. Only then does an earlier model
give way, and config.json, without which nothing loads a folder, is the last file to arrive.
"""

import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsv3.checkpoint.hf import token_ids
from dsv3.checkpoint.hf.assets import is_tokenizer_file, mapped_code
from dsv3.checkpoint.hf.folder import INDEX, SINGLE_FILE
from dsv3.checkpoint.hf.published import PREFIXES
from dsv3.checkpoint.hf.tensor_files import Spec, write_file
from dsv3.checkpoint.resume.step_folder import write_durably
from dsv3.config import Config
from dsv3.config.config_json import text_config, updated
from dsv3.config.families import OWN_MODEL_TYPE
from dsv3.data.tokenizer import TOKENIZER_FILES
from dsv3.errors import UsageError
from dsv3.files import file_error

STAGING = ".dsv3-partial"
WEIGHTS = SINGLE_FILE, INDEX, "model-[0-9]*-of-[0-9]*.safetensors"
MAX_FILE_BYTES = 10**9  # The library writes a file at once, so a rank holds this much.

Files = dict[str, dict[str, Spec]]  # The tensors of each file, in order.


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise UsageError(f"dtype must be one like torch.float32 or torch.bfloat16, not {dtype!r}.")


def require_writable(target: Path) -> None:
    """Refuses a folder that could not be made, without making it."""
    above = next(path for path in (target, *target.absolute().parents) if path.exists())
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise file_error(target, f"{above} is no folder that you can write to. Name another.")


def plan_files(shares: list[dict[str, Spec]]) -> list[Files]:
    """Packs each writer's share of the tensors into files of its own."""
    packs: list[tuple[int, dict[str, Spec]]] = []
    for writer, specs in enumerate(shares):
        room = -1
        for name, spec in specs.items():
            if spec.nbytes > room:
                packs.append((writer, {}))
                room = MAX_FILE_BYTES
            packs[-1][1][name] = spec
            room -= spec.nbytes
    plans: list[Files] = [{} for _ in shares]
    for number, (writer, specs) in enumerate(packs, 1):
        name = f"model-{number:05}-of-{len(packs):05}.safetensors"
        plans[writer][name if len(packs) > 1 else SINGLE_FILE] = specs
    return plans


def config_document(
    config: Config, dtype: torch.dtype, files: Mapping[str, bytes]
) -> dict[str, Any]:
    """config.json for unquantised weights of `dtype`, with the assets `files` beside it."""
    document = updated(config.to_dict(), token_ids.document(files, "config.json"))
    document.pop("quantization_config", None)
    text = text_config(document)
    text.pop(PREFIXES, None)
    for part in document, text:
        part["torch_dtype"] = str(dtype).removeprefix("torch.")
        if "dtype" in part:  # As newer versions of transformers call it.
            part["dtype"] = part["torch_dtype"]
    if config.index_topk and ".DeepseekV3For" in str(document.get("auto_map")):
        del document["auto_map"]  # The code of the dense model that was given an indexer.
    match document.get("auto_map"):
        case {"AutoTokenizer": _, **others} if others and mapped_code(document) - files.keys():
            document["auto_map"] = others  # The model's code outlasts a tokenizer that is replaced.
    if mapped_code(document) - files.keys():
        del document["auto_map"]  # It would send loaders to code that is not there.
    if text["model_type"] == OWN_MODEL_TYPE:
        document.pop("auto_map", None)
        warnings.warn(
            "No class of transformers computes this combination of routing, rotary embedding and "
            f'layers. Saved as model_type "{OWN_MODEL_TYPE}", which only dsv3 loads.',
            stacklevel=3,
        )
    return document


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Turns a failure of the disk into a message."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written: {error.strerror or error}."
        fix = "Choose a folder that has room, and that every rank can write to."
        raise file_error(target, f"{cause} {fix}") from error


def begin(target: Path) -> None:
    discard(target)
    with writing_to(target):
        (target / STAGING).mkdir(parents=True)


def discard(target: Path) -> None:
    shutil.rmtree(target / STAGING, ignore_errors=True)


def write_files(target: Path, files: Files, tensors: Iterator[Tensor]) -> None:
    for name, specs in files.items():
        with writing_to(target):
            write_file(target / STAGING / name, {key: next(tensors) for key in specs})


def describe(
    target: Path, plans: list[Files], config: dict[str, Any], companions: Mapping[str, bytes]
) -> None:
    """Writes config.json, the index and the assets, such as the tokenizer."""
    files = {name: specs for plan in plans for name, specs in plan.items()}
    documents = {"config.json": config}
    if len(files) > 1:
        size = sum(spec.nbytes for specs in files.values() for spec in specs.values())
        places = {name: file for file, specs in files.items() for name in specs}
        documents[INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
    texts = {n: json.dumps(d, indent=2, sort_keys=True) + "\n" for n, d in documents.items()}
    small = {name: data for name, data in companions.items() if name != token_ids.CARRIED}
    stage(target, small | {name: text.encode() for name, text in texts.items()})


def stage(target: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        with writing_to(target):
            (target / STAGING / name).parent.mkdir(parents=True, exist_ok=True)
            write_durably(target / STAGING / name, data)


def publish(target: Path, config: str = "config.json", weights: Sequence[str] = WEIGHTS) -> None:
    """Moves the finished files into place. An earlier `config` and its `weights` give way."""
    staged = (path for path in (target / STAGING).rglob("*") if path.is_file())
    new = sorted((path.relative_to(target / STAGING) for path in staged), key=Path(config).__eq__)
    old = [target / config, *(path for pattern in weights for path in target.glob(pattern))]
    if (target / config).exists() and any(is_tokenizer_file(path.name) for path in new):
        old += (target / name for name in TOKENIZER_FILES)
        old += target.glob("additional_chat_templates/*.jinja")
    with writing_to(target):
        for path in old:
            path.unlink(missing_ok=True)
        for path in new:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / STAGING / path).replace(target / path)
    discard(target)
