"""Compare judging in rounds with one verdict on the whole test set: how often a saving is shown, and at what cost.

    python scripts/simulate_rounds.py

Each problem has a pass rate, three columns, and a question of random words. Both ways judge the same simulated replies,
with the code of `compress`.
"""

import itertools
import sys
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lit_reason.analysis import slices, text_slices
from lit_reason.analysis.intervals import deviate_of_loss, p_value_of_loss
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores, score
from lit_reason.analysis.verdict import DEFAULT_MARGIN, ONLY_LOOK, Look, Outcome, judge
from lit_reason.cli.parsing import call_with_flags
from lit_reason.compression.rounds import plan_rounds
from lit_reason.compression.sizes import MOST_SAMPLES, Size, judging_size, problems_needed
from lit_reason.records import EvalSample
from lit_reason.storage.evaluation import Checks, EvalSettings, Evaluation, ProblemFacts
from lit_reason.terminal import table

LARGE = Size(problems_needed(DEFAULT_MARGIN), 2)  # the test set of a large file
SMALL = Size(1200, 7)  # and of one with 3,000 problems
ACCURACY = 0.8
DISAGREEING = 0.08  # the share of replies that only one model gets right, before any loss or gain
REDRAWN = 0.05  # the share of problems whose pass rate training changes for good, up or down
BASE_TOKENS, TRAINED_TOKENS, RIVAL_TOKENS = 1000, 500, 750  # per reply
VALUES = {"half": 2, "quarter": 4, "tenth": 10}  # of each column
WORDS = ["".join(letters) for letters in itertools.product("bcdfghjklm", "aeiou", "nprstv")]
RARE_WORD = WORDS[99]  # in one question of fifty
NEVER_SHOWN = 1.5  # standard errors: a change that clears the margin by fewer is not worth judging


@cache
def problems() -> tuple[list[str], dict[str, np.ndarray]]:
    """The questions, whose words follow Zipf's law, and the columns."""
    random = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, len(WORDS) + 1)
    questions = [
        f"{n} {' '.join(random.choice(WORDS, random.integers(6, 20), p=frequencies / frequencies.sum()))}"
        for n in range(LARGE.problems)
    ]
    return questions, {name: random.integers(count, size=LARGE.problems) for name, count in VALUES.items()}


@cache
def replies(mean_tokens: int, size: Size) -> tuple[Scores, np.ndarray]:
    """A model's problems, and its reply to each in the shape [wrong or right, problems, samples]."""
    questions, columns = problems()
    facts = [ProblemFacts(str(n), {name: str(own[n]) for name, own in columns.items()}) for n in range(size.problems)]
    lengths = mean_tokens * np.random.default_rng(mean_tokens).lognormal(0, 0.5, (size.problems, MOST_SAMPLES))
    rows = [
        [
            EvalSample(n, k, n, 0, 1, questions[n], "", None, "", right, tokens, tokens, 1, False, "")
            for n in range(size.problems)
            for k, tokens in enumerate(lengths[n, : size.samples].tolist())
        ]
        for right in (False, True)
    ]
    sizes = {"sums": size.problems}
    settings = EvalSettings("", None, 0, size.samples, 1, 0.6, 0.9, 1000, False, False, True, "", 0, sizes)
    scores = score(Evaluation(settings, {"sums": rows[0]}, checks=Checks(problems={"sums": facts})))
    return scores, np.array(rows, dtype=object).reshape(2, size.problems, size.samples)


def pairs_of(grades: np.ndarray, size: Size) -> Pairs:
    """`grades` has the shape [base or trained, problems, samples]. A size takes the first of both."""
    sides = []
    for correct, tokens in zip(grades[:, : size.problems, : size.samples], (BASE_TOKENS, TRAINED_TOKENS), strict=True):
        scores, rows = replies(tokens, size)
        sides.append(replace(scores, rows=np.where(correct, rows[1], rows[0]), accuracy=correct.mean(axis=1)))
    return Pairs(*sides)


@cache
def named(part: str) -> np.ndarray:
    """Which problems have a column's first value, or a word."""
    questions, columns = problems()
    return columns[part] == 0 if part in columns else np.array([part in each.split() for each in questions])


@dataclass(frozen=True)
class World:
    rest: float  # the change in accuracy outside the part
    part: str | None = None  # a column, a word, or "hard" for the problems that are failed more often than not
    change: float = 0.0
    test: Size = LARGE

    def grades(self, random: np.random.Generator) -> np.ndarray:
        unrelated = 2 * ACCURACY * (1 - ACCURACY)  # the disagreement on a redrawn problem
        luck = (DISAGREEING - REDRAWN * unrelated) / (1 - REDRAWN)
        concentration = luck / (unrelated - luck)
        base, other = random.beta(concentration * ACCURACY, concentration * (1 - ACCURACY), (2, LARGE.problems))
        trained = np.where(random.random(LARGE.problems) < REDRAWN, other, base)
        inside = base < 0.5 if self.part == "hard" else named(self.part or "")
        for own, change in ((inside, self.change), (~inside, self.rest)):
            if change:
                room = trained[own] if change < 0 else 1 - trained[own]
                trained[own] += change * room / room.mean()
        return random.random((2, LARGE.problems, self.test.samples)) < np.stack([base, trained])[..., None]


