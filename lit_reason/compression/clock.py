"""The time of a whole `compress`: what is left, and when training must end."""

import logging
import math
import re
import time
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_reason.analysis.wording import duration
from lit_reason.callbacks.reporting import validated
from lit_reason.errors import UserError
from lit_reason.ranks import Ranks

log = logging.getLogger(__name__)

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_of(limit: object) -> float:
    if limit is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", str(limit))
    if not (found and float(found[1])):
        raise UserError(f"--time_limit is {limit}: give a number above 0 with its unit, such as 90s, 45m, 8h or 2d")
    return float(found[1]) * _UNITS[found[2]]


@dataclass
class Clock:
    limit: float = math.inf
    started: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def announce(self, what: str, to_go: float = math.inf) -> None:
        left = min(to_go, self.left)
        times = f"{duration(self.spent)} so far"
        if left < math.inf:
            times += ", past the time limit" if left < 0 else f", up to {duration(left)} left"
        log.info(f"{what} ({times})")


@dataclass(frozen=True)
class Costs:
    """Seconds, at the starting model's lengths."""

    validation: float
    judging: float  # one model on the test set
    test: float  # one model on --data.test and the general instructions
    closing: float  # loading models, the report and the export
    rival: float = 0.0  # the share of the starting model's tokens that the cheapest free rival takes

    def after_training(self, shrunk: float = 1.0) -> float:
        """The trained model takes the share `shrunk` of the starting model's tokens, and its rival no less."""
        return self.judging * (1 + shrunk + max(shrunk, self.rival)) + self.test * (1 + shrunk) + self.closing


class Deadline(Callback):
    """Says how much time is left after each validation, and ends training while there is still time to judge."""

    def __init__(self, clock: Clock, costs: Costs, starting_tokens: float) -> None:
        self.clock = clock
        self.costs = costs
        self.starting_tokens = starting_tokens
        self.reached = False
        self._shrunk = 1.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first = trainer.global_step, self.clock.spent

    def on_train_batch_start(self, *_: Any) -> None:
        self._step_started = self.clock.spent

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Going on takes this step's validation, if it has one, another step, and a last validation.
        needed = self.clock.spent - self._step_started + 2 * self.costs.validation * self._shrunk
        late = self.clock.left < needed + self.costs.after_training(self._shrunk)
        if Ranks().gather(late)[0] and trainer.global_step < trainer.max_steps:
            self.reached = trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shrunk = validated(trainer, "tokens_per_problem") / self.starting_tokens
        if not (trainer.sanity_checking or trainer.should_stop):
            pace = (self.clock.spent - self._first[1]) / (trainer.global_step - self._first[0])
            to_go = pace * (trainer.max_steps - trainer.global_step) + self.costs.after_training(self._shrunk)
            self.clock.announce(f"Validated step {trainer.global_step}", to_go)
