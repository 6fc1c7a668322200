"""How many problems and samples it takes to show a margin."""

import math
import re
from dataclasses import dataclass

from lit_reason.analysis.intervals import prompts_needed, room_needed
from lit_reason.analysis.wording import counted
from lit_reason.errors import UserError

# The test set is held out before training, so it has room for two models that disagree on one reply in four.
_ASSUMED_DISAGREEMENT = 0.25
_LASTING = 0.08  # of a disagreement. The rest is the luck of sampling, which more samples average out
MOST_SAMPLES = 8  # more add little
_MOST_REPLIES = 40_000


@dataclass(frozen=True)
class Size:
    problems: int
    samples: int

    @property
    def replies(self) -> int:
        return self.problems * self.samples

    @property
    def margin(self) -> float:
        """The narrowest that it shows four times in five, if accuracy is in truth unchanged."""
        return room_needed(_variance(self.samples), self.problems)

    def within(self, replies: int) -> "Size":
        """Samples go first, as a new problem tells more than another sample."""
        problems = max(min(self.problems, replies), 1)
        return Size(problems, max(min(self.samples, replies // problems), 1))

    def __str__(self) -> str:
        problems = counted(self.problems, "problem")
        return f"{problems} x {self.samples} samples" if self.samples > 1 else problems


def size_of(test_size: object, samples: int) -> Size | None:
    """`samples` serves where the flag gives only the problems."""
    if test_size is None:
        return None
    if not (found := re.fullmatch(r"([1-9]\d*)(?: ?x ?([1-9]\d*))?", str(test_size))):
        raise UserError(f"--test_size is {test_size}: give the problems, or the problems and samples, as in 200x4")
    return Size(int(found[1]), int(found[2] or samples))


def problems_needed(margin: float, samples: int = 1, disagreement: float = _ASSUMED_DISAGREEMENT) -> int:
    return math.ceil(prompts_needed(_variance(samples, disagreement), margin)) if margin > 1e-6 else _MOST_REPLIES


def judging_size(available: int, margin: float, samples: range) -> Size:
    """As many problems as the margin needs. Where there are too few, more samples make up for what they can."""
    problems = min(available, problems_needed(margin, samples[0]), _MOST_REPLIES)
    sizes = [Size(problems, count) for count in samples if count == samples[0] or problems * count <= _MOST_REPLIES]
    return next((size for size in sizes if size.margin <= margin), sizes[-1])


def shortfall(size: Size, margin: float) -> str | None:
    """What a test set can show, if that is less than was asked for."""
    if size.margin <= margin:
        return None
    points = math.ceil(1000 * size.margin) / 10
    could = f"a margin of about {points:g} points" if size.margin < 1 else "no margin"
    return (
        f"With no loss at all, {size} can show {could}, and --margin asks for {100 * margin:g}. "
        "The run goes on, as a gain can still show it."
    )


def _variance(samples: int, disagreement: float = _ASSUMED_DISAGREEMENT) -> float:
    """Of a problem's change in accuracy."""
    return disagreement * (_LASTING + (1 - _LASTING) / samples)
