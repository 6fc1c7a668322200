"""What the evaluations in a `compress` folder show, as its closing text, its report and its verdict.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_reason.analysis.comparison import (
    Comparison,
    compare,
    comparison_json,
    comparison_tables,
    describe_pairs,
    verdict_text,
)
from lit_reason.analysis.cost import Prices
from lit_reason.analysis.episodes import token_prices
from lit_reason.analysis.folders import both_models, judged_strength, rank_compressed, training_notes
from lit_reason.analysis.frontier import Point, shared_points
from lit_reason.analysis.names import START, TRAINED, plain_name, plainly
from lit_reason.analysis.report_decision import write_decision
from lit_reason.analysis.report_tiles import Bill, read_bill
from lit_reason.analysis.runs import read_baselines
from lit_reason.analysis.scores import score
from lit_reason.analysis.standing import DOES_AS_WELL
from lit_reason.analysis.verdict import MOST_LEFT_OUT
from lit_reason.analysis.wording import Table
from lit_reason.compression.rival import against_rival, untested_rival, why_no_rival
from lit_reason.errors import UserError, require
from lit_reason.storage.evaluation import Evaluation, evaluation_folders, read_settings
from lit_reason.terminal import one_line, table


def require_showable(base: Evaluation) -> None:
    """Refuse to train where the starting model's evaluation already rules out any verdict of "shown"."""
    if base.doubts:
        raise UserError(f"no saving could be shown, so nothing is trained. {one_line(' '.join(base.doubts))}")
    scores = score(base)
    useless = np.array([bool(facts.fault) for facts in scores.facts]) | (scores.scored == 0)
    left_out = scores.bootstrap().share(useless.astype(float))
    require(
        left_out.low <= MOST_LEFT_OUT,
        f"no saving could be shown, so nothing is trained. On {left_out.value:.0%} of the validation set, such as "
        f"{one_line(scores.rows[useless.argmax(), 0].question, 60)!r}, no reply can pass, or none can fail: correct "
        "--task or the golds of such problems, or remove them",
    )


@dataclass(frozen=True)
class Findings:
    folder: Path
    result: Comparison
    points: list[Point]  # on the test set: the starting model, the rival if there is one, and the trained model
    tried: list[Point]  # the free alternatives, on the validation set
    free: str  # how the trained model stands against them
    second: Comparison | None  # on --data.test
    training: list[str]  # how it ended, and what was judged
    judged: bool  # if not, `result` and `points` are those of the validation set
    bill: Bill

    @property
    def _headline(self) -> list[str]:
        standing = self.result.standing
        return [self.free] if standing and standing.standing in DOES_AS_WELL else []

    def text(self) -> str:
        where = "test" if self.judged else "validation"
        figures = [f"On the {where} set: {describe_pairs(self.result)}", *map(table, _tables(self.result))]
        notes = [*map(one_line, self.result.notes), *([] if self._headline else [self.free])]
        second = [part if isinstance(part, str) else table(part) for part in self._second_set()]
        blocks = [self._headline, figures, notes, second, [verdict_text(self.result.verdict)]]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def record(self) -> dict[str, Any]:
        record = json.loads(comparison_json(self.result, None, self.points))
        record["reasons"].append(self.free)
        second = self.second.as_dict() if self.second else {}
        # Only its figures, with no verdict that a script could take for the run's.
        kept = ("notes", "distinct_problems", "problems", "accuracy_change", "token_ratio", "truncated_change")
        test = {key: second[key] for key in (*kept, "base", "tuned", "sets")} if second else None
        return record | {
            "step": self.result.tuned.settings.step,
            "strength": judged_strength(self.folder),
            "test": test,
        }

    def write_report(self, output: Path) -> Path:
        return write_decision(
            self.folder,
            output,
            self.result,
            second=self.second,
            tried=self.tried,
            free=self.free,
            training=self.training,
            judged=self.judged,
            bill=self.bill,
        )

    def _second_set(self) -> list[str | Table]:
        if not self.second:
            return []
        heading = f"On --data.test, where each set is a slice of the verdict: {describe_pairs(self.second)}"
        return [heading, *_tables(self.second), *map(one_line, self.second.notes)]


def read_findings(
    folder: Path,
    margin: float | None,
    columns: Sequence[str] = (),
    training: list[str] | None = None,
    prices: Prices | None = None,
) -> Findings:
    """Without `training`, those notes are taken from the stored verdict. `prices` win over the run's."""
    bill = read_bill(folder, prices or Prices())
    ranking = rank_compressed(folder, margin, columns, token_prices(bill.prices))
    result = ranking.comparison
    training = training_notes(folder, result) if training is None else training
    result.notes.extend(training)
    free = read_baselines(folder / "free")
    tried = shared_points(free, {})
    judged = judged_strength(folder) is not None
    standing = (None if judged else untested_rival(free, result.margin)) or why_no_rival(*plainly(tried))
    if result.standing:
        base, rival, trained = plainly(ranking.points)
        standing = against_rival(base, rival, trained, result.margin)
    # A missing alternative flatters training.
    if begun := [each for each in evaluation_folders(folder / "free", ["baselines/*"]) if each.name not in free]:
        names = (plain_name(read_settings(each), free["base"].settings) or each.name for each in begun)
        standing += f" Too costly to measure (see --baselines.allowance): {'; '.join(names)}."
    second = compare(*both_models(folder / "test"), result.margin) if (folder / "test" / "base").is_dir() else None
    return Findings(folder, result, ranking.points, tried, standing, second, training, judged, bill)


def _tables(result: Comparison) -> list[Table]:
    return comparison_tables(result, names=(START, TRAINED))