@cache
def slice_of(part: str, size: Size) -> slices.Slice:
    """It comes first if it has lost everything."""
    grades = np.ones((2, LARGE.problems, size.samples), bool)
    grades[1, named(part)] = False
    return slices.find_slices(pairs_of(grades, size), DEFAULT_MARGIN)[0]


def is_hopeless(world: World, pairs: Pairs, size: Size, look: Look) -> bool:
    """A quick look at the overall accuracy and at the harmed slice. It spares most of the verdicts on a real loss."""
    changes, blocks = pairs.accuracy_change, np.arange(len(pairs))
    if -deviate_of_loss(changes, blocks, DEFAULT_MARGIN) < NEVER_SHOWN:
        return True
    if world.part in (None, "hard"):
        return False
    part = slice_of(world.part, size)
    p_value = p_value_of_loss(changes[part.members], blocks[part.members], DEFAULT_MARGIN)
    part = replace(part, whole=pairs, adjusted=p_value / part.weight)
    return part.may_hide_a_loss(look.progress) or part.likely_harmed


def trial(world: World, random: np.random.Generator) -> tuple[bool, bool, Size]:
    """Whether the one verdict shows a saving, whether the rounds do, and where they end."""
    grades = world.grades(random)

    def outcome(size: Size, look: Look) -> Outcome:
        pairs = pairs_of(grades, size)
        if is_hopeless(world, pairs, size, look):
            return Outcome.INCONCLUSIVE
        return judge(pairs, DEFAULT_MARGIN, look=look).outcome

    for each in plan_rounds(Size(1, 1), world.test, DEFAULT_MARGIN, DISAGREEING):
        size = Size(each.problems, each.samples)
        found = outcome(size, Look(each.shown, each.worse, size.replies / world.test.replies))
        if found is not Outcome.INCONCLUSIVE:
            break
    return outcome(world.test, ONLY_LOOK) is Outcome.SHOWN, found is Outcome.SHOWN, size


def token_share(ended: Size, test: Size) -> float:
    """Of a single test of all three models, with the fewest samples that the margin needs.

    After the rounds, a free alternative that is no match gets one reply to each problem.
    """
    single = judging_size(test.problems, DEFAULT_MARGIN, range(1, MOST_SAMPLES + 1))
    both = BASE_TOKENS + TRAINED_TOKENS
    return (ended.replies * both + ended.problems * RIVAL_TOKENS) / (single.replies * (both + RIVAL_TOKENS))


def row(world: World, trials: int, seed: int) -> list[str]:
    random = np.random.default_rng(seed)
    once, in_rounds, sizes = zip(*(trial(world, random) for _ in range(trials)), strict=True)
    cells = [f"{trials:,}", f"{np.mean(once):.1%}", f"{np.mean(in_rounds):.1%}"]
    if min(world.rest, world.change) < 0:  # `is_hopeless` hides a round that would end with "worse"
        return [*cells, "", ""]
    costs = np.mean([(size.replies / world.test.replies, token_share(size, world.test)) for size in sizes], axis=0)
    return [*cells, *(f"{share:.0%}" for share in costs)]


def once_for_each_size(function: Callable) -> Callable:
    results = {}

    def remembered(rows: Sized) -> object:
        if len(rows) not in results:
            results[len(rows)] = function(rows)
        return results[len(rows)]

    return remembered


def read_questions_once() -> None:
    """They are the same in every trial, and reading them would take most of the time."""
    slices.count_numbers = cache(slices.count_numbers)
    slices.questions_by_term = once_for_each_size(slices.questions_by_term)
    text_slices._components = once_for_each_size(text_slices._components)


# Each with its trials. A loss that is seldom missed needs more of them, and they are quicker.
WORLDS = {
    "nothing is lost": (World(0), 100),
    f"nothing is lost, on {SMALL}": (World(0, test=SMALL), 100),
    "all lose 1 point": (World(-0.01), 100),
    "all lose 2 points": (World(-0.02), 1000),
    "a half loses 4, the rest gains 5": (World(0.05, "half", -0.04), 1000),
    "a quarter loses 3, the rest gains 2": (World(0.02, "quarter", -0.03), 100),
    "a quarter loses 4, the rest gains 2": (World(0.02, "quarter", -0.04), 200),
    "a quarter loses 5, the rest gains 2": (World(0.02, "quarter", -0.05), 1000),
    f"that quarter again, on {SMALL}": (World(0.02, "quarter", -0.05, SMALL), 200),
    "a tenth loses 8, the rest gains 2": (World(0.02, "tenth", -0.08), 1000),
    "a word's fiftieth loses 20, the rest gains 1": (World(0.01, RARE_WORD, -0.2), 200),
    # The redrawn problems add 3.4 points to the hard fifth, and take 0.8 from the rest.
    "the hard fifth loses 6.6, the rest gains 1.2": (World(0.02, "hard", -0.1), 100),
    "the hard fifth loses 8.5, the rest gains 0.2": (World(0.01, "hard", -0.12), 200),
}


def simulate(*, seed: int = 1) -> None:
    """Print the table.

    Args:
        seed: Of the simulation.
    """
    read_questions_once()
    rows = [[name, *row(world, trials, seed)] for name, (world, trials) in WORLDS.items()]
    print(table([[f"{LARGE}", "trials", "shown by one verdict", "in rounds", "replies", "tokens"], *rows]))


if __name__ == "__main__":
    call_with_flags(simulate, sys.argv)
