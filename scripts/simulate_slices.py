"""Measure how often a slice is called harmed, or likely harmed: when none lost anything, and when a quarter did.

    python scripts/simulate_slices.py QUESTIONS.jsonl --column=file --value=multiarith

The questions are real, and the outcomes are simulated. Each problem has a pass rate, and each evaluation has some
columns of four values that mean nothing. The harmed quarter is drawn from the questions that have the value.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import score
from lit_reason.analysis.slices import find_slices
from lit_reason.cli.parsing import call_with_flags
from lit_reason.records import EvalSample
from lit_reason.storage.evaluation import Checks, EvalSettings, Evaluation, ProblemFacts
from lit_reason.terminal import table


@dataclass(frozen=True)
class World:
    problems: int = 400
    samples: int = 4
    loss: float = 0.0  # on a quarter of the problems
    gain: float = 0.0  # on the others
    column: bool = False  # whether a column marks the quarter
    idle_columns: int = 5
    margin: float = 0.02
    cluster_size: int = 1  # related problems share their luck

    def draw(self, random: np.random.Generator, marked: list[str], others: list[str]) -> Pairs:
        quarter = self.problems // 4
        questions = [marked[index] for index in random.choice(len(marked), quarter, replace=False)]
        questions += [others[index] for index in random.choice(len(others), self.problems - quarter, replace=False)]
        in_quarter = np.arange(self.problems) < quarter
        base = random.beta(2, 2, self.problems)  # with a mean of one half
        tuned = np.where(in_quarter, base * (1 - 2 * self.loss), base + (1 - base) * 2 * self.gain)
        facts = []
        for index, values in enumerate(random.integers(4, size=(self.problems, self.idle_columns))):
            columns: dict[str, str | float] = {f"idle {n}": str(value) for n, value in enumerate(values)}
            columns |= {"quarter": str(in_quarter[index])} if self.column else {}
            facts.append(ProblemFacts(str(index // self.cluster_size), columns))
        sides = (self._evaluate(random, questions, rates, facts) for rates in (base, tuned))
        return Pairs(*map(score, sides))

    def _evaluate(
        self, random: np.random.Generator, questions: list[str], rates: np.ndarray, facts: list[ProblemFacts]
    ) -> Evaluation:
        luck = random.random((self.problems, self.samples))[np.arange(self.problems) // self.cluster_size]
        correct = (luck < rates[:, None]).tolist()
        lengths = (100 * np.exp(luck + 0.3 * random.normal(size=luck.shape))).tolist()  # wrong replies are longer
        rows = [
            EvalSample(n, k, n, 0, 1, question, "", None, "", right, tokens, tokens, 1, False, "")
            for n, question in enumerate(questions)
            for k, (right, tokens) in enumerate(zip(correct[n], lengths[n], strict=True))
        ]
        sizes = {"sums": self.problems}
        settings = EvalSettings("", None, 0, self.samples, 1, 0.6, 0.9, 1000, False, False, True, "", 0, sizes)
        return Evaluation(settings, {"sums": rows}, checks=Checks(problems={"sums": facts}))


NO_LOSS = {
    "400 x 4": World(),
    "400 x 1": World(samples=1),
    "400 x 4, in clusters of 5": World(cluster_size=5),
    "400 x 4, margin 0": World(margin=0),
    "200 x 4, no columns": World(200, idle_columns=0),
}
LOSS = {
    "400 x 4, 20 points lost": World(loss=0.2, gain=0.1),
    "400 x 4, 10 points lost": World(loss=0.1, gain=0.1),
    "200 x 4, 17.5 points lost, no idle columns": World(200, loss=0.175, gain=0.14, idle_columns=0),
}


def alarm_rates(world: World, marked: list[str], others: list[str], trials: int, seed: int) -> tuple[float, float]:
    """How often some slice is harmed, and how often some slice is at least likely harmed, which withholds a saving."""
    random = np.random.default_rng(seed)
    harmed = likely = 0
    for _ in range(trials):
        slices = find_slices(world.draw(random, marked, others), world.margin)
        harmed += any(each.harmed for each in slices)
        likely += any(each.likely_harmed for each in slices)
    return harmed / trials, likely / trials


def simulate(questions: str, *, column: str, value: str, trials: int = 200, seed: int = 1) -> None:
    """Print both tables.

    Args:
        questions: A JSON Lines file with a `question` in each row.
        column: The column that tells kinds of question apart.
        value: Its value for the kind that is harmed.
        trials: Simulated pairs of evaluations for each cell.
        seed: Of the simulation.
    """
    rows = [json.loads(line) for line in Path(questions).read_text(encoding="utf-8").splitlines()]
    marked = [row["question"] for row in rows if row[column] == value]
    others = [row["question"] for row in rows if row[column] != value]

    def cells(world: World) -> list[str]:
        return [f"{rate:.1%}" for rate in alarm_rates(world, marked, others, trials, seed)]

    alarms = [[name, *cells(world)] for name, world in NO_LOSS.items()]
    print(table([["no loss", "harmed", "withheld"], *alarms]), end="\n\n", flush=True)
    found = [[name, *cells(replace(world, column=True)), *cells(world)] for name, world in LOSS.items()]
    header = ["a quarter is harmed", "with a column: harmed", "withheld", "from the text: harmed", "withheld"]
    print(table([header, *found]))


if __name__ == "__main__":
    call_with_flags(simulate, sys.argv)
