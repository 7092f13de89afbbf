"""Name the first module in which a model departs from the eager one in float32."""

import os
import tempfile
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.cli.sample import add_sample_flags, sample
from dsv3.cli.setup import Setup, set_up
from dsv3.errors import UsageError, require
from dsv3.files import file_error, path_suggestion, user_path
from dsv3_tools.plot import FORMATS

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dsv3.model.transformer import DeepseekV3

BATCH_SIZE = 2


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add, size = parser.add_argument_group("comparison").add_argument, flags.at_least(1)
    add(
        "--other",
        metavar="transformers|FILE",
        help="transformers' model in --dtype, or activations as .safetensors or .npz (default: "
        "ours, with --backend, --dtype and --fp8)",
    )
    add("--batch-size", type=size, help=f"sequences (default: {BATCH_SIZE})")
    add("--seq-len", type=size, help=f"tokens in each sequence (default: {flags.SEQ_LEN})")
    about = "check the gradients too (default: yes)"
    add("--backward", action=BooleanOptionalAction, default=True, help=about)
    about = "the relative error allowed in a module (default: what rounding explains)"
    add("--tolerance", type=flags.at_least(0, float), help=about)
    about = f"draw the error by depth, as {', '.join(FORMATS)}"
    add("--plot", type=Path, metavar="FILE", help=about)
    about = "write the reference's tokens and activations, as .safetensors"
    add("--save", type=Path, metavar="FILE", help=about)
    add_sample_flags(parser)
    parser.set_defaults(timeout=600)


def run(args: Namespace) -> int:
    file = user_path(args.other) if args.other not in (None, "transformers") else None
    _check(args, file)
    setup = set_up(args)
    from dsv3.comparison.api import compare
    from dsv3.parallel.build import build

    length = args.seq_len or min(flags.SEQ_LEN, setup.config.max_position_embeddings)
    flags.warn_of_length(length, setup.config)
    tokens = None if file else sample(args, setup, args.batch_size or BATCH_SIZE, length)[0][:, :-1]
    setup.fetch()
    reference = setup.fill(
        build(setup.config, device=setup.device, backend="eager", seed=args.seed)
    )
    other: nn.Module | Path
    if file:
        other, about = file, str(file)
    elif args.other:
        other = _transformers(setup, reference)
        about = f"transformers, {str(setup.dtype).removeprefix('torch.')}"
    else:
        other = model = setup.model()
        about = setup.describe(model, length)
    say(f"Comparing {about} with the eager backend in float32, on {args.model}", aside=True)
    report = compare(reference, other, tokens, backward=args.backward, tolerance=args.tolerance)
    print_json(report.to_dict()) if args.json else say(str(report))
    if args.save and tokens is not None:
        _save(user_path(args.save), reference, tokens, args.backward)
    if args.plot:
        from dsv3_tools.pictures import render
        from dsv3_tools.pictures.compare import draw

        out = user_path(args.plot)
        picture = render(lambda figure: draw(figure, report.to_dict()), out.suffix[1:].lower())
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(picture)
        say(f"Wrote {out}", aside=True)
    return int(report.first is not None)


def _check(args: Namespace, file: Path | None) -> None:
    if "WORLD_SIZE" in os.environ:
        raise UsageError("compare runs on one rank. `verify` checks a layout under torchrun.")
    if args.other and (args.fp8 or args.backend != "auto"):
        raise UsageError("--backend and --fp8 are for our own model. Give them or --other.")
    if file and not file.is_file():
        cause = f"there is no such file.{path_suggestion(file)}"
        raise file_error(file, f"{cause} --other takes a file of activations, or `transformers`.")
    for name in "dtype", "data", "batch_size", "seq_len", "save":
        if file and getattr(args, name):
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"A file has its own tokens and types. Leave out {flag}.")
    if args.other and not file and not find_spec("transformers"):
        raise UsageError("--other transformers needs it installed: `pip install transformers`.")
    if args.save and args.save.suffix != ".safetensors":
        raise file_error(args.save, "--save must be a file that ends in .safetensors.")
    if args.plot and args.plot.suffix.lower() not in FORMATS:
        raise file_error(args.plot, f"--plot must be a file that ends in {', '.join(FORMATS)}.")
    if args.plot:
        require("matplotlib", "plot", "Drawing")


def _transformers(setup: Setup, reference: "DeepseekV3") -> "nn.Module":
    """It reads the model's own folder. Without one, or under --set, we write one for it."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or it would download kernels.
    import transformers

    from dsv3.checkpoint.hf.pretrained import save_pretrained

    transformers.logging.set_verbosity_error()  # It would list the prediction modules as unused.
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = setup.source.path if setup.source else None
        if folder is None or setup.args.set or not any(folder.glob("*.safetensors")):
            save_pretrained(reference, folder := Path(scratch, "model"))
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=setup.dtype, trust_remote_code=False, use_safetensors=True
            )
        except (ImportError, KeyError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"transformers can't load {setup.args.model}: {error} Load it yourself, and give "
                "it to dsv3.compare."
            ) from None
        return model.to(setup.device)


def _save(path: Path, reference: "DeepseekV3", tokens: "Tensor", backward: bool) -> None:
    from dsv3.comparison import saved
    from dsv3.comparison.activations import trace
    from dsv3.comparison.api import random_upstream

    upstream = random_upstream(reference, tokens) if backward else None
    found = trace(reference, reference, tokens, upstream)
    public = {name: x for name, x in found.items() if ".index_" not in name}
    saved.write(path, public | {saved.TOKENS: tokens})
    say(f"Wrote {path}", aside=True)
