"""The limit on a rollout's tokens, and how it moves during training."""

import logging
import math
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from lit_reason.callbacks.reporting import StepWatcher
from lit_reason.errors import require
from lit_reason.records import Group, StepReport, accuracy
from lit_reason.settings import Limits

log = logging.getLogger(__name__)

CALIBRATION_GROUP_SIZE = 2
_GUARD_DECAY = 0.7  # of the smoothed accuracy
_HEADROOM = 1.5  # times the longest right rollout: with less, hard problems are cut, and the model learns to guess
_SLOWEST_FALL = 0.85  # in a step, since one step's prompts may all be easy
_FEWEST_RIGHT = 8  # fewer say little about how long a right rollout can be
_PACE = 0.5  # the share of the way to its target that the budget moves in a step


class BudgetEnforcer(StepWatcher):
    """The hard limit on a rollout's tokens, in training and in evaluation.

    Args:
        tokens: The training budget. `auto` is the median length of the starting policy's rollouts. `follow`
            starts at `eval_tokens`, and then stays well above the longest right rollouts.
        eval_tokens: The limit in evaluation and in calibration. The context window lowers it where it must.
        tighten: Follow the median length down while accuracy is above the starting policy's, and else relax.
            It takes the place of `follow`.
        calibration_prompts: The prompts, of two rollouts each, on which `auto` and `tighten` measure the start.
        force_answer: Budget forcing: in evaluation and `predict`, a reply that meets the limit is made to answer.
        answer_tokens: The most tokens of one forced answer; null is the task's own, such as 32 for math.
    """

    def __init__(
        self,
        tokens: int | Literal["auto", "follow"] = "auto",
        eval_tokens: int = 32768,
        tighten: bool = False,
        calibration_prompts: int = 32,
        force_answer: bool = False,
        answer_tokens: int | None = None,
    ) -> None:
        known = tokens in ("auto", "follow") if isinstance(tokens, str) else tokens >= 1
        require(known, "--budget.tokens must be auto, follow, or 1 or more")
        require(eval_tokens >= 1, "--budget.eval_tokens must be 1 or more")
        require(calibration_prompts >= 1, "--budget.calibration_prompts must be 1 or more")
        require(answer_tokens is None or answer_tokens >= 1, "--budget.answer_tokens must be 1 or more")
        self.tokens = tokens
        self.eval_tokens = eval_tokens
        self.tighten = tighten
        self.calibration_prompts = calibration_prompts
        self.force_answer = force_answer
        self.answer_tokens = answer_tokens
        self.context_window = sys.maxsize
        self.state: dict[str, float] = {}  # empty until calibrated

    def fit_window(self, context_window: int, shortest_prompt: int | None) -> None:
        """Learn the model's context window, and for training refuse a budget that leaves no room for any prompt."""
        self.context_window = context_window
        if shortest_prompt is not None:
            room = context_window - shortest_prompt
            require(room > 0, f"no prompt fits the model's context window of {context_window}: use shorter prompts")
            require(
                (self.fixed or 0) <= room,
                f"a budget of {self.tokens} and a prompt of {shortest_prompt} tokens do not fit the model's context "
                f"window of {context_window}: lower --budget.tokens to well under {room}",
            )

    @property
    def fixed(self) -> int | None:
        """None if the rollouts decide the budget, which is then never above `eval_tokens`."""
        return None if isinstance(self.tokens, str) else self.tokens

    @property
    def start(self) -> int:
        if self.tokens == "follow":
            return min(self.eval_tokens, self.context_window)
        return self.fixed or int(self.state["median_length"])

    @property
    def current(self) -> int:
        if self.tokens == "follow" and not self.tighten:
            return min(self.start, math.ceil(self.state.get("followed", self.start)))
        return min(self.start, math.ceil(self.state["tightened"])) if self.tighten else self.start

    def training_limit(self, prompt_length: int) -> int:
        """0 for a prompt that does not leave room for the whole budget: it is skipped, never cut."""
        if self.tokens == "follow":  # it starts at the whole window, and is not meant to bind
            return min(self.current, self.eval_limit(prompt_length))
        return self.current if prompt_length + self.current <= self.context_window else 0

    def eval_limit(self, prompt_length: int) -> int:
        return max(0, min(self.eval_tokens, self.context_window - prompt_length))

    @property
    def limits(self) -> Limits:
        return Limits(self.eval_tokens, self.force_answer, self.answer_tokens)

    @property
    def needs_calibration(self) -> bool:
        return "median_length" not in self.state and (self.tokens == "auto" or self.tighten)

    def calibrate(self, groups: Sequence[Group]) -> None:
        """Measure the start on groups that were sampled with no budget."""
        require(groups, "no calibration prompt fits the model's context window: lower --data.problems_per_prompt")
        start = float(np.nan_to_num(accuracy(groups)))
        self.state = {"median_length": _median_length(groups), "start_accuracy": start, "accuracy": start}
        self.state["tightened"] = self.start
        if np.mean([rollout.stopped for group in groups for rollout in group.rollouts]) < 0.5:
            log.warning("Most calibration rollouts never stopped: set --budget.tokens, or raise --budget.eval_tokens.")

    def starting_tokens(self, groups: Sequence[Group]) -> float:
        """The mean tokens of a problem in the first groups that it is shown."""
        if groups and "starting_tokens" not in self.state:
            self.state["starting_tokens"] = float(np.mean([group.segment_tokens.mean() for group in groups]))
        return max(self.state.get("starting_tokens", 0), 1.0)

    def update(self, groups: Sequence[Group]) -> None:
        """Move the next step's budget. It never passes its start, or it would chase a model that forgets to stop."""
        if self.tokens == "follow" and not self.tighten:
            self._follow(groups)
        if not (self.tighten and any(group.scored.any() for group in groups)):
            return
        state = self.state
        current = self.current
        state["accuracy"] = _GUARD_DECAY * state["accuracy"] + (1 - _GUARD_DECAY) * accuracy(groups)
        target = _median_length(groups) if state["accuracy"] > state["start_accuracy"] else self.start
        state["tightened"] = min(state["tightened"], current) * (1 - _PACE) + target * _PACE

    def _follow(self, groups: Sequence[Group]) -> None:
        """With too few right rollouts it widens, or a budget that had fallen too far could never rise again."""
        right = [length for group in groups for length in group.lengths[group.correct.all(1)]]
        needed = max(right) if len(right) >= _FEWEST_RIGHT else self.current
        followed = max(_HEADROOM * needed, _SLOWEST_FALL * self.state.get("followed", 0))
        if followed < self.start or "followed" in self.state:
            self.state["followed"] = float(min(followed, self.start))

    def watch(self, report: StepReport) -> dict[str, float]:
        metrics: dict[str, float] = {"budget/tokens": report.budget}
        if self.tighten:
            metrics["budget/accuracy_margin"] = self.state["accuracy"] - self.state["start_accuracy"]
        if groups := report.sampled:
            metrics["budget/used"] = np.concatenate([group.lengths for group in groups]).mean() / report.budget
            metrics |= {
                f"budget/{name}_{position}": value
                for name, values in use_by_position(groups).items()
                for position, value in enumerate(values, 1)
            }
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = dict(state_dict)


def use_by_position(groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """[N] each: a position's mean tokens, and the shares of rollouts that reached it and were cut too soon."""
    truncated = [
        [answer is None and not rollout.stopped for answer in answers]
        for group in groups
        for rollout, answers in zip(group.rollouts, group.answers, strict=True)
    ]
    return {
        "tokens_at": np.concatenate([group.segment_tokens for group in groups]).mean(0),
        "reached_at": np.concatenate([group.reached for group in groups]).mean(0),
        "truncated_at": np.mean(truncated, 0),
    }


def _median_length(groups: Sequence[Group]) -> int:
    return math.ceil(np.median([group.lengths for group in groups]))
