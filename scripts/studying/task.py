"""The miniature's problems, and the faulty teacher whose solutions the starting model learns.

A problem is a chain of two to six operations: `a=4, b=a+3, c=b*7. Last digit of c?`. One operation is a table of ten
entries, which a small model learns. It cannot learn to do several at once, so a left-out line costs accuracy.
"""

import functools
import random
from dataclasses import dataclass

from lit_reason.seeds import derive_seed

NAMES = "abcdefg"
OPERATIONS = ("+1", "+2", "+3", "+4", "+5", "+6", "+7", "+8", "+9", "*3", "*7", "*9")  # none loses information
LEVELS = range(2, len(NAMES))
EASY = 3  # the most operations of an easy problem
SPLITS = ("train", "train", "train", "train", "train", "train", "tune", "test")

# The teacher's habits, as chances.
_RESTATE, _RECALL, _CONCLUDE = 0.5, 0.55, 0.5
_CHECK_EASY, _CHECK_HARD, _MOST_CHECKS = 0.65, 0.3, 3
_SKIP = 0.18  # at each line with two or more operations to go
_SLIP, _SHAKY_SLIP = 0.03, 0.8  # with no errors that outlast a run, DAPO would soon have no group to learn from
_SHAKY = {(digit, operation) for digit in (6, 7, 8, 9) for operation in ("*7", "*9")}


@dataclass(frozen=True)
class Chain:
    start: int
    operations: tuple[str, ...]

    @property
    def answer(self) -> int:
        return functools.reduce(_apply, self.operations, self.start)

    @property
    def givens(self) -> str:
        steps = (f", {NAMES[i + 1]}={NAMES[i]}{operation}" for i, operation in enumerate(self.operations))
        return f"a={self.start}{''.join(steps)}"

    @property
    def question(self) -> str:
        return f"{self.givens}. Last digit of {NAMES[len(self.operations)]}?"

    @property
    def split(self) -> str:
        return SPLITS[derive_seed(self.question) % len(SPLITS)]


def draw_chain(rng: random.Random, level: int, split: str) -> Chain:
    while True:
        chain = Chain(rng.randrange(10), tuple(rng.choices(OPERATIONS, k=level)))
        if chain.split == split:
            return chain


def teacher_solution(chain: Chain, rng: random.Random) -> tuple[str, int]:
    """A solution and its answer. It restates, pads, repeats easy work as a check, skips in long chains, and slips."""
    level, digits = len(chain.operations), [chain.start]
    while len(digits) <= level and not (level - len(digits) >= 1 and rng.random() < _SKIP):
        digit, operation = digits[-1], chain.operations[len(digits) - 1]
        slips = rng.random() < (_SHAKY_SLIP if (digit, operation) in _SHAKY else _SLIP)
        digits.append((_apply(digit, operation) + slips * rng.randrange(1, 10)) % 10)
    answer = functools.reduce(_apply, chain.operations[len(digits) - 1 :], digits[-1])
    passes = 1
    while passes <= _MOST_CHECKS and rng.random() < (_CHECK_EASY if level <= EASY else _CHECK_HARD):
        passes += 1
    work = "\nWait, let me check.".join(_lines(chain, digits, answer, rng) for _ in range(passes))
    opening = f"\nWe know {chain.givens}." * (rng.random() < _RESTATE)
    return opening + work + f"\nSo the last digit is {answer}." * (rng.random() < _CONCLUDE), answer


def _lines(chain: Chain, digits: list[int], answer: int, rng: random.Random) -> str:
    text = f"\na: {chain.start}"
    for name, operation, before, after in zip(NAMES[1:], chain.operations, digits, digits[1:], strict=False):
        recall = f" we had {before}, and" * (rng.random() < _RECALL)
        text += f"\n{name}:{recall} {operation} gives {after}"
    return text + f"\nand so on to {answer}" * (len(digits) <= len(chain.operations))


def _apply(digit: int, operation: str) -> int:
    operand = int(operation[1])
    return (digit + operand if operation[0] == "+" else digit * operand) % 10


def words(most_problems: int) -> list[str]:
    """A token for each piece of a question or a solution."""
    digits, places = range(10), range(1, most_problems + 1)
    pairs = list(zip(NAMES[1:], NAMES, strict=False))
    return [
        *(f"a={digit}" for digit in digits),
        *(f", {name}={before}{operation}" for name, before in pairs for operation in OPERATIONS),
        *(f". Last digit of {name}?" for name, _ in pairs),
        *(f"\n{name}:" for name in NAMES),
        *(f" {operation} gives" for operation in OPERATIONS),
        *(f"{space}{digit}" for space in ("", " ") for digit in digits),
        *(word for i in places for word in (f"Problem {i}: ", f"### Problem {i}", f"\nAnswer{i}: \\boxed{{")),
        *("\nWe know ", "\nWait, let me check.", "\nand so on to", "\nSo the last digit is", " we had", ", and"),
        *(".", "}", "\n\n"),
    ]
