"""Lightning does not call `teardown` after an error."""

from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer


class Cleanup(Callback):
    def __init__(self, release: Callable[[BaseException], None]) -> None:
        self.release = release

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.release(exception)
