"""The progress bar: stage, accuracy and tokens per problem. Without a terminal it prints a line a step."""

import math
import shutil
import sys
import time
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

_LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"


class Progress:
    """A bar on a terminal. Elsewhere it prints lines, at least `pause` seconds apart."""

    def __init__(self, name: str, total: float, done: int, shown: bool, pause: float = 0.0) -> None:
        self.name, self.done, self.shown, self.pause = name, done, shown, pause
        self._figures, self._drawn = "", time.monotonic()
        columns, rows = shutil.get_terminal_size()  # tqdm draws nothing where a terminal reports no size
        options = {"bar_format": _LAYOUT, "ncols": columns - 1, "nrows": rows, "leave": False}
        self.bar = tqdm(desc=name, total=total, initial=done, disable=not (shown and sys.stderr.isatty()), **options)

    def show(self, stage: str) -> None:
        # A count changes with every token, so it is drawn at tqdm's pace. `update(0)` would spoil the time left.
        if not self.bar.disable and (stage.isalpha() or time.monotonic() - self._drawn > self.bar.mininterval):
            self.bar.set_postfix_str(", ".join(filter(None, (stage, self._figures))))
            self._drawn = time.monotonic()

    def advance(self, figures: str, count: int = 1) -> None:
        self.done, self._figures = self.done + count, figures
        self.bar.set_postfix_str(figures, refresh=False)
        self.bar.update(count)
        if self.shown and self.bar.disable and time.monotonic() - self._drawn >= self.pause:
            print(f"{self.name} {self.done}/{self.bar.total}: {figures}", file=sys.stderr, flush=True)
            self._drawn = time.monotonic()

    def skip(self) -> None:
        """Count one that has nothing to report."""
        self.done += 1
        self.bar.update()


class StageBar(Callback):
    def __init__(self) -> None:
        self._open: list[Progress] = []  # an evaluation's lies on top of training's

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        pl_module.stages.show = lambda stage: self._open[-1].show(stage) if self._open else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open.append(Progress("step", trainer.max_steps, trainer.global_step, trainer.is_global_zero))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        report = outputs["report"]
        figures = (report.metrics.get(f"train/{name}", math.nan) for name in ("accuracy", "tokens_per_problem"))
        self._open[-1].advance(f"{_figures(*figures)}, budget {report.budget}")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        total = sum(trainer.num_test_batches if trainer.testing else counts)
        self._open.append(Progress("evaluation", total, 0, trainer.is_global_zero))
        self._totals = np.zeros(4)  # right answers, scored rows, tokens and rows

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        # Saved prompts give no rows, and the figures of an evaluation that was given up would pass for its result.
        if not outputs["rows"] or pl_module.evaluator.given_up:
            return self._open[-1].skip()
        self._totals += sum(np.array([row.correct, row.scored, row.tokens, 1]) for row in outputs["rows"])
        with np.errstate(invalid="ignore"):
            self._open[-1].advance(_figures(*self._totals[::2] / self._totals[1::2]))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open.pop().bar.close()

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end
    on_train_end = on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self._open:
            self._open.pop().bar.close()


def _figures(accuracy: float, tokens: float) -> str:
    scored = "nothing scored" if math.isnan(accuracy) else f"accuracy {accuracy:.1%}"
    return "nothing sampled" if math.isnan(tokens) else f"{scored}, {tokens:.1f} tokens/problem"
