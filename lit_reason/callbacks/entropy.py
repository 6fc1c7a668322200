"""The policy's entropy: exact, and weighted by token over all ranks."""

import logging
from collections import Counter
from typing import Any

from lit_reason.callbacks.reporting import StepWatcher
from lit_reason.errors import require
from lit_reason.ranks import Ranks
from lit_reason.records import StepReport

log = logging.getLogger(__name__)


class EntropyLogger(StepWatcher):
    """Logs entropy overall, by position in the prompt, and for Simple and Hard problems.

    Args:
        collapse_share: Warn when entropy falls below this share of the first step's.
    """

    def __init__(self, collapse_share: float = 0.1) -> None:
        require(0 <= collapse_share <= 1, "--entropy.collapse_share must be from 0 to 1")
        self.collapse_share = collapse_share
        self.first: float | None = None
        self._warned = False

    def watch(self, report: StepReport) -> dict[str, float]:
        sums, counts = map(Ranks().total, _sums_and_counts(report))
        metrics = {name: sums[name] / count for name, count in counts.items() if count}
        if "train/entropy" in metrics:
            self._warn_on_collapse(metrics["train/entropy"])
        return metrics

    def _warn_on_collapse(self, entropy: float) -> None:
        self.first = entropy if self.first is None else self.first
        if entropy < self.collapse_share * self.first and not self._warned:
            self._warned = True
            log.warning(
                f"Entropy has collapsed from {self.first:.3g} to {entropy:.3g}, so rollouts barely differ: "
                "lower --optim.lr, or raise --loss.clip_high or --loss.kl."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first = state_dict["first"]


def _sums_and_counts(report: StepReport) -> tuple[Any, Any]:
    sums, counts = Counter[str](), Counter[str]()
    for (index, member), entropies in report.entropies.items():
        group = (report.kept or report.sampled)[index]
        parts = [("train/entropy", entropies)]
        for position, ((start, end), ratio) in enumerate(zip(group.spans[member], group.pass_ratios, strict=True), 1):
            parts.append((f"entropy/at_{position}", entropies[start:end]))
            if ratio != report.ema:
                parts.append(("entropy/simple" if ratio > report.ema else "entropy/hard", entropies[start:end]))
        for name, values in parts:
            sums[name] += values.sum(dtype=float).item()
            counts[name] += len(values)
    return sums, counts
