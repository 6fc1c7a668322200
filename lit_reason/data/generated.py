"""Seeded word problems of one addition, which a 135M model can learn from in minutes and with no download."""

import itertools
import random

from lit_reason.records import Problem
from lit_reason.seeds import derive_seed

_NAMES = ("Ava", "Ben", "Cara", "Dan", "Ella", "Finn", "Gina", "Hugo", "Iris", "Jack", "Lena", "Max", "Nora", "Omar")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "marbles", "pencils", "shells", "stamps", "stickers", "toys")
_VERBS = ("buys", "finds", "gets", "wins")
_STORY = "{name} has {a} {things} and {verb} {b} more. How many {things} does {name} have now?"
_VALIDATION_ONE_IN = 4
_TELLINGS = 16


def generate_problems(training: bool) -> list[Problem]:
    """The training or the validation split. No sum is in both, even with its numbers swapped or in another story."""
    rng = random.Random(derive_seed("generated", training))
    problems = {}
    for a, b in itertools.product(range(2, 12), range(2, 10)):
        if (derive_seed("sum", min(a, b), max(a, b)) % _VALIDATION_ONE_IN > 0) != training:
            continue
        for _ in range(_TELLINGS):
            name, things, verb = map(rng.choice, (_NAMES, _THINGS, _VERBS))
            question = _STORY.format(name=name, things=things, verb=verb, a=a, b=b)
            problems[question] = Problem(question, str(a + b), difficulty=float(1 + (a + b) // 10))
    return rng.sample(list(problems.values()), len(problems))
