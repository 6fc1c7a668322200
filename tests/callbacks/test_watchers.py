"""The recorder, the stall guard and the objective."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.stalls import StallGuard
from lit_reason.errors import CleanStop
from lit_reason.step.outcomes import outcome_metrics, reward_metrics
from lit_reason.storage.run_folder import RunFolder
from tests.groups import make_group, make_report

TRAINER = SimpleNamespace(is_global_zero=True, global_step=3)


def test_outcomes_cover_every_sampled_group_and_samples_show_the_best_and_worst(tmp_path):
    kept = make_group([[1, 0], [1, 1]], [[20, 0], [4, 4]], [0, 2], well_formed=[0, 1], stopped=[False, True])
    report = make_report([make_group([[0, 0], [0, 0]]), kept], kept=[kept], rewards=[np.array([0.5, 1.1])])
    expected = {"accuracy": 3 / 8, "completion_tokens": 50, "tokens_per_problem": 50 / 8, "truncated": 0.25}
    expected |= {"well_formed": 0.75, "outside_segments": 0.04, "reward": 0.8}
    expected |= {"groups_sampled": 2, "groups_kept": 1, "score": 3 / 8, "unscored": 0, "reward/outcome": 0.8}
    metrics = outcome_metrics(report.sampled, report.kept, by_source=False)
    metrics |= reward_metrics([{"outcome": report.rewards[0]}])
    recorder = StepRecorder()
    recorder.take(RunFolder(tmp_path), None)
    recorder.on_train_batch_end(TRAINER, None, {"report": report})
    assert {name.removeprefix("train/"): float(value) for name, value in metrics.items()} == pytest.approx(expected)
    rows = map(json.loads, (tmp_path / "rollouts/step-000003.jsonl").read_text().splitlines())
    shown = [(row["response"], row["reward"], row["truncated"]) for row in rows]
    assert shown == [("[1.0][1.1]", 1.1, False), ("[0.0][0.1]", 0.5, True)]


def take_steps(guard, count, groups, updates=0, idle=True):
    for _ in range(count):
        report = make_report(groups, idle=idle, metrics={"train/updates": updates})
        guard.on_train_batch_end(TRAINER, None, {"report": report})
        guard.on_train_batch_start(TRAINER, None)


@pytest.mark.parametrize(
    ("groups", "idle", "cure"),
    [
        ([], True, "context window; lower --budget.tokens"),
        ([make_group([0, 0], stopped=False)], True, "raise --budget.tokens"),
        ([make_group([0, 0])], True, "easier problems"),
        ([make_group([1, 1])], True, "harder problems"),
        ([make_group([1, 1]), make_group([0, 0])], True, "raise --rollout.group_size"),
        ([make_group([1, 0])], False, "lower --optim.lr"),
    ],
)
def test_only_ten_idle_steps_in_a_row_stop_the_run_and_the_message_says_why(groups, idle, cure):
    guard, resumed = StallGuard(), StallGuard()
    take_steps(guard, 9, groups, idle=idle)
    take_steps(guard, 1, groups, updates=1)
    take_steps(guard, 9, groups, idle=idle)
    resumed.load_state_dict(guard.state_dict())
    with pytest.raises(CleanStop, match=cure):
        take_steps(resumed, 1, groups, idle=idle)
    take_steps(resumed, 9, groups, idle=idle)  # going on gives ten more tries


def test_the_objective_pays_for_fewer_tokens_only_above_the_floor():
    first, resumed = Objective(), Objective()
    assert first.score(0.6, 100) == 1
    resumed.load_state_dict(first.state_dict())
    assert resumed.score(0.59, 50) == 2
    assert resumed.score(0.5, 10) == pytest.approx(-0.08)
    assert Objective(accuracy_floor=0.7).score(0.6, 100) == pytest.approx(-0.1)
