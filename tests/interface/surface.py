"""All that a user's program may rely on. `python -m tests.interface.surface` adds what is new."""

import inspect
import io
import json
import tempfile
from contextlib import redirect_stdout
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import torch

import dsv3
import dsv3_kernels
from dsv3.backends.eager import OPERATIONS
from dsv3.checkpoint.hf.folder import Problem
from dsv3.cli.main import Parser
from dsv3.config.presets import PRESETS
from dsv3.planning.report import Report as LayoutsReport
from dsv3_kernels import twins
from dsv3_tools.__main__ import COMMANDS, main

RELEASED = Path(__file__).with_name("released.txt")
SMALL = "--set num_hidden_layers=2 --batch-size 2 --seq-len 8"
DOCUMENTS = {
    "train": f"train {SMALL} --steps 1 --device cpu --qk-clip 100 --out TMP/run",
    "train --show-data": f"train {SMALL} --data {__file__} --pack --show-data 1",
    "eval": f"eval --model TMP/run --data {__file__} --device cpu",
    "verify": f"verify {SMALL} --device cpu",
    "generate": "generate --model TMP/run/model --prompt a --max-new-tokens 3 --speculate",
    "layouts": f"layouts {SMALL} --tp 2 --ep 2 --layers 1 --backend torch",
    "layouts --fp8": f"layouts {SMALL} --layers 1 --backend triton --fp8 --recompute full",
    "layouts --phase inference": f"layouts {SMALL} --layers 1 --backend torch --phase inference",
    "memory": f"memory {SMALL} --backend torch --gpu-memory 0.001",
    "plan": f"plan {SMALL} --backend torch --world-size 1 --recompute none --top 1",
    "bench": "bench routing --model tiny --device cpu --batch-size 1 --seq-len 8 --repeats 2",
    "conform": "conform route dsv3_kernels.twins:route --dtype float32 --device cpu",
    "compare": f"compare {SMALL} --device cpu",
    "dump": f"dump route {SMALL} --device cpu --out TMP/dump.safetensors",
    "checkpoint audit": "checkpoint audit TMP/run/model",
    "checkpoint convert": "checkpoint convert TMP/run/model TMP/converted",
    "train --lora-rank": f"train --model TMP/run {SMALL} --steps 1 --lora-rank 1 --out TMP/lora",
    "checkpoint merge": "checkpoint merge TMP/run TMP/lora TMP/merged",
    "plot": "plot loss TMP/run --out TMP/loss.svg",
}
RECORDED = "linears", "attention", "collectives", "to_dict"
# Keys that are data, not names of fields.
OPEN_TABLES = {"arguments", "tensors"}
OPEN_TABLES |= {"placements", "versions", "peaks", "dtypes", "collective_bytes", "layers"}


def python_names():
    found = {"presets": list(PRESETS)}
    for module in dsv3, dsv3_kernels:
        found[module.__name__] = list(module.__all__)
        for name in module.__all__:
            thing, label = getattr(module, name), f"{module.__name__}.{name}"
            found[f"{label}()"] = _parameters(thing)
            if inspect.isclass(thing):
                own = {k: getattr(thing, k) for k in vars(thing) if not k.startswith("_")}
                own = {k: v for k, v in own.items() if callable(v) or isinstance(v, property)}
                if issubclass(thing, dsv3.Backend):  # Its other methods are private.
                    own = {k: getattr(thing(), k) for k in OPERATIONS if thing is dsv3.Backend}
                found[label] = list(own)
                found |= {f"{label}.{k}()": _parameters(v) for k, v in own.items() if callable(v)}
    for name in *dsv3_kernels.__all__, "experts":  # The keywords of `experts` are private.
        parameters = _parameters(getattr(twins, name))
        found[f"dsv3_kernels.twins.{name}()"] = parameters[: 6 if name == "experts" else None]
    trainer = dsv3.Trainer(dsv3.DeepseekV3(dsv3.Config(num_hidden_layers=2)), qk_clip=100)
    tokens = torch.zeros(1, 4, dtype=torch.int64)
    found["dsv3.Trainer.forward_backward ->"] = list(trainer.forward_backward(tokens))
    found["dsv3.Trainer.step ->"] = list(trainer.step())
    found["dsv3.Trainer.evaluate ->"] = list(trainer.evaluate(tokens))
    found["dsv3.Trainer"] += [name for name in vars(trainer) if not name.startswith("_")]
    with dsv3.record_routing(trainer.model) as seen:
        found["dsv3.record_routing ->"] = [n for n in vars(type(seen)) if not n.startswith("_")]
    with dsv3.record(torch.nn.Linear(1, 1)) as report:
        found["dsv3.record ->"] = [n for n in dir(report) if n in RECORDED]
    compared = dsv3.compare(trainer.model, trainer.model, tokens, backward=False)
    found["dsv3.compare ->"] = [n for n in dir(compared) if n.startswith(("first", "to_dict"))]
    return found


