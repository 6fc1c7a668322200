"""Gives every arm the same number of training tokens."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.callbacks.recorder import StepRecorder
from lit_reason.storage.evaluation import read_evaluation


class TokenAllowance(Callback):
    """Ends a run once it has sampled this many tokens, those of dropped groups and of validations included."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.spent = tokens, 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = self.spent >= self.tokens

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.spent += sum(int(group.lengths.sum()) for group in outputs["report"].sampled)
        trainer.should_stop |= self.spent >= self.tokens

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        evaluation = read_evaluation(StepRecorder.of(trainer).run.evaluation(trainer.global_step))
        self.spent += round(sum(row.tokens for rows in evaluation.sets.values() for row in rows))

    def state_dict(self) -> dict[str, Any]:
        return {"spent": self.spent}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.spent = state_dict["spent"]
