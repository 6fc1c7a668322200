"""SIGTERM and Ctrl-C end the run at the next safe point."""

import signal
import threading
from types import FrameType

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.step.ranks import Ranks


class SignalListener(Callback):
    """Sampling is dropped at once, since it changes nothing. Updates that have begun are finished first.

    Lightning's own handlers would save in the middle of a step. It puts the earlier handlers back when it ends.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def _listen(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def handle(number: int, _: FrameType | None) -> None:
            if self.ranks.stop_signal:
                return
            self.ranks.stop_signal = number
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signal.SIGTERM)  # the ranks that this process started

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handle)
            signal.signal(signal.SIGINT, handle)

    on_train_start = on_validation_start = on_test_start = _listen
