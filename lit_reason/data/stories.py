"""Seeded word problems of one operation each. No two share a calculation, so no split of them retells a sum."""

import itertools
import random
from collections.abc import Iterator

from lit_reason.records import Problem
from lit_reason.seeds import derive_seed

_NAMES = ("Amy", "Carl", "Dora", "Eli", "Faye", "Greg", "Ines", "Kim", "Leo", "Maya", "Ned", "Rosa", "Sam", "Tara")
_THINGS = ("beads", "buttons", "candles", "cookies", "crayons", "lemons", "nuts", "peaches", "plums", "ribbons")
_SHAPES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} has {a} {things} and {other} has {b}. How many {things} do they have together?",
        "A jar holds {a} {things}. {name} adds {b} more. How many {things} are in the jar now?",
        "{name} read {a} pages on Monday and {b} on Tuesday. How many pages did {name} read in all?",
        "A farm has {a} cows and {b} goats. How many animals does it have in total?",
        "{a} people are on a bus, and {b} more get on. How many people are on the bus now?",
        "{name} counts {a} red cars and {b} blue cars. How many cars does {name} count in total?",
        "{name} has {a} {things} and gets {b} more from {other}. How many {things} does {name} have now?",
        "{name} ran {a} laps and {other} ran {b}. How many laps did they run together?",
        "There are {a} ducks on a pond, and {b} more arrive. How many ducks are there now?",
        "{name} scored {a} points and then {b} more. How many points did {name} score in total?",
        "A shop sold {a} {things} yesterday and {b} today. How many {things} did it sell in all?",
    ),
    "-": (
        "{name} has {a} {things} and gives {b} to {other}. How many {things} does {name} have left?",
        "{name} had {a} {things} and lost {b}. How many {things} are left?",
        "A box holds {a} {things}. {name} takes out {b}. How many {things} are left in the box?",
        "{a} birds sit on a roof, and {b} fly away. How many birds are left?",
        "{name} has ${a} and spends ${b}. How much money is left?",
        "A book has {a} pages. {name} has read {b}. How many pages are left to read?",
        "A shop had {a} {things} and sold {b}. How many {things} does it have now?",
        "{name} has {a} {things} and {other} has {b}. How many more {things} does {name} have?",
        "A rope is {a} feet long. {name} cuts off {b} feet. How many feet are left?",
        "{name} baked {a} buns, and the family ate {b}. How many buns remain?",
    ),
    "*": (
        "{name} has {a} bags with {b} {things} in each. How many {things} does {name} have in all?",
        "A ticket costs ${a}. How much do {b} tickets cost?",
        "A garden has {a} rows of {b} plants each. How many plants are there in total?",
        "{name} walks {a} miles a day. How many miles does {name} walk in {b} days?",
        "Each box holds {a} {things}. How many {things} are in {b} boxes?",
        "{name} earns ${a} an hour and works {b} hours. How much does {name} earn?",
        "A hall has {a} tables with {b} chairs at each. How many chairs are there?",
        "{name} gives {a} {things} to each of {b} friends. How many {things} is that in total?",
    ),
    "/": (
        "{b} friends share {a} {things} equally. How many {things} does each friend get?",
        "{name} divides {a} {things} equally among {b} bags. How many {things} are in each bag?",
        "{name} pays ${a} for {b} tickets. How much does each ticket cost?",
        "{a} children split into teams of {b}. How many teams are there?",
        "A box holds {b} {things}. How many boxes are needed for {a} {things}?",
        "{name} reads {b} pages a day. How many days does it take to read {a} pages?",
        "A rope of {a} feet is cut into {b} equal pieces. How long is each piece?",
        "{a} chairs stand in {b} equal rows. How many chairs are in each row?",
    ),
}


def _calculations() -> Iterator[tuple[str, int, int, int]]:
    """Each operation on each pair of numbers once, with its result. Most are sums: a 135M model fails the rest more."""
    for b, a in itertools.combinations([*range(2, 31), 35, 40, 45, 50, 60, 70], 2):
        yield "+", a, b, a + b
    for b, a in itertools.combinations([*range(2, 13), 15, 20, 25, 30, 40, 50], 2):
        yield "-", a, b, a - b
    for b, a in itertools.combinations_with_replacement([*range(2, 13), 15, 20], 2):
        yield "*", a, b, a * b
    for b, quotient in itertools.product(range(2, 11), repeat=2):
        yield "/", b * quotient, b, quotient


def story_problems() -> list[Problem]:
    """All the problems, shuffled. The difficulty is 1, plus 1 if it is no sum, plus 1 for a number above 30."""
    rng, problems = random.Random(derive_seed("stories")), []
    for operation, a, b, result in _calculations():
        if result == b:  # a reply that only repeats the question would be graded right
            continue
        difficulty = 1.0 + (operation != "+") + (max(a, result) > 30)
        name, other = rng.sample(_NAMES, 2)
        question = rng.choice(_SHAPES[operation]).format(name=name, other=other, things=rng.choice(_THINGS), a=a, b=b)
        problems.append(Problem(question, str(result), difficulty=difficulty))
    return rng.sample(problems, len(problems))
