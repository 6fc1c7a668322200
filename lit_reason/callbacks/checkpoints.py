"""When checkpoints are written."""

import logging
import math
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.callbacks.reporting import validated
from lit_reason.errors import CleanStop, require
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_SAME_TOKENS = 0.03  # so small a difference is noise, and must not outweigh accuracy


class Checkpointer(Checkpoint):
    """Keeps `last.ckpt`, and `best.ckpt` among the validated steps.

    Args:
        every_steps: Steps between two saves. A run also saves after a validation, at its end, and when it is stopped.
        best: The highest `accuracy`, or the fewest `tokens` at or above --objective.accuracy_floor with no fallen
            slice, where accuracy decides between steps within 3%; null keeps none.
        sharded: Under fsdp, whether each rank saves its own shards; null does so from 10 GB up.
    """

    how_to_go_on = ""  # said after an interruption, by a command that is not resumed with --ckpt_path

    def __init__(
        self,
        every_steps: int = 10,
        best: Literal["accuracy", "tokens"] | None = "accuracy",
        sharded: bool | None = None,
    ) -> None:
        require(every_steps >= 1, "--checkpoint.every_steps must be 1 or more")
        self.every_steps = every_steps
        self.best = best
        self.sharded = sharded
        self.best_scores: dict[str, list[float]] = {}  # best.ckpt's, under its rule: a resume may change the rule

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._recorder = StepRecorder.of(trainer)

    @property
    def run(self) -> RunFolder:
        return self._recorder.run

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.sharded is not None and hasattr(trainer.strategy, "sharded_checkpoints"):
            trainer.strategy.sharded_checkpoints = self.sharded
        elif self.sharded and trainer.is_global_zero:  # not an error, as a resume in one process inherits the flag
            log.warning("--checkpoint.sharded needs --trainer.strategy=fsdp, so this run saves single files.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (
            trainer.global_step % self.every_steps == 0
            or trainer.global_step == trainer.max_steps
            or trainer.should_stop
        ):
            self._save(trainer, "last")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.global_step == 0:
            return
        accuracy, objective = validated(trainer, "accuracy"), validated(trainer, "objective")
        score = [accuracy, objective] if self.best == "accuracy" else [objective, accuracy]
        if self.best and self.beats_best(score):
            if self.best not in self.best_scores and trainer.is_global_zero:
                self._keep_earlier_best(trainer.global_step)
            self.best_scores = {self.best: score}
            self._save(trainer, "best")
        self._save(trainer, "last")

    def beats_best(self, score: list[float]) -> bool:
        """`score` has the measure of --checkpoint.best first. Below the floor the objective is negative."""
        best = self.best_scores.get(str(self.best))
        if self.best == "tokens" and best and math.isclose(score[0], best[0], rel_tol=_SAME_TOKENS):
            return score[::-1] > best[::-1]
        return score > (best or [0.0])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, CleanStop) and trainer.state.fn == TrainerFn.FITTING:
            self._save(trainer, "last")
            advice = self.how_to_go_on or f"Go on with --ckpt_path={self.run.checkpoint('last')}"
            log.warning(f"Saved step {trainer.global_step}. {advice}")

    def _keep_earlier_best(self, step: int) -> None:
        """One that we have no score for was chosen by another measure, so the new one has not beaten it."""
        path = self.run.checkpoint("best")
        if path.is_file() and (earlier := read_checkpoint(path)["global_step"]) < step:
            self.run.keep_checkpoint("best", earlier)

    def _save(self, trainer: Trainer, name: str) -> None:
        self._recorder.save(trainer)  # first, so that a checkpoint is never ahead of metrics.csv
        trainer.save_checkpoint(self.run.checkpoint(name), weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best_scores": self.best_scores, "run": self.run.id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("run") == self.run.id  # a run that branches off has no best.ckpt yet
        self.best_scores = state_dict["best_scores"] if own else {}
