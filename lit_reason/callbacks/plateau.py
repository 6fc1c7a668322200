"""Ends a run that has stopped gaining on its validation problems."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.errors import require

log = logging.getLogger(__name__)

# Smaller gains are mostly noise.
_FEWER_TOKENS = 0.03
_MORE_ACCURACY = 0.02


class Plateau(Callback):
    """A validation gains if it has 3% fewer tokens, or 2 points more accuracy, than the last one that gained so.

    Fewer tokens are no gain while a slice has fallen.

    Args:
        patience: End the run after this many validations in a row with no gain; null never does.
    """

    tokens: float
    accuracy: float
    flat: int  # validations since the last gain

    def __init__(self, patience: int | None = None) -> None:
        require(patience is None or patience >= 1, "--plateau.patience must be 1 or more, or null")
        self.patience = patience
        self.load_state_dict({})

    @property
    def is_flat(self) -> bool:
        return self.flat >= (self.patience or math.inf)

    def reached(self, accuracy: float, tokens: float, held: bool = True) -> bool:
        shorter = held and tokens <= (1 - _FEWER_TOKENS) * self.tokens
        better = accuracy >= self.accuracy + _MORE_ACCURACY
        self.tokens = tokens if shorter else self.tokens
        self.accuracy = accuracy if better else self.accuracy
        self.flat = 0 if shorter or better else self.flat + 1
        return self.is_flat

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.ckpt_path and not trainer.global_step:  # a resume at step 0 does not validate again
            self.load_state_dict({})
        elif self.is_flat:
            self._stop(trainer)

    def update(self, trainer: Trainer, validated: Mapping[str, float]) -> None:
        """The module calls it after each validation that counts: one of the last method, at a settled rate."""
        held = not trainer.callback_metrics.get("val/fallen_slices", 0)
        if self.reached(validated["accuracy"], validated["tokens_per_problem"], held):
            self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        trainer.should_stop = True
        log.info(
            f"Training ends, as the last {self.flat} validations gained nothing. --plateau.patience sets how many."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "accuracy": self.accuracy, "flat": self.flat}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tokens = state_dict.get("tokens", math.inf)
        self.accuracy = state_dict.get("accuracy", -math.inf)
        self.flat = state_dict.get("flat", 0)
