"""As installed: from a wheel and from a git URL, outside the checkout, without extras."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.ranks import ROOT, free_port, run

SHORT = "--steps 1 --batch-size 2 --seq-len 8 --set num_hidden_layers=2 --device cpu"
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys({absent}))
from dsv3_tools.__main__ import main
print([main(command.split()) for command in {commands}])
"""


def test_without_triton_or_extras_the_rest_works_and_messages_say_what_is_missing(tmp_path):
    absent = ["triton", "matplotlib", "tensorboard", "tokenizers", "huggingface_hub"]
    working = [
        f"train {SHORT} --out {tmp_path}/run",
        f"generate --model {tmp_path}/run/model --prompt a --max-new-tokens 2 --fp8 --device cpu",
        "layouts --tp 2 --layers 1 --seq-len 8",
    ]
    refused = {
        f"train {SHORT} --backend triton --out {tmp_path}/no": "pip install triton",
        "layouts --backend triton": "pip install triton",
        "compile": "Triton",
        f"train --tensorboard --out {tmp_path}/no": "pip install tensorboard",
        f"plot loss {tmp_path}/run": "pip install matplotlib",
        "generate --model owner/model --prompt a": "pip install huggingface-hub",
    }
    done = run([sys.executable, "-c", WITHOUT.format(absent=absent, commands=[*working, *refused])])
    assert done.stdout.splitlines()[-1] == str([0] * 3 + [2] * len(refused)), done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    for line, expected in zip(errors, refused.values(), strict=True):
        assert expected in line
    assert not (tmp_path / "no").exists()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the checkout's last commit")
def test_a_clean_environment_trains_generates_and_prints_layouts(tmp_path):
    """It installs torch anew, so it needs a package index."""
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")}
    env["PATH"] = os.pathsep.join([str(tmp_path / "env/bin"), env["PATH"]])

    def shell(command):
        options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    shell("pip wheel -q --no-deps ./clone")
    (wheel,) = tmp_path.glob("dsv3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"{name}/py.typed" for name in ("dsv3", "dsv3_kernels", "dsv3_tools")} <= set(names)
    assert all(name.startswith("dsv3") for name in names)

    for number, source in enumerate([wheel.name, f"git+{(tmp_path / 'clone').as_uri()}"]):
        shell(f"pip install -q -c constraints.txt {source}")
        launch = f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
        shell(f"{launch} -m dsv3.run --ep 2 --backend triton {SHORT} --out run{number}")
        reply = shell(f"dsv3 generate --model run{number}/model --prompt The --json")
        assert len(json.loads(reply)["results"][0]["token_ids"]) == 128
        assert "q_b_proj" in shell("dsv3 layouts --model deepseek-v3 --tp 2 --layers 3")
        shell("pip uninstall -q -y dsv3")
