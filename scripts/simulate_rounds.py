"""Compare judging in rounds with one verdict on the whole test set: how often a saving is shown, and at what cost.

    python scripts/simulate_rounds.py

Each problem has a pass rate, two columns of four values, and a question of random words. The trained model halves the
tokens. Both ways judge the same simulated replies, with the code of `compress`.
"""

import sys
from dataclasses import dataclass
from functools import cache

import numpy as np

from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores, score
from lit_reason.analysis.verdict import DEFAULT_MARGIN, ONLY_LOOK, Look, Outcome, judge, judge_pooled
from lit_reason.cli.parsing import call_with_flags
from lit_reason.compression.rounds import disagreement, plan_rounds
from lit_reason.compression.sizes import Size, problems_needed
from lit_reason.records import EvalSample
from lit_reason.storage.evaluation import Checks, EvalSettings, Evaluation, ProblemFacts
from lit_reason.terminal import table

TEST = Size(problems_needed(DEFAULT_MARGIN), 2)
VALIDATION = Size(256, 1)
ACCURACY = 0.8
DISAGREEING = 0.08  # the share of replies that only one model gets right, before any loss or gain
REDRAWN = 0.05  # the share of problems whose pass rate training changes for good, up or down
WORDS = ("add", "take", "each", "twice", "left", "more", "cost", "share", "7")
NEVER_SHOWN = 1.5  # standard errors: a change that clears the margin by fewer is not worth judging


@cache
def replies(mean_tokens: int) -> tuple[Scores, np.ndarray]:
    """A model's problems, and its reply to each in the shape [wrong or right, problems, samples]."""
    random = np.random.default_rng(0)
    questions = [f"{n} {' '.join(random.choice(WORDS, random.integers(4, 16)))}" for n in range(TEST.problems)]
    facts = [ProblemFacts(str(n), {"kind": str(n % 4), "idle": str(n // 4 % 4)}) for n in range(TEST.problems)]
    lengths = mean_tokens * np.random.default_rng(mean_tokens).lognormal(0, 0.5, (TEST.problems, TEST.samples))
    rows = [
        [
            EvalSample(n, k, n, 0, 1, question, "", None, "", right, tokens, tokens, 1, False, "")
            for n, question in enumerate(questions)
            for k, tokens in enumerate(lengths[n].tolist())
        ]
        for right in (False, True)
    ]
    sizes = {"sums": TEST.problems}
    settings = EvalSettings("", None, 0, TEST.samples, 1, 0.6, 0.9, 1000, False, False, True, "", 0, sizes)
    scores = score(Evaluation(settings, {"sums": rows[0]}, checks=Checks(problems={"sums": facts})))
    return scores, np.array(rows, dtype=object).reshape(2, *lengths.shape)


def pairs_of(grades: np.ndarray, size: Size) -> Pairs:
    """`grades` has the shape [base or trained, problems, samples]. A size takes the first of both."""
    sides = []
    for correct, (scores, rows) in zip(grades, (replies(1000), replies(500)), strict=True):
        own = np.where(correct, rows[1], rows[0])[: size.problems, : size.samples]
        sides.append(scores[np.arange(size.problems)].with_rows(own))
    return Pairs(*sides)


@dataclass(frozen=True)
class World:
    quarter: float = 0.0  # the change in accuracy on one kind of problem
    rest: float = 0.0

    def grades(self, random: np.random.Generator) -> np.ndarray:
        unrelated = 2 * ACCURACY * (1 - ACCURACY)  # the disagreement on a redrawn problem
        luck = (DISAGREEING - REDRAWN * unrelated) / (1 - REDRAWN)
        concentration = luck / (unrelated - luck)
        base, other = random.beta(concentration * ACCURACY, concentration * (1 - ACCURACY), (2, TEST.problems))
        trained = np.where(random.random(TEST.problems) < REDRAWN, other, base)
        change = np.where(np.arange(TEST.problems) % 4, self.rest, self.quarter)
        trained += change * np.where(change < 0, trained / ACCURACY, (1 - trained) / (1 - ACCURACY))
        return random.random((2, TEST.problems, TEST.samples)) < np.stack([base, trained])[..., None]


def outcome(grades: np.ndarray, size: Size, look: Look) -> Outcome:
    return judge(pairs_of(grades, size), DEFAULT_MARGIN, look=look).outcome


def pooled_outcome(grades: np.ndarray, size: Size, look: Look) -> Outcome:
    """It is quick enough to count rare errors. Its shortcuts can only add to the savings that are shown."""
    base, trained = grades[:, : size.problems, : size.samples].mean(axis=2)
    changes = trained - base
    if changes.mean() + DEFAULT_MARGIN < NEVER_SHOWN * changes.std() / np.sqrt(size.problems):
        return Outcome.INCONCLUSIVE
    return judge_pooled(pairs_of(grades, size), DEFAULT_MARGIN, look=look).outcome


def trial(world: World, random: np.random.Generator, pooled: bool) -> tuple[bool, bool, float]:
    """Whether the one verdict shows a saving, whether the rounds do, and their share of the replies."""
    verdict = pooled_outcome if pooled else outcome
    measured = disagreement(pairs_of(world.grades(random), VALIDATION))
    rounds, grades = plan_rounds(Size(1, 1), TEST, DEFAULT_MARGIN, measured), world.grades(random)
    for each in rounds:
        size = Size(each.problems, each.samples)
        if (found := verdict(grades, size, Look(each.shown, each.worse, size == TEST))) is not Outcome.INCONCLUSIVE:
            break
    return verdict(grades, TEST, ONLY_LOOK) is Outcome.SHOWN, found is Outcome.SHOWN, size.replies / TEST.replies


WITH_SLICES = {
    "nothing is lost": World(),
    "one kind loses 5 points, the others gain 2": World(quarter=-0.05, rest=0.02),
}


def all_lose(loss: float) -> World:
    return World(quarter=-loss, rest=-loss)


def simulate(*, trials: int = 100, pooled_trials: int = 1000, seed: int = 1) -> None:
    """Print the table.

    Args:
        trials: Simulated runs for each row but the last.
        pooled_trials: For the last row, in which every problem loses just the margin.
        seed: Of the simulation.
    """

    def cells(world: World, count: int, pooled: bool) -> list[str]:
        random = np.random.default_rng(seed)
        return [f"{share:.1%}" for share in np.mean([trial(world, random, pooled) for _ in range(count)], axis=0)]

    rows = [[name, *cells(world, trials, False)] for name, world in WITH_SLICES.items()]
    rows.append(["all lose half the margin", *cells(all_lose(DEFAULT_MARGIN / 2), trials, True)[:2], ""])
    rows.append(["all lose the margin", *cells(all_lose(DEFAULT_MARGIN), pooled_trials, True)[:2], ""])
    print(table([[f"{TEST}", "shown by one verdict", "in rounds", "replies in rounds"], *rows]))


if __name__ == "__main__":
    call_with_flags(simulate, sys.argv)
