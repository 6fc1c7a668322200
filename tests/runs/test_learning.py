"""Whole runs with the real sampler, grader and reward, on a model that starts out guessing."""

import json
import sys

import numpy as np
import pytest
import torch

from tests.guesser import fit, save_guesser, save_problems
from tests.tiny import lit_reason, read_metrics

OWN_REWARD = """
from dataclasses import dataclass

from lit_reason.rl.rewards import Reward


@dataclass
class Bonus(Reward):
    bonus: float = 0.0

    def __call__(self, group, ema, budget):
        return super().__call__(group, ema, budget) + self.bonus


class OneNumber(Reward):
    def __call__(self, group, ema, budget):
        return 1.0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))


@pytest.fixture
def sevens(tmp_path):
    return save_problems(tmp_path / "sevens.jsonl", 12)


@pytest.fixture
def own_reward(tmp_path, monkeypatch):
    (tmp_path / "own_reward.py").write_text(OWN_REWARD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("own_reward", None)


def checkpoint(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)


def mean(rows, name):
    return np.mean([row[name] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--optim.lr=0.01"], ["--config=lora", "--optim.lr=0.005"]], ids=["full", "lora"])
def test_bcr_raises_reward_and_cuts_tokens_with_no_length_term(model, sevens, tmp_path, capsys, flags):
    val = save_problems(tmp_path / "val.jsonl", 16, first=100)
    sizes = {"data__problems_per_prompt": 2, "rollout__group_size": 16, "budget__tokens": 6, "trainer__max_steps": 8}
    evaluation = {"data__val": val, "eval__samples": 8, "eval__temperature": 1, "eval__top_p": 1}
    run = fit(
        model, sevens, tmp_path / "run", "--config=bcr", *flags, eval__problems_per_prompt=2, **sizes, **evaluation
    )
    before, *steps = read_metrics(run)
    after = steps[-1]
    assert [row["step"] for row in steps] == list(range(1, 9))
    assert steps[0]["train/reward"] < 0.5 < 0.9 < mean(steps[-3:], "train/reward")
    assert before["val/accuracy"] < 0.5 < 0.85 < after["val/accuracy"]
    assert mean(steps[-3:], "budget/tokens_at_1") < 0.85 * steps[0]["budget/tokens_at_1"]
    assert steps[0]["train/kl"] == 0 < max(row.get("train/kl", 0) for row in steps)
    assert all(row["train/sampler_gap"] < 1e-3 for row in steps)  # so the sampler had the new weights every time
    out, err = capsys.readouterr()
    assert f"{before['val/accuracy']:.1%} {after['val/accuracy']:.1%}" in " ".join(out.split())
    assert f"step 8/8: accuracy {after['train/accuracy']:.1%}" in err


def test_several_updates_count_as_one_step_and_the_ema_sees_dropped_groups(model, sevens, tmp_path):
    sizes = {"data__prompts_per_step": 6, "optim__prompts_per_update": 2, "rollout__group_size": 2}
    flags = {"data__val": "holdout", "trainer__max_steps": 3, "trainer__val_check_interval": 2, "optim__lr": 0.03}
    run = fit(model, sevens, tmp_path / "run", "--config=deepcompress", "--rollout.max_rounds=3", **sizes, **flags)
    rows, saved = read_metrics(run), checkpoint(run)
    assert [(row["step"], "val/accuracy" in row) for row in rows] == [(0, True), (1, False), (2, True), (3, True)]
    assert [row["train/lr"] for row in rows[1:]] == pytest.approx([0.003, 0.006, 0.009])
    first = rows[1]
    assert first["train/groups_sampled"] > first["train/groups_kept"] == 6
    assert (first["train/updates"], first["train/clip_fraction"] > 0) == (3, True)
    assert first["pass_ratio/ema"] == pytest.approx(0.99 + 0.01 * first["train/accuracy"])
    assert saved["global_step"] == 3
    assert {state["step"].item() for state in saved["optimizer"].values()} == {
        sum(r["train/updates"] for r in rows[1:])
    }


def test_data_that_is_always_wrong_stops_after_ten_steps_with_a_checkpoint(model, tmp_path, capsys):
    nines, run = save_problems(tmp_path / "nines.jsonl", 4, gold="9"), tmp_path / "run"
    with pytest.raises(SystemExit, match="1"):
        fit(
            model,
            nines,
            run,
            "--config=dapo",
            rollout__max_rounds=2,
            trainer__max_steps=500,
            checkpoint__every_steps=99,
        )
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("stopped: 10 steps in a row had nothing to learn from: every answer was wrong")
    rows = read_metrics(run)
    assert [(row["train/idle"], row["train/groups_sampled"]) for row in rows] == [(1, 4)] * 10
    assert all(row["train/sampler_gap"] < 1e-3 < row["train/entropy"] for row in rows)
    assert checkpoint(run)["global_step"] == 10


def test_a_long_prompt_is_skipped_and_counted_in_training_and_evaluation(model, tmp_path, capsys):
    problems = save_problems(tmp_path / "problems.jsonl", 3)
    problems.write_text(problems.read_text() + json.dumps({"question": "Why? " * 500, "answer": "7"}))
    rows = read_metrics(fit(model, problems, tmp_path / "run", data__prompts_per_step=4, data__val=problems))
    assert [(row["train/skipped_prompts"], row["train/groups_sampled"]) for row in rows[1:]] == [(1, 3), (1, 3)]
    assert rows[0]["val/skipped_prompts"] == 1
    err = capsys.readouterr().err
    assert "Skipped 1 of 4 prompts" in err
    assert "1 of the evaluation's prompts left no room" in err


@pytest.mark.parametrize("way", ["flags", "file after", "file before"])
def test_an_own_reward_takes_the_recipes_keys_and_its_own(model, sevens, tmp_path, own_reward, recwarn, way):
    (tmp_path / "mine.yaml").write_text("reward:\n  class_path: own_reward.Bonus\n  init_args: {bonus: 100}\n")
    flags = {
        "flags": ["--config=dapo", "--reward=own_reward.Bonus", "--reward.bonus=100"],
        "file after": ["--config=dapo", "--config=mine.yaml"],
        "file before": ["--config=mine.yaml", "--config=dapo"],
    }
    run = fit(model, sevens, tmp_path / "run", *flags[way], budget__tokens=40, trainer__max_steps=1)
    rows = map(json.loads, (run / "rollouts/step-000001.jsonl").read_text().splitlines())
    assert {(row["correct"][0], row["reward"]) for row in rows} == {(True, 101), (False, 99)}
    assert not [warning for warning in recwarn if "Jsonargparse" in warning.category.__name__]


def test_an_own_reward_of_the_wrong_shape_is_named(model, sevens, tmp_path, own_reward, capsys):
    with pytest.raises(SystemExit, match="2"):
        fit(model, sevens, tmp_path / "run", reward="own_reward.OneNumber")
    assert "error: OneNumber gave" in capsys.readouterr().err


@pytest.mark.slow
def test_config_yaml_alone_reruns_a_run_beside_the_first(model, sevens, tmp_path, own_reward):
    flags = ("--config=combined", "--config=lora", "--reward=own_reward.Bonus", "--reward.bonus=3")
    first = fit(model, sevens, tmp_path / "run", *flags, seed_everything=5, data__val="holdout", optim__lr=0.1)
    files = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    lit_reason("fit", config=first / "config.yaml")
    second = tmp_path / "run-2"
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == files
    untimed = [
        [{name: value for name, value in row.items() if not name.startswith("time/")} for row in read_metrics(run)]
        for run in (first, second)
    ]
    assert untimed[0] == untimed[1]
    assert untimed[0][1]["train/updates"] == 1
    torch.testing.assert_close(checkpoint(first)["state_dict"], checkpoint(second)["state_dict"], rtol=0, atol=0)
