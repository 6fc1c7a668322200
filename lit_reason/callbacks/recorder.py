"""What a run writes to its folder as it goes: the metrics, and a few of each step's rollouts."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from lit_reason.ranks import Ranks
from lit_reason.records import StepReport
from lit_reason.storage.files import replace_file
from lit_reason.storage.metrics_file import MetricsFile
from lit_reason.storage.run_folder import RunFolder

_GROUPS_SHOWN = 2


class StepRecorder(Callback):
    """The one owner of a module's run folder."""

    def __init__(self) -> None:
        self.metrics = MetricsFile(RunFolder(Path()))

    @staticmethod
    def of(trainer: Any) -> "StepRecorder":
        return next(each for each in trainer.callbacks if isinstance(each, StepRecorder))

    @property
    def run(self) -> RunFolder:
        return self.metrics.run

    def take(self, run: RunFolder, kept_step: int | None) -> None:
        """A folder that a command has opened. Its metrics up to `kept_step` stay."""
        self.metrics.run = run
        if kept_step is not None:
            self.metrics.keep_until(kept_step)

    def open_new(self, path: Path, stage: str, config: str) -> None:
        self.metrics = MetricsFile(Ranks.on_first(lambda: RunFolder(path).open_new(stage, config)))

    def share(self) -> None:
        """Only rank 0 has opened the folder, and every rank must know whose checkpoints it resumes."""
        self.metrics.run = Ranks().gather(self.run)[0]

    def loggers(self, trainer: Trainer) -> list[Logger]:
        """The user's, and `metrics.csv` if it is not among them."""
        return list(dict.fromkeys([*trainer.loggers, self.metrics]))

    def save(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        for logger in self.loggers(trainer):
            logger.save()

    on_train_batch_start = teardown = save  # the step before is now complete, with its validation

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.is_global_zero and (rows := sample_rollouts(outputs["report"])):
            replace_file(self.run.rollouts(trainer.global_step), "".join(json.dumps(row) + "\n" for row in rows))


def sample_rollouts(report: StepReport) -> list[dict[str, Any]]:
    """The best and the worst rollout of the first few groups."""
    return [
        {
            "questions": [problem.question for problem in group.prompt.problems],
            "golds": [problem.gold for problem in group.prompt.problems],
            "response": "".join(group.texts[member]),
            "answers": list(group.answers[member]),
            "correct": group.correct[member].tolist(),
            "tokens": int(group.lengths[member]),
            "truncated": not group.rollouts[member].stopped,
            "reward": float(rewards[member]),
            **({} if (version := group.rollouts[member].version) is None else {"weights_version": version}),
        }
        for group, rewards in zip(report.kept[:_GROUPS_SHOWN], report.rewards, strict=False)
        if not np.isnan(rewards).all()
        for member in dict.fromkeys([np.nanargmax(rewards), np.nanargmin(rewards)])
    ]
