"""Check a Hugging Face folder against its config, convert one, or merge an adapter into one."""

import argparse
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.files import user_path
from dsv3.run_states import is_step_folder, states

_DTYPES = {"bfloat16": "bfloat16", "fp8": "float8_e4m3fn", "float32": "float32"}
_SHOWN_OF_A_KIND = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="{audit,convert,merge}")
    sources = "a Hugging Face folder, a hub name, a training checkpoint, or a run's --out"
    about = "Compare a folder with its config from the headers alone; exit with 1 if they differ."
    audit = actions.add_parser("audit", help=about, description=about)
    audit.add_argument("folder", metavar="FOLDER", help=sources)
    about = "Stream a folder's weights into a new folder, in another type."
    convert = actions.add_parser("convert", help=about, description=about)
    convert.add_argument("source", metavar="SOURCE", help=sources)
    convert.add_argument("target", metavar="TARGET", type=Path, help="a new or empty folder")
    convert.add_argument(
        "--dtype", choices=_DTYPES, default="bfloat16", help="of the target (default: bfloat16)"
    )
    about = "Stream a model's weights into a new folder, with a LoRA adapter added to them."
    merge = actions.add_parser("merge", help=about, description=about)
    merge.add_argument("source", metavar="MODEL", help=sources)
    adapters = "a folder in PEFT's format, a hub name, or a run with LoRA or its checkpoint"
    merge.add_argument("adapter", metavar="ADAPTER", help=adapters)
    merge.add_argument("target", metavar="TARGET", type=Path, help="a new or empty folder")
    merge.add_argument(
        "--dtype", choices=_DTYPES, help="of the target (default: the model's; bfloat16 for FP8)"
    )
    for action in (audit, convert, merge):
        flags.add_json_flag(action)


def run(args: argparse.Namespace) -> int:
    return _audit(args) if args.action == "audit" else _convert(args)


def _audit(args: argparse.Namespace) -> int:
    from dsv3.checkpoint.hf import sources
    from dsv3.checkpoint.hf.folder import Problem
    from dsv3.checkpoint.resume.step_folder import DamagedError, StepFolder

    path = states(user_path(args.folder))[0]  # A run's newest state, even if that is damaged.
    step, entries, notes = is_step_folder(path), [], []
    try:
        if step and (saved := StepFolder(path)).lora:
            notes, problems = [f"This checkpoint holds an adapter for {saved.base[0]}."], []
            saved.verify()
        else:
            folder = sources.fetched(args.folder, sources.preview(path if step else args.folder))
            path, entries, problems = folder.path, list(folder.entries.values()), folder.problems
            notes = [f"This is the training checkpoint {path.name}."] if step else folder.notes
            if step:
                folder.verified()
    except DamagedError as error:
        problems = [Problem("damaged file", path.name, str(error))]
    report = {
        "ok": not problems,
        "files": len({*path.glob("*.distcp")} if step else {entry.path for entry in entries}),
        "tensors": len(entries),
        "bytes": sum(entry.end - entry.start for entry in entries),
        "dtypes": dict(Counter(entry.dtype for entry in entries)),
        "notes": notes,
        "problems": [problem._asdict() for problem in problems],
    }
    if args.json:
        print_json(report)
        return int(bool(problems))
    summary = "{tensors:,} tensors, {bytes:,} bytes in {files:,} file(s)".format(**report)
    lines = [f"{path}: {summary}", *notes]
    for kind, count in Counter(problem.kind for problem in problems).items():
        shown = [problem for problem in problems if problem.kind == kind][:_SHOWN_OF_A_KIND]
        lines += [f"{kind}: {count:,}", *(f"  {name} ({detail})" for _, name, detail in shown)]
        if count > len(shown):
            lines.append(f"  and {count - len(shown):,} more, which --json lists")
    lines.append(f"It does {'not ' if problems else ''}match its config.")
    say("\n".join(lines))
    return int(bool(problems))


def _convert(args: argparse.Namespace) -> int:
    import torch
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from dsv3.checkpoint.adapter.merge import merge
    from dsv3.checkpoint.hf.convert import convert
    from dsv3.checkpoint.hf.names import EMBEDDING

    console, target = Console(stderr=True), user_path(args.target)
    columns = *Progress.get_default_columns(), DownloadColumn()
    bar = Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task("Writing", total=None)
        dtype = args.dtype and getattr(torch, _DTYPES[args.dtype])
        rest = target, dtype, lambda done, total: bar.update(task, completed=done, total=total)
        if args.action == "merge":
            specs = merge(args.source, args.adapter, *rest)
        else:
            specs = convert(args.source, *rest)
    embedding = next(spec for name, spec in specs.items() if name.endswith(EMBEDDING))
    kind = args.dtype or str(embedding.dtype).removeprefix("torch.")
    size = sum(spec.nbytes for spec in specs.values())
    report = {"target": str(target), "dtype": kind, "tensors": len(specs), "bytes": size}
    text = "Wrote {tensors:,} tensors, {bytes:,} bytes of {dtype}, to {target}".format(**report)
    print_json(report) if args.json else say(text)
    return 0
