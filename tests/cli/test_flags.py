import io
import json
import subprocess
import sys
from argparse import ArgumentParser
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

from dsv3.cli.main import RANK_COMMANDS, main, parse
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.parallel import launch
from dsv3_tools.__main__ import main as dsv3
from tests.ranks import environment
from tests.test_files import damaged, reuses_tmp_path, savings, value_or_usage_error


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


words = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), min_size=1)
OPTIONS = {
    "steps": st.integers(1, 10**9),
    "seq-len": st.integers(1, 10**9),
    "lr": st.floats(1e-9, 1),
    "sp": st.booleans(),
    "schedule": st.sampled_from(["1f1b", "gpipe"]),
    "split": st.lists(st.integers(0, 9), min_size=1, max_size=3),
    "data": words,
}


@reuses_tmp_path
@given(st.fixed_dictionaries({}, optional=OPTIONS), st.sampled_from("-_"), savings)
def test_an_option_file_means_what_its_flags_mean(tmp_path, options, joint, saving):
    lines, flags = [], []
    for name, value in options.items():
        lines.append(f"{name.replace('-', joint)} = {json.dumps(value, ensure_ascii=False)}")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags.append(f"--{name}={','.join(map(str, value)) if name == 'split' else value}")
    with saving.of("\n\n".join(lines), tmp_path / "my é.TOML") as file:
        assert vars(parsed("--config", file)) | {"config": None} == vars(parsed(*flags))


@reuses_tmp_path
@given(
    damaged(b'lr = 1e-3\nsp = true\nsplit = [3, 1]\nout = "a"\n[set]\n"rope_scaling.factor" = 2\n')
)
def test_a_damaged_option_file_gives_flags_or_a_usage_error(tmp_path, data):
    value_or_usage_error(lambda file: parsed("--config", file), tmp_path / "options.toml", data)


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ('"rope_scaling.factor" = 8', "rope_scaling.factor=8"),
        ('rope_scaling = {type = "yarn", factor = 8}', 'rope_scaling={"type":"yarn","factor":8}'),
        ('q_lora_rank = "null"', "q_lora_rank=null"),
        ("eos_token_id = [1, 2]", "eos_token_id=[1,2]"),
    ],
)
def test_the_set_table_means_what_the_flag_means(tmp_path, line, setting):
    (file := tmp_path / "options.toml").write_text(f"[set]\n{line}")
    v3 = Config.load("deepseek-v3")
    assert v3.override(parsed("--config", file).set) == v3.override([setting])


def test_a_rope_table_without_a_type_still_replaces_yarn_and_says_so(tmp_path):
    (file := tmp_path / "options.toml").write_text("[set]\nrope_scaling = {factor = 8}")
    with pytest.warns(UserWarning, match="quote its key"):
        settings = parsed("--config", file).set
    assert Config.load("deepseek-v3").override(settings).rope_scaling.mscale is None


def test_a_locale_without_our_letters_stops_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert dsv3(["layouts", "--layers=0", "--phase=forward", "--backend=torch"]) == 0
    assert rb"\xd7" in out.buffer.getvalue()


def test_a_runs_option_file_serves_the_other_commands(tmp_path, capsys):
    (file := tmp_path / "run.toml").write_text('data = "a.txt"\nseq_len = 9')
    assert parsed("verify", "--config", file).seq_len == 9
    assert "passing over data" in capsys.readouterr().err


def test_a_file_lists_prompts_and_a_flag_replaces_them(tmp_path):
    (file := tmp_path / "options.toml").write_text('prompt = ["a", "b,c"]\nprompt_ids = ["1", 2]')
    flags = "--prompt", "a", "--prompt", "b,c", "--prompt-ids", "1,2"
    assert parsed("generate", "--config", file).prompts == parsed("generate", *flags).prompts
    assert parsed("generate", "--config", file, "--prompt", "d").prompts == ["d"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "options.toml, line 1: there is no option 'stepz'. Did you mean steps?"),
        ("# steps: few\nsteps = 'many'", "line 2: argument --steps: 'many' is not a whole number"),
        ('{"hidden_size": 8}', "Give config.json to --model"),
        ("sp = 1", "sp must be true or false"),
        ("schedule = 'GPIPE'", "Did you mean gpipe?"),
        ("seq_len = 8\nseq-len = 9", "line 2: seq-len has two different values"),
        ("[train]\nsteps = 3", "under no heading"),
        ("[model]\nhidden_size = 8", "go under [set]"),
        ("[set]\n\nhiden_size = 8", "line 3: --set: 'hiden_size' is not a field"),
        ('[set]\n"rope_scaling.factr" = 8', "line 2: rope_scaling has no field 'factr'"),
        ('[set]\n"rope_scaling.factor" = -8', "line 2: factor must be"),
        ("lr = 1\nset.hidden_size = 0.5", "line 2: hidden_size must be a whole number"),
        pytest.param("#" * 2**20 + "\n", "over the limit", id="huge"),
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
        ("--data ~draft.txt", "~draft.txt"),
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


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("train --schedule 1f1", "1f1b"),
        ("train --backend trition", "triton"),
        ("plan --gpu h10", "h100"),
        ("checkpoint audti folder", "audit"),
        ("checkpoint convert a b --dtyp fp8", "--dtype"),
        ("--verison", "--version"),
    ],
)
def test_a_misspelt_word_gets_the_nearest_at_any_depth(flags, meant, capsys):
    assert dsv3(flags.split()) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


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
