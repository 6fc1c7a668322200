"""SIGTERM and Ctrl-C end the work at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.errors import CleanStop, UserError
from lit_reason.ranks import Ranks

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)  # SLURM jobs often ask for the last as a warning


class SignalListener(Callback):
    """Sampling is dropped at once, since it changes nothing. Updates that have begun are finished first."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's handlers would save in the middle of a step and exit with 0. It puts the earlier ones back."""
        _listen(self.ranks, trainer)

    on_validation_start = on_test_start = on_train_start

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        end_other_ranks(trainer, exception)


@contextmanager
def listening(ranks: Ranks, trainer: Trainer) -> Iterator[None]:
    """For work outside Lightning's loops."""
    earlier = _listen(ranks, trainer)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _listen(ranks: Ranks, trainer: Trainer) -> dict[signal.Signals, Any]:
    """Gives the handlers that it has replaced."""

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if not ranks.stop_signal:
            ranks.stop_signal = number
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signal.SIGTERM)  # the ranks that this process started

    if threading.current_thread() is not threading.main_thread() or ranks.stop_signal:
        return {}
    return {number: signal.signal(number, handle) for number in _STOP_SIGNALS}


def end_other_ranks(trainer: Trainer, error: BaseException) -> None:
    """Lightning kills this process when a rank that it started fails, which would lose our message and status."""
    started = getattr(trainer.strategy.launcher, "procs", [])
    others = started.copy()
    if isinstance(error, UserError | CleanStop):
        started.clear()
    for process in others if isinstance(error, UserError) else ():
        process.kill()  # it may be waiting for this one
