"""The progress bar of training: stage, accuracy and tokens per problem. Without a terminal it prints a line a step."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.analysis.wording import measure_of
from lit_reason.progress import Progress, figures
from lit_reason.step.stages import Stages


class StageBar(Callback):
    _progress: Progress | None = None

    def __init__(self, stages: Stages, task: str) -> None:
        self.stages = stages
        self.measure = measure_of(task)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._progress = Progress("step", trainer.max_steps, trainer.global_step, trainer.is_global_zero)
        self.stages.show = self._progress.show

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        assert self._progress
        report = outputs["report"]
        accuracy = report.metrics.get("train/accuracy", math.nan)
        tokens = report.metrics.get("train/tokens_per_problem", math.nan)
        self._progress.advance(f"{figures(accuracy, tokens, self.measure)}, budget {report.budget}")

    def on_train_end(self, *_: Any) -> None:
        self.stages.show = lambda _: None
        if self._progress:
            self._progress.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
