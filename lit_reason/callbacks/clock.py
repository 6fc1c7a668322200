"""Keeps Lightning's loops in step with the run: where it resumes, and when it validates."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_reason.errors import require
from lit_reason.ranks import Ranks


class StepClock(Callback):
    """A run validates before its first step, every `val_check_interval` steps, and after its last."""

    def __init__(self) -> None:
        self.validated_step: int | None = None

    @staticmethod
    def count_step(trainer: Trainer) -> None:
        """Lightning counts updates, and a step may have none or several."""
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Our checkpoints lie between steps, so the count of steps is all the state that the loops have.
        loop = trainer.fit_loop.epoch_loop
        steps = checkpoint["global_step"]
        loop.manual_optimization.optim_step_progress.total.completed = steps
        loop.on_load_checkpoint({"_batches_that_stepped": steps})
        loop.batch_progress.increment_by(steps - loop.batch_progress.total.completed)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A validation that is due before the next step takes the place of Lightning's sanity check."""
        step = trainer.global_step
        interval = trainer.val_check_interval
        require(
            len(set(Ranks().gather(step))) == 1,
            "the ranks did not all find the same checkpoint: put --output on a file system that every node shares",
        )
        due = step in (0, trainer.max_steps) or (isinstance(interval, int) and step % interval == 0)
        trainer.num_sanity_val_steps = float("inf") if due and step != self.validated_step else 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning validates once more when it is asked to stop

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING:  # `trainer.validate` writes to another run folder
            self.validated_step = trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return {"validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.validated_step = state_dict["validated_step"]
