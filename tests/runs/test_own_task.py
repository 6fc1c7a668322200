"""A task that is not maths, through every command."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from lit_reason import Predictor
from lit_reason.storage.evaluation import read_evaluation
from tests.guesser import fit
from tests.runs.sorter import mail, save_rows, save_sorter
from tests.tiny import lit_reason, read_metrics

REWARDS = """
open("imported", "a").close()


def trl_kind(completions, label, **_):
    return [1 if reply[-1]["content"].split(">")[-1].strip() == gold else -1 for reply, gold in zip(completions, label)]


def verl_kind(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 3.0 * (ground_truth in solution_str), "acc": ground_truth in solution_str}


def spam_only(completions, **_):
    return [1.0 if "spam" in reply[0]["content"] else None for reply in completions]


def broken(**_):
    raise KeyError("label")
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {size: save_sorter(tmp_path_factory.mktemp("sorter"), size) for size in (1, 3)}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("rewards.py").write_text(REWARDS)
    save_rows(Path("mail.jsonl"), mail(24))
    save_rows(Path("val.jsonl"), mail(60, first=100))
    yield
    sys.modules.pop("rewards", None)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def status_of(*command, **named):
    try:
        lit_reason(*command, **named)
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "size"),
    [("exact", 1), ("exact", 3), ("rewards.trl_kind", 1), ("rewards.trl_kind", 3), ("rewards.verl_kind", 1)],
)
def test_from_fit_to_predict(models, capsys, task, size):
    sizes = {"data__problems_per_prompt": size, "eval__problems_per_prompt": size, "rollout__group_size": 16}
    learning = {"optim__lr": 0.02, "trainer__max_steps": 6, "reward__length_penalty": 2, "eval__temperature": 1}
    fit(models[size], "mail.jsonl", "run", task=task, data__val="val.jsonl", **sizes, **learning)
    before, *_, after = read_metrics("run")
    assert 0.25 < before["val/accuracy"] < 0.75 < 0.9 < after["val/accuracy"]
    assert after["train/reward"] == pytest.approx(sum(v for name, v in after.items() if name.startswith("reward/")))
    assert {"reward/outcome", "reward/format", "reward/length_penalty"} <= after.keys()
    assert status_of("compare", "run") == (0 if size == 1 else 4)  # the packed model has no token to lose
    assert read_evaluation("run").settings.task == task

    sys.modules.pop("rewards", None)
    Path("imported").unlink(missing_ok=True)
    lit_reason("export", "run", output="model")
    assert yaml.safe_load(Path("model/lit_reason.yaml").read_text())["task"]["name"].endswith(task)
    lit_reason("predict", policy__name="model", data__predict="val.jsonl[:6]", eval__temperature=0, output="out")
    assert [row["answer"] for row in lines("out/predictions.jsonl")] == ["spam"] * 6
    with Predictor("model", temperature=0) as predictor:
        assert [each.answer for each in predictor.predict([row["prompt"] for row in mail(3)])] == ["spam"] * 3
    assert not Path("imported").exists()


@pytest.mark.slow
def test_the_chat_reaches_the_model_untouched_and_the_other_commands_work(models, capsys):
    flags = [f"--policy.name={models[1]}", "--task=rewards.trl_kind", "--budget.eval_tokens=12"]
    lit_reason("check", *flags, data__train="mail.jsonl[:1]", data__val="null", check__prompts=2)
    prompt = (
        "| <|start|>system\n| You sort mail.<|end|>\n| <|start|>user\n| Win 0 prizes!<|end|>\n| <|start|>assistant\n"
    )
    assert prompt in capsys.readouterr().out.replace("  |", "|")
    lit_reason("scale", *flags, data__val="val.jsonl[:6]", scale__problems_per_prompt="[1,2]", output="scaled")
    assert len(Path("scaled/scale.csv").read_text().splitlines()) == 3
    replies = [row | {"response": reply} for row, reply in zip(mail(3), ["spam", "ham", "spam"], strict=True)]
    lit_reason("grade", save_rows(Path("replies.jsonl"), replies), task="rewards.trl_kind", output="graded.jsonl")
    assert [(row["correct"], row["score"]) for row in lines("graded.jsonl")] == [(True, 1), (False, -1), (True, 1)]


def test_a_score_of_none_is_counted_and_left_out(models):
    fit(models[1], "mail.jsonl", "run", task="rewards.spam_only", data__val="val.jsonl", reward__format_weight=0)
    before, step, _ = read_metrics("run")
    assert (before["val/accuracy"], step["train/accuracy"], step["train/reward"], step["train/idle"]) == (1, 1, 1, 1)
    rows = read_evaluation("run/eval/step-000000").sets["val"]
    assert before["val/unscored"] == sum("ham" in row.response for row in rows) > 0
    assert 0 < step["train/unscored"] < 8


def test_sources_are_mixed_by_weight_each_with_its_task_and_metrics(models):
    save_rows(Path("sums.jsonl"), [{"question": f"{n} + 0?", "answer": n} for n in range(20)])
    mixed = "[{source: mail.jsonl, weight: 3, task: rewards.trl_kind}, sums.jsonl]"
    fit(models[1], mixed, "run", task="number", data__val="holdout", data__prompts_per_step=4, trainer__max_steps=1)
    lit_reason("fit", output="run", ckpt_path="last", trainer__max_steps=2)
    for row in read_metrics("run")[1:]:
        assert (row["train/mail/groups_sampled"], row["train/sums/groups_sampled"]) == (3, 1)
        assert row["train/mail/accuracy"] > row["train/sums/accuracy"] == row["val/sums/accuracy"] == 0
        assert row["train/mail/score"] == pytest.approx(2 * row["train/mail/accuracy"] - 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task=rewards.broken"], "the task rewards.broken raised KeyError"),
        (["--task=rewards.missing"], "cannot import the task rewards.missing"),
        (["--task=exact", "--data.problems_per_prompt=2"], "chats in mixed cannot share a prompt"),
    ],
)
def test_a_fault_is_one_line(models, capsys, flags, message):
    save_rows(Path("mixed.jsonl"), [*mail(3), {"prompt": [{"role": "user", "content": "Hi"}], "label": "ham"}])
    with pytest.raises(SystemExit, match="2"):
        fit(models[1], "mixed.jsonl", "run", *flags)
    assert message in capsys.readouterr().err.splitlines()[-1]
