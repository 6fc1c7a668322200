"""Rollouts for the report, chosen by rule so that the bad news is shown with the good."""

import numpy as np

from lit_reason.analysis.comparison import Comparison
from lit_reason.analysis.scores import Scores, score
from lit_reason.records import EvalSample
from lit_reason.storage.evaluation import Evaluation

ShownRollout = tuple[EvalSample, list[EvalSample]]  # the problem's own row, and all the rollout's rows in order


def before_and_after(comparison: Comparison) -> dict[str, list[ShownRollout]]:
    """By title, a rollout of each side."""
    pairs = comparison.pairs
    by_tokens = np.argsort(
        pairs.tuned.mean("segment_tokens") / np.maximum(pairs.base.mean("segment_tokens"), 1), kind="stable"
    )
    change = np.nan_to_num(pairs.accuracy_change)
    # title, problem, and whether each side should show a correct sample (None: what it mostly gave)
    choices: list[tuple[str, int, bool | None, bool | None]] = [
        ("A typical change in length", by_tokens[len(pairs) // 2], None, None),
        ("The largest cut in length", by_tokens[0], None, None),
    ]
    if change.min() < 0:
        choices.append((f"The largest loss of {comparison.measure}", int(change.argmin()), True, False))
    if change.max() > 0:
        choices.append((f"The largest gain in {comparison.measure}", int(change.argmax()), False, True))
    examples = {}  # by problem, so that none is shown twice
    for title, index, before, after in choices:
        sides = [(comparison.base, pairs.base, before), (comparison.tuned, pairs.tuned, after)]
        examples[index] = title, [_typical(side, scores, index, correct) for side, scores, correct in sides]
    return dict(examples.values())


def on_their_own(evaluation: Evaluation) -> dict[str, list[ShownRollout]]:
    scores = score(evaluation)
    by_tokens = np.argsort(scores.mean("segment_tokens"), kind="stable")
    titles = {by_tokens[-1]: "The longest", by_tokens[0]: "The shortest", by_tokens[len(scores) // 2]: "The median"}
    return {title: [_typical(evaluation, scores, index, None)] for index, title in reversed(titles.items())}


def _typical(evaluation: Evaluation, scores: Scores, index: int, correct: bool | None) -> ShownRollout:
    """The sample of median length among those with the wanted result, or among all if none was scored."""
    wanted = scores.accuracy[index] >= 0.5 if correct is None else correct
    samples = [row for row in scores.rows[index] if row.scored and row.correct == wanted] or list(scores.rows[index])
    focus = sorted(samples, key=lambda row: row.segment_tokens)[len(samples) // 2]
    rows = evaluation.sets[scores.set_name[index]]
    rollout = [row for row in rows if (row.prompt, row.sample) == (focus.prompt, focus.sample)]
    return focus, sorted(rollout, key=lambda row: row.position)
