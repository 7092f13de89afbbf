"""Draw loss curves, expert load, memory by stage, a pipeline schedule or benchmark results."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.errors import require
from dsv3.files import file_error, user_path
from dsv3_tools import jobs, memory

FORMATS = ".png", ".svg", ".pdf"
PICTURES = {  # Each has a module in pictures/.
    "loss": "The loss of one or several runs, step by step.",
    "load": "How evenly each layer's experts were used, over a run.",
    "memory": "What `dsv3 memory` estimates for each stage.",
    "schedule": "What each pipeline rank does when.",
    "bench": "Results that were saved from `dsv3 bench --json`.",
}


def add_arguments(parser: ArgumentParser) -> None:
    pictures = parser.add_subparsers(dest="picture", required=True, metavar="PICTURE")
    own = {
        name: pictures.add_parser(name, help=about, description=about)
        for name, about in PICTURES.items()
    }
    add = own["loss"].add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="train's --out, or its metrics.jsonl")
    add("--metric", default="loss", help="another field of metrics.jsonl, as grad_norm")
    add = own["load"].add_argument
    add("run", type=Path, metavar="RUN", help="train's --out")
    about = "to show expert by expert, as in 3 or 0,3 or 3-5 (default: up to six)"
    add("--layers", type=flags.layer_indices, help=about)
    memory.add_arguments(own["memory"])
    jobs.add_job_flags(own["schedule"], counts=False)
    jobs.add_gpu_flags(own["schedule"], tuple(jobs.FIGURES), "h100")
    own["schedule"].set_defaults(model=None, expert_counts=None, pp=4)
    own["schedule"].epilog = "Without --model all stages take equally long. --pp is 4 by default."
    own["bench"].add_argument("files", nargs="+", type=Path, metavar="JSON")
    for name, picture in own.items():
        about = f"ending in {', '.join(FORMATS)} (default: %(default)s)"
        picture.add_argument("--out", type=Path, default=f"{name}.png", metavar="FILE", help=about)
    for name in "loss", "load", "bench":
        flags.add_json_flag(own[name])


def run(args: Namespace) -> int:
    out = user_path(args.out)
    if out.suffix.lower() not in FORMATS:
        raise file_error(out, f"--out must be a file that ends in {', '.join(FORMATS)}.")
    require("matplotlib", "plot", "Drawing")
    from dsv3_tools.pictures import render

    draw = import_module(f"dsv3_tools.pictures.{args.picture}").draw
    picture = render(lambda figure: draw(figure, args), out.suffix[1:].lower())
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(picture)
    print_json({"out": str(out)}) if args.json else say(f"Wrote {out}")
    return 0
