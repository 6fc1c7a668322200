"""The miniature's problems, and the wasteful teacher whose thinking the starting model learns.

A problem lists two to six starts (its level), and asks which one leads to a last digit:
`#3=3, #2=7, #1=1. Do +3, then *7. Which start ends in 8?`. A small model can work one start forwards, but cannot work
backwards. So it has to try the starts in turn, and a hard problem needs more thought than an easy one. The starts are
numbered downwards, so that it can tell when it has tried them all.
"""

import random
from dataclasses import dataclass

from lit_reason.seeds import derive_seed

OPERATIONS = ("+1", "+2", "+3", "+4", "+5", "+6", "+7", "+8", "+9", "*3", "*7", "*9")  # none loses information
LEVELS = range(2, 7)
EASY = 3  # the most starts of an easy problem
SPLITS = ("train", "train", "train", "train", "train", "train", "tune", "test")

# The teacher's waste, as chances.
_RESTATE, _RECALL, _RULE_OUT, _CONCLUDE = 0.55, 0.6, 0.55, 0.5
_CHECK_EASY, _CHECK_HARD, _MOST_CHECKS = 0.75, 0.4, 3
# Its errors. A slip is caught by a check or a second round. A misconception is not, so training cannot cure it cheaply.
_SLIP, _GIVE_UP, _SECOND_ROUND = 0.04, 0.03, 0.7
_MISCONCEPTIONS = {(7, "*7"): 4, (8, "*7"): 8, (6, "*9"): 6, (8, "*3"): 2, (9, "+8"): 8, (7, "+6"): 4}


@dataclass(frozen=True)
class Puzzle:
    starts: tuple[int, ...]
    operations: tuple[str, str]
    answer: int  # the number of the start that fits, from 1

    @property
    def end(self) -> int:
        first, second = self.operations
        return _apply(_apply(self.starts[self.answer - 1], first), second)

    @property
    def givens(self) -> str:
        starts = "".join(_start(number, digit) for number, digit in reversed(list(enumerate(self.starts, 1))))
        return f"{starts}. Do {self.operations[0]}, then {self.operations[1]}"

    @property
    def question(self) -> str:
        return f"{self.givens}. Which start ends in {self.end}?"

    @property
    def split(self) -> str:
        return SPLITS[derive_seed(self.question) % len(SPLITS)]


def draw_puzzle(rng: random.Random, level: int, split: str) -> Puzzle:
    while True:
        operations = rng.choice(OPERATIONS), rng.choice(OPERATIONS)
        puzzle = Puzzle(tuple(rng.sample(range(10), level)), operations, rng.randint(1, level))
        if puzzle.split == split:
            return puzzle


def teacher_thinking(puzzle: Puzzle, rng: random.Random) -> tuple[str, int]:
    """The thinking and its answer. It restates, pads, checks easy work again and again, and tries starts in vain."""
    lines = [f"\nWe know {puzzle.givens}"] * (rng.random() < _RESTATE)
    answer = _search(puzzle, rng, lines)
    if not answer and rng.random() < _SECOND_ROUND:
        lines.append("\nNone fits. Let me try again.")
        answer = _search(puzzle, rng, lines)
    if not answer:
        lines.append("\nI will guess.")
        answer = rng.randint(1, len(puzzle.starts))
    lines += [f"\nSo it is #{answer}", ", as far as I can tell."] * (rng.random() < _CONCLUDE)
    return "".join(lines), answer


def _search(puzzle: Puzzle, rng: random.Random, lines: list[str]) -> int | None:
    """One round over the starts, written into `lines`. None if none seems to fit."""
    level = len(puzzle.starts)
    for number in range(level, 0, -1):
        if rng.random() < _GIVE_UP:
            lines.append("\nI will guess.")
            return rng.randint(1, number)
        fits, checks = _try(puzzle, number, rng, lines), 0
        while fits and checks < _MOST_CHECKS and rng.random() < (_CHECK_EASY if level <= EASY else _CHECK_HARD):
            lines.append("\nWait, let me check.")
            fits, checks = _try(puzzle, number, rng, lines), checks + 1
        if fits:
            if number > 1 and rng.random() < _RULE_OUT:
                lines.append("\nLet me rule out the rest.")
                for other in range(number - 1, 0, -1):
                    _try(puzzle, other, rng, lines)
            return number
    return None


def _try(puzzle: Puzzle, number: int, rng: random.Random, lines: list[str]) -> bool:
    digit = puzzle.starts[number - 1]
    line = f"\n#{number}: {digit}"
    for operation in puzzle.operations:
        line += f", we have {digit} now" * (rng.random() < _RECALL)
        digit = _MISCONCEPTIONS.get((digit, operation), _apply(digit, operation))
        digit = (digit + (rng.random() < _SLIP) * rng.randrange(1, 10)) % 10
        line += f", {operation} gives {digit}"
    lines.append(f"{line}, and we need {puzzle.end}" + _verdict(number, digit == puzzle.end))
    return digit == puzzle.end


def _start(number: int, digit: int) -> str:
    return f"#{number}={digit}{', ' * (number > 1)}"


def _verdict(number: int, fits: bool) -> str:
    return f", so #{number} fits." if fits else f", so not #{number}."


def _apply(digit: int, operation: str) -> int:
    operand = int(operation[1])
    return (digit + operand if operation[0] == "+" else digit * operand) % 10


def words() -> list[str]:
    """A token for each piece of a question or of the thinking."""
    digits, numbers = range(10), range(1, LEVELS[-1] + 1)
    return [
        *(_start(number, digit) for number in numbers for digit in digits),
        *(word for each in OPERATIONS for word in (f". Do {each}", f", then {each}", f", {each} gives")),
        *(word for digit in digits for word in (f". Which start ends in {digit}?", f" {digit}")),
        *(f", and we need {digit}" for digit in digits),
        *(word for n in numbers for word in (f"\n#{n}:", _verdict(n, True), _verdict(n, False), f"\nSo it is #{n}")),
        *("\nWe know ", ", we have", " now", "\nWait, let me check.", "\nLet me rule out the rest."),
        *("\nNone fits. Let me try again.", "\nI will guess.", ", as far as I can tell."),
    ]
