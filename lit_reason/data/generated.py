"""Seeded one-step word problems, which a 135M model can learn from with no download."""

import itertools
import operator
import random

from lit_reason.records import Problem
from lit_reason.seeds import derive_seed

_NAMES = ("Ava", "Ben", "Cara", "Dan", "Ella", "Finn", "Gina", "Hugo", "Iris", "Jack", "Lena", "Max", "Nora", "Omar")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "marbles", "pencils", "shells", "stamps", "stickers", "toys")
_OPERATIONS = {"add": operator.add, "subtract": operator.sub}
_STORIES = {
    "add": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?",
    ),
    "subtract": (
        "{name} has {a} {things} and gives away {b}. How many {things} does {name} have left?",
        "{name} has {a} {things} and loses {b}. How many {things} does {name} have left?",
    ),
}
_VALIDATION_ONE_IN = 5
_TELLINGS = 12


def generate_problems(training: bool) -> list[Problem]:
    """The training or the validation split. No sum is in both, even with its numbers swapped or in another story."""
    rng = random.Random(derive_seed("generated", training))
    problems = {}
    for operation, a, b in _sums():
        if (derive_seed(operation, min(a, b), max(a, b)) % _VALIDATION_ONE_IN > 0) != training:
            continue
        result = _OPERATIONS[operation](a, b)
        for _ in range(_TELLINGS):
            story = rng.choice(_STORIES[operation])
            question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
            problems[question] = Problem(question, str(result), difficulty=float(1 + max(a, result) // 8))
    return rng.sample(list(problems.values()), len(problems))


def _sums() -> list[tuple[str, int, int]]:
    pairs = list(itertools.product(range(2, 13), range(2, 10)))
    return [("add", a, b) for a, b in pairs] + [("subtract", a + b, b) for a, b in pairs]