def _parameters(function):
    """Each with its default and, if it can be given by position, that position."""
    words = []
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}".replace(" ", "")
        words.append(f"{'' if p.kind is p.KEYWORD_ONLY else f'{position}:'}{p.name}{default}")
    return words


def flags():
    found = {}

    def collect(name, parser):
        found[name] = []
        for action in parser._actions:
            if isinstance(action.choices, dict) and not action.option_strings:
                for inner, own in action.choices.items():
                    collect(f"{name} {inner}", own)
                continue
            for flag in action.option_strings or [action.dest.upper()]:
                found[name] += [f"{flag}={choice}" for choice in action.choices or ()] or [flag]

    for command, module in COMMANDS.items():
        import_module(module).add_arguments(parser := Parser(prog=f"dsv3 {command}"))
        collect(f"dsv3 {command}", parser)
    return found


def json_fields():
    from dsv3_kernels.machine_code import Loop, Report

    found = {"compile --json": [f"kernels[].{field.name}" for field in fields(Report)]}
    found["compile --json"] += [f"kernels[].loops[].{field.name}" for field in fields(Loop)]
    with tempfile.TemporaryDirectory() as folder:
        for name, command in DOCUMENTS.items():
            with redirect_stdout(io.StringIO()) as printed:
                assert main([w.replace("TMP", folder) for w in command.split()] + ["--json"]) == 0
            found[f"{name} --json"] = list(_paths(json.loads(printed.getvalue())))
        found["checkpoint audit --json"] += [f"problems[].{name}" for name in Problem._fields]
        for log in "metrics.jsonl", "expert_load.jsonl":
            found[log] = list(_paths(json.loads(Path(folder, "run", log).read_text())))
    found["layouts --format csv"] = LayoutsReport().csv().strip().split(",")
    return found


def _paths(value, path=""):
    if isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_TABLES:
        for key, item in value.items():
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for item in value:
            yield from _paths(item, f"{path}[]")
    else:
        yield path[1:]


def today():
    found = python_names() | flags() | json_fields()
    return [*dict.fromkeys((name, word) for name, words in found.items() for word in words)]


def released():
    """A line names a thing, and the indented lines below it hold its words."""
    pairs, name = [], None
    for line in RELEASED.read_text().splitlines():
        if line.startswith(" "):
            pairs += [(name, word) for word in line.split()]
        else:
            name = line
    return pairs


if __name__ == "__main__":
    import textwrap

    known = {}
    for name, word in dict.fromkeys([*released(), *today()]):  # Nothing is ever taken out.
        known.setdefault(name, []).append(word)
    wrap = textwrap.TextWrapper(100, "    ", "    ", break_long_words=False, break_on_hyphens=False)
    RELEASED.write_text("".join(f"{k}\n{wrap.fill(' '.join(v))}\n" for k, v in known.items()))
