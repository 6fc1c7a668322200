"""A run written in format version 1, which every later release must open. Add fixtures; never remake this one."""

import shutil
from pathlib import Path

import pytest
import torch

from lit_reason.analysis.runs import read_runs
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.storage.run_folder import RunFolder
from tests.runs.workshop import last
from tests.tiny import lit_reason, read_metrics


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "copy"))


def test_it_resumes_with_all_its_state():
    rows, saved, name = read_metrics("run"), last("run"), RunFolder(Path("run")).status()["id"]
    lit_reason("fit", output="run", ckpt_path="last", trainer__max_steps=3, optim__lr=0)

    *kept, new = read_metrics("run")
    assert kept == rows
    assert new["step"] == 3
    assert new["pass_ratio/ema"] == pytest.approx((rows[-1]["pass_ratio/ema"] + new["pass_ratio/batch"]) / 2)
    assert new["train/kl"] > 1e-5
    torch.testing.assert_close(last("run")["state_dict"], saved["state_dict"], rtol=0, atol=0)
    assert {state["step"].item() for state in last("run")["optimizer"].values()} == {2 + new["train/updates"]}
    assert RunFolder(Path("run")).status() == {"version": 1, "id": name, "command": "fit", "finished": True}


def test_its_config_and_checkpoint_can_be_evaluated():
    lit_reason("validate", config="run/config.yaml", ckpt_path="run/checkpoints/best.ckpt", output="again")
    evaluation = read_evaluation("again")
    assert (evaluation.settings.step, len(evaluation.sets["val"])) == (2, 5)


def test_its_metrics_and_evaluations_can_be_read():
    (run,) = read_runs([Path("run")])
    assert [evaluation.settings.step for evaluation in run.evaluations.values()] == [0, 2]
    assert run.metrics["train/updates"] == {1: 1, 2: 1}


def test_it_resumes_on_the_course_that_its_own_release_takes():
    lit_reason("fit", output="run", ckpt_path="last", trainer__max_steps=5)
    names = ("train/completion_tokens", "budget/tokens", "train/reward", "train/grad_norm", "train/kl")
    released = [
        [36, 4, 0.4673050, 0.4563884, 0.0165889],
        [44, 4, 0.1914448, 0.3892556, 0.0428305],
        [40, 4, 0.4671609, 0.3903168, 0.0227722],
    ]
    for row, expected in zip(read_metrics("run")[3:], released, strict=True):
        assert [row[name] for name in names] == pytest.approx(expected, rel=1e-3)
