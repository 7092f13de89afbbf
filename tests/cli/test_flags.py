import subprocess
import sys
from argparse import ArgumentParser
from importlib import import_module

import pytest
import torch
from torch.distributed.run import get_args_parser

from dsv3.cli.main import RANK_COMMANDS, main, parse
from dsv3.errors import UsageError
from dsv3.parallel import launch
from tests.ranks import environment


def parsed(*argv):
    return parse("dsv3", RANK_COMMANDS, list(map(str, argv)), "train")


@pytest.mark.parametrize("command", RANK_COMMANDS)
def test_torchrun_lets_every_flag_through(command):
    parser = ArgumentParser()
    import_module(RANK_COMMANDS[command]).add_arguments(parser)
    flags = [flag for action in parser._actions for flag in action.option_strings]
    assert get_args_parser().parse_args(["-m", "dsv3.run", *flags]).training_script_args == flags


def test_help_does_not_import_torch():
    script = (
        "import atexit, sys; from dsv3_tools.__main__ import main; "
        "atexit.register(lambda: print('torch' in sys.modules)); main(['--help'])"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment())
    assert "verify" in out and out.endswith("False\n")


def test_flags_win_over_the_option_file(tmp_path):
    file = tmp_path / "options.toml"
    lines = ["steps = 7", "seq_len = 9", "sp = true", "split = [3, 1]", "[set]", "hidden_size = 8"]
    file.write_text("\r\n".join([*lines, "tie_word_embeddings = true"]), encoding="utf-8-sig")
    args = parsed("--steps", 3, "--config", file, "--set", "hidden_size=16", "--no-sp")
    assert (args.steps, args.seq_len, args.sp, args.split) == (3, 9, False, (3, 1))
    assert args.set == ["hidden_size=8", "tie_word_embeddings=true", "hidden_size=16"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "options.toml: there is no option 'stepz'. Did you mean steps?"),
        ("steps = 'many'", "options.toml: argument --steps: 'many' is not a whole number"),
        ("sp = 1", "sp must be true or false"),
    ],
)
def test_a_bad_option_file_is_named(tmp_path, text, message):
    (tmp_path / "options.toml").write_text(text)
    with pytest.raises(UsageError) as error:
        parsed("--config", tmp_path / "options.toml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stepz 3", "Did you mean --steps?"),
        ("trian", "Did you mean train?"),
        ("--model deepseek-v4", "Did you mean deepseek-v3?"),
        ("--set hiden_size=3", "hidden_size"),
        ("--steps 0", "'0' is not a whole number from 1 up"),
        ("--lr nan", "'nan' is not a number"),
        ("--ep 2", "torchrun --nproc-per-node"),
        ("--data missing.txt", "missing.txt"),
        ("--model deepseek-v3", "too large"),
        ("verify --model deepseek-v3", "--set"),
    ],
)
def test_a_mistake_gives_one_message_status_2_and_no_files(
    flags, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main("dsv3", RANK_COMMANDS, flags.split(), "train") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_a_rank_binds_its_own_gpu_before_it_joins_with_both_backends(monkeypatch):
    calls = []
    for name, value in {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(launch.dist, "init_process_group", lambda name, **_: calls.append(name))
    launch.join("cuda")
    assert calls == [torch.device("cuda", 1), "cpu:gloo,cuda:nccl"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UsageError, match=r"4 rank.*it has 2.*--device cpu"):
        launch.join("cuda")
