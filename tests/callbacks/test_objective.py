"""The best checkpoint and the plateau see the slices of a validation."""

from types import SimpleNamespace

import numpy as np
import pytest
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.analysis.holding import why_rejected
from lit_reason.analysis.pairing import pair
from lit_reason.analysis.scores import score
from lit_reason.callbacks.checkpoints import Checkpointer
from lit_reason.callbacks.objective import Objective
from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.reporting import log_metrics, validated
from lit_reason.storage.evaluation import Checks, EvaluationWriter, ProblemFacts, read_evaluation
from lit_reason.storage.run_folder import RunFolder
from tests.analysis.conftest import rows_of, settings_of

HARD = np.arange(80) % 4 == 0
START = HARD | (np.arange(80) % 2 == 1)  # 75%
TRADED = ~HARD | (np.arange(80) % 8 == 0)  # 87.5%, with half of the hard ones lost


def stored(folder, correct):
    sets = {"sums": rows_of(correct, question=[f"Question {n:02}?" for n in range(80)])}
    writer = EvaluationWriter(folder, settings_of(sets))
    writer.add("sums", sets["sums"])
    writer.finish(Checks(problems={"sums": [ProblemFacts(columns={"hard": str(each)}) for each in HARD]}))
    return score(read_evaluation(folder))


@pytest.fixture
def trainer(tmp_path):
    recorder = StepRecorder()
    recorder.take(RunFolder(tmp_path), None)
    state = SimpleNamespace(fn=TrainerFn.FITTING)
    return SimpleNamespace(state=state, callbacks=[recorder], loggers=[], callback_metrics={}, logged_metrics={})


def validate(objective, trainer, step, correct, tokens):
    trainer.global_step = step
    stored(StepRecorder.of(trainer).run.evaluation(step), correct)
    objective.on_validation_epoch_end(trainer, None)
    log_metrics(trainer, {"val/accuracy": correct.mean(), "val/tokens_per_problem": tokens})
    objective.on_validation_end(trainer, None)
    return validated(trainer, "fallen_slices") > 0, validated(trainer, "objective")


def test_a_step_that_trades_a_slice_for_the_rest_cannot_be_the_best(trainer):
    first, resumed = Objective(), Objective()
    assert validate(first, trainer, 4, START, 100) == (False, 1)
    resumed.load_state_dict(first.state_dict())
    assert validate(resumed, trainer, 8, START, 50) == (False, 2)
    assert validate(resumed, trainer, 12, TRADED, 10) == (True, pytest.approx(-0.48))


def test_a_low_floor_lets_a_slice_lose_as_much(trainer):
    objective = Objective(accuracy_floor=0.1)
    validate(objective, trainer, 0, START, 100)
    assert validate(objective, trainer, 8, TRADED, 10) == (False, 10)


@pytest.mark.parametrize(
    ("correct", "reason"),
    [
        (START & (np.arange(80) > 0), None),
        (START & (np.arange(80) > 1), "accuracy fell by 2.5 points"),
        (TRADED, "accuracy fell by 50.0 points on one slice"),
    ],
)
def test_validation_rejects_a_loss_on_the_whole_or_on_a_slice(tmp_path, correct, reason):
    assert why_rejected(pair(stored(tmp_path / "a", START), stored(tmp_path / "b", correct)), 0.02) == reason


@pytest.mark.parametrize(
    ("objective", "accuracy", "wins"),
    [(3.96, 0.6, True), (4.04, 0.4, False), (4.04, 0.5, True), (4.4, 0.4, True), (3.6, 0.9, False), (-0.1, 0.9, False)],
)
def test_accuracy_decides_between_steps_with_about_as_many_tokens(objective, accuracy, wins):
    checkpointer = Checkpointer(best="tokens")
    checkpointer.best_scores = {"tokens": [4.0, 0.5]}
    assert checkpointer.beats_best([objective, accuracy]) == wins
