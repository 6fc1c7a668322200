"""Each step's own metrics, and a few of its rollouts."""

import json
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from lit_reason.callbacks.reporting import StepWatcher
from lit_reason.records import StepReport
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder

_GROUPS_SHOWN = 2


class StepRecorder(StepWatcher):
    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def watch(self, trainer: Trainer, report: StepReport) -> dict[str, float]:
        if trainer.is_global_zero and report.kept:
            lines = "".join(json.dumps(row) + "\n" for row in sample_rollouts(report))
            replace_file(self.run.rollouts(trainer.global_step), lines)
        return report.metrics | _outcomes(report)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for logger in trainer.loggers:  # the step before is now complete, with its validation
            logger.save()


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
        }
        for group, rewards in zip(report.kept[:_GROUPS_SHOWN], report.rewards, strict=False)
        for member in dict.fromkeys([rewards.argmax(), rewards.argmin()])
    ]


def _outcomes(report: StepReport) -> dict[str, float]:
    """Over every sampled group, so that dynamic sampling does not skew them; the reward is over the kept ones."""
    groups = report.sampled
    tokens = sum(group.lengths.sum() for group in groups)
    metrics: dict[str, Any] = {"completion_tokens": tokens, "groups_sampled": len(groups), "idle": report.idle}
    metrics["groups_kept"] = len(report.kept)
    if groups:
        metrics |= {
            "accuracy": np.mean([group.correct for group in groups]),
            "tokens_per_problem": tokens / sum(group.correct.size for group in groups),
            "truncated": np.mean([not rollout.stopped for group in groups for rollout in group.rollouts]),
            "well_formed": np.mean([group.well_formed for group in groups]),
            "outside_segments": sum(group.outside_tokens.sum() for group in groups) / max(tokens, 1),
        }
    if report.rewards:
        metrics["reward"] = np.mean(report.rewards)
    return {f"train/{name}": value for name, value in metrics.items()}
