"""The harness's `dsv3` model beside its `hf` model, on tasks in local files."""

import json
import sys

import pytest

from dsv3.errors import UsageError
from tests.data.files import write
from tests.ranks import run, torchrun

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
QUESTIONS = ["the quick brown", "over the", "über 世界", "the lazy dog, again " * 12, "fox"]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["fox jumps", "dog", "世"],
        "doc_to_target": 1,
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["h", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = write(folder / "data.jsonl", [{"question": question} for question in QUESTIONS])
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source}
        common |= {"test_split": "test", "doc_to_text": "question"}
        write(folder / f"{name}.yaml", json.dumps(common | task))
    return folder


def answers(samples):
    return [leaf for sample in samples for (leaf,) in sample["resps"]]


def evaluated(tasks, model, arguments, **options):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    import dsv3.harness  # noqa: F401

    options["task_manager"] = TaskManager(include_path=str(tasks), include_defaults=False)
    options |= {"batch_size": 2, "device": "cpu", "bootstrap_iters": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        found = lm_eval.simple_evaluate(model, f"{arguments},max_length=32", list(TASKS), **options)
    return {name: answers(samples) for name, samples in found["samples"].items()}


def assert_alike(ours, theirs):
    assert ours["answer"] == theirs["answer"] and len(set(ours["answer"])) > 2
    assert ours["rolling"] == pytest.approx(theirs["rolling"], abs=1e-3)
    assert len(ours["choice"]) == 15
    for (score, greedy), wanted in zip(ours["choice"], theirs["choice"], strict=True):
        assert (score, greedy) == (pytest.approx(wanted[0], abs=1e-4), wanted[1])


@pytest.mark.sweep
@pytest.mark.parametrize("chat", [False, True], ids=["plain", "a chat with an adapter"])
def test_every_answer_is_that_of_the_hf_model(tasks, folder, adapter, chat):
    arguments = f"pretrained={folder},dtype=float32" + f",peft={adapter}" * chat
    options = {"apply_chat_template": chat, "system_instruction": "Be brief." if chat else None}
    assert_alike(*(evaluated(tasks, model, arguments, **options) for model in ("dsv3", "hf")))


@pytest.mark.sweep
def test_greedy_continuations_open_turns_and_mistakes(folder):
    from lm_eval.models.huggingface import HFLM

    import dsv3
    from dsv3.harness import HarnessModel

    ours, theirs = HarnessModel(pretrained=folder, device="cpu"), HFLM(str(folder), device="cpu")
    greedy = dsv3.generate(ours.model, [[5, 6]], 3, end_tokens=[])[0].tolist()[2:]
    pairs = [(None, [5, 6], greedy), (None, [5, 6], [*greedy[:2], greedy[2] + 1])]
    assert [flag for _, flag in ours._loglikelihood_tokens(pairs)] == [True, False]
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is"}]
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)
    with pytest.raises(UsageError, match=r"no argument adaptor\. Did you mean adapter"):
        HarnessModel(pretrained=folder, adaptor="x")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", ",ep=2", ",tp=2"])
def test_the_command_gives_the_same_on_any_number_of_ranks(tasks, folder, tmp_path, layout):
    start = (
        [*torchrun(2)[:-1], "dsv3.harness"] if layout else [sys.executable, "-m", "dsv3.harness"]
    )
    flags = ["--model", "dsv3", "--model_args", f"pretrained={folder},max_length=32{layout}"]
    flags += ["--tasks", ",".join(TASKS), "--include_path", tasks, "--batch_size", "2"]
    done = run([*start, *flags, "--log_samples", "--output_path", tmp_path], **OFFLINE)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("bits_per_byte") == 1
    wanted = evaluated(tasks, "dsv3", f"pretrained={folder}")
    for name in "rolling", "answer":
        (log,) = tmp_path.rglob(f"samples_{name}_*")
        found = answers(map(json.loads, log.read_text().split("\n")[:-1]))
        found = found if name == "answer" else pytest.approx(list(map(float, found)), abs=1e-3)
        assert wanted[name] == found
