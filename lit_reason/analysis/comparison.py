"""Two evaluations compared: the verdict, what it rests on, and what could make it mislead."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from lit_reason.analysis.choosing import unseen
from lit_reason.analysis.episodes import DEFAULT_PRICES, episode_figures, episode_rows, has_episodes, judge_episodes
from lit_reason.analysis.frontier import Point, on_frontier
from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.pairing import Pairs, Unpaired, pair
from lit_reason.analysis.scores import Scores, by_problem, score
from lit_reason.analysis.slices import Slice
from lit_reason.analysis.standing import Standing
from lit_reason.analysis.verdict import ONLY_LOOK, Look, Outcome, Verdict, covered, judge, overruled
from lit_reason.analysis.wording import (
    FREE_FLAGS,
    Table,
    amount,
    counted,
    describe_model,
    measure_of,
    money,
    percent,
    points,
    relative,
    some_of,
    strict_json,
)
from lit_reason.storage.evaluation import Evaluation, describe_changes, what_changed
from lit_reason.storage.run_folder import RunFolder
from lit_reason.terminal import one_line, table

_MODEL = ("policy", "checkpoint", "step", "sets")
# The free alternatives to training are meant to be compared.
_FAIR = FREE_FLAGS | {"answer_tokens": "budget.answer_tokens", "samples": "eval.samples", "seed": "seed_everything"}
_FLAGS = _FAIR | {name: f"eval.{name}" for name in ("temperature", "top_p", "lenient")}
_OFTEN_TRUNCATED = 0.1
_SLICES_LISTED = 8  # in the terminal
Prices = tuple[float, float]  # of a million prompt tokens, and of a million sampled ones


@dataclass(frozen=True)
class Comparison:
    base: Evaluation
    tuned: Evaluation
    pairs: Pairs
    margin: float
    verdict: Verdict
    notes: list[str]
    standing: Standing | None = None  # against the free alternatives
    prices: Prices = DEFAULT_PRICES  # at which the verdict has judged the cost of episodes

    @property
    def outcome(self) -> str:
        """`shown`, `worse` or `inconclusive`."""
        return self.verdict.outcome.name.lower()

    @property
    def measure(self) -> str:
        """`accuracy`, or `agreement` where there are no golds."""
        return measure_of(self.base.settings.task)

    @property
    def right(self) -> str:
        """What a reply that counts is called."""
        return "correct" if self.measure == "accuracy" else "agreeing"

    def as_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""
        return json.loads(comparison_json(self))

    def __str__(self) -> str:
        return comparison_text(self, None, 0)

    def __repr__(self) -> str:
        return f"Comparison({self.verdict.reasons[0]!r})"


def compare(
    base: Evaluation,
    tuned: Evaluation,
    margin: float,
    set_aside: Collection[str] = (),
    columns: Collection[str] = (),
    others: Sequence[tuple[Evaluation, Evaluation]] = (),
    look: Look = ONLY_LOOK,
    prices: Prices | None = None,
) -> Comparison:
    """`set_aside` is the half of the problems on which `tuned` was chosen, if it was.

    `columns` are more to slice by, and `others` are the same two models on test sets of other skills.
    """
    base_scores, tuned_scores = score(base), score(tuned)
    paired = pair(base_scores, tuned_scores)
    pairs = unseen(paired, set_aside) if set_aside else paired
    if not len(pairs):
        raise Unpaired("no problem is left to judge on once a run is chosen: evaluate more, or compare one run")
    verdict = judge(pairs, margin, columns, [pair(score(before), score(after)) for before, after in others], look)
    pairs = covered(pairs)
    verdict = _unless_cut_short(base, tuned, pairs, verdict, margin)
    prices = prices or DEFAULT_PRICES
    verdict = judge_episodes(verdict, pairs, margin, prices, look)
    changes = _changed_settings(base, tuned)
    old, new = base.settings.made_by, tuned.settings.made_by
    content = what_changed(old, new)
    harmless = [text for name, text in changes.items() if name in _fair(base, tuned)]
    if confounding := confounding_of(base, tuned):
        cure = "To settle it, evaluate both with the same settings."
        verdict = overruled(verdict, f"the evaluations are not comparable, because {confounding}", cure)
    notes = [f"These settings differ, which is allowed: {'; '.join(harmless)}."] if harmless else []
    measure = measure_of(base.settings.task)
    for side, evaluation, scores in (("base", base, base_scores), ("tuned", tuned, tuned_scores)):
        if len(scores) > len(paired):
            unpaired = counted(len(scores) - len(paired), "problem")
            notes.append(f"The verdict leaves out {unpaired} that only the {side} side has.")
        if scores.unscored:
            unscored = counted(scores.unscored, "unscored sample")
            notes.append(f"{measure.capitalize()} leaves out {unscored} of the {side} side.")
        if (truncated := scores.mean("truncated").mean()) > _OFTEN_TRUNCATED and not evaluation.settings.force_answer:
            notes.append(
                f"The {side} side reached its limit of {evaluation.settings.token_limit:,} tokens in "
                f"{truncated:.0%} of samples, so its {measure} and tokens hold for that limit only."
            )
    if new and not old and (drafts := _drafts(pairs.base)):
        notes.append(
            f"The first release evaluated the base, and counted {drafts:.0%} of its samples as correct although they "
            "were cut off. Evaluate it again."
        )
    if new.get("task's code") and "problems" in content:
        notes.append("The two sides' data differ. Make sure that no column that your task reads has changed.")
    largest_aligned_block = math.lcm(base.settings.problems_per_prompt, tuned.settings.problems_per_prompt)
    if pairs.bootstrap().prompts * largest_aligned_block < pairs.clusters():
        cause = "The sides grouped problems differently, or related problems tie their prompts together"
        notes.append(f"{cause}, so the intervals are wide. Give both the same seed and the same file, with no copies.")
    return Comparison(base, tuned, pairs, margin, verdict, notes, prices=prices)


def confounding_of(base: Evaluation, tuned: Evaluation) -> str:
    """The settings that make the two not comparable."""
    allowed = (*_fair(base, tuned), *_MODEL)
    return "; ".join(text for name, text in _changed_settings(base, tuned).items() if name not in allowed)


def _fair(base: Evaluation, tuned: Evaluation) -> list[str]:
    return [*_FAIR, "top_p"] if base.settings.temperature == tuned.settings.temperature == 0 else [*_FAIR]


def same_model(one: Evaluation, other: Evaluation) -> bool:
    return all(
        getattr(one.settings, name) == getattr(other.settings, name) for name in ("policy", "checkpoint", "step")
    )


def _drafts(scores: Scores) -> float:
    """Rows with no score are from the first release, which credited an answer that was only drafted before the cut."""
    return by_problem(scores.rows, lambda row: row.truncated and row.correct and row.score is None).mean()


def _unless_cut_short(base: Evaluation, tuned: Evaluation, pairs: Pairs, verdict: Verdict, margin: float) -> Verdict:
    """The verdict is inconclusive where the token limit, and not the model, decides the result."""
    drafts = _drafts(pairs.tuned)
    if verdict.outcome is Outcome.SHOWN:
        if verdict.accuracy_change.low - drafts > -margin:
            return verdict
        return overruled(
            verdict,
            f"{drafts:.0%} of the tuned side's samples were cut off at the token limit and still count as correct, "
            "though their answers may be drafts",
            "To settle it, evaluate the tuned side again with this release.",
        )
    old, new = base.settings, tuned.settings
    before, after = (side.mean("truncated").mean() for side in (pairs.base, pairs.tuned))
    lowered = same_model(base, tuned) and new.token_limit < old.token_limit
    if new.force_answer or not (lowered and after - before > margin):
        return verdict
    return overruled(
        verdict,
        f"both sides are the same model, and lowering its token limit from {old.token_limit:,} to {new.token_limit:,} "
        f"cut off {after:.0%} of its replies",
        "A reply that is cut off before its answer is wrong, so this measures the limit and not a saving. "
        "To settle it, evaluate both with the same --budget.eval_tokens.",
    )


def _changed_settings(base: Evaluation, tuned: Evaluation) -> dict[str, str]:
    """A clause for each setting that differs, with its flag and both values."""
    old, new = base.settings, tuned.settings
    content, changes = what_changed(old.made_by, new.made_by), describe_changes(old, new)
    for name, words in changes.items():
        if name == "prompt_format":
            changes[name] = _prompt_changes(base, tuned) or words
        elif name == "task's code":
            changes[name] = f"{words} has changed"
        elif name in content:  # a custom prompt or grader, with its arguments
            changes[name] = _changed(name, *(side.made_by[name] or "built-in" for side in (old, new)))
        else:
            write = repr if name == "brief_text" else str
            changes[name] = _changed(_FLAGS.get(name, name), *(write(getattr(side, name)) for side in (old, new)))
    if "tokenizer" in content and old.policy == new.policy:
        changes["tokenizer"] = f"the tokenizer or the chat template of {old.policy} has changed"
    return changes


def _changed(flag: str, old: str, new: str) -> str:
    return f"--{flag} changed from {old} to {new}"


def _prompt_changes(base: Evaluation, tuned: Evaluation) -> str:
    """An evaluation has only a fingerprint of the prompt's wording, but its run's config.yaml has the values."""
    try:
        runs = [RunFolder(side.folder.resolve().parents[1]) for side in (base, tuned)]
        old, new = (yaml.safe_load(run.config.read_bytes())["prompt"]["init_args"] for run in runs)
        names = [name for name in ("template", "instruction", "example") if old[name] != new[name]]
    except (OSError, LookupError, TypeError, yaml.YAMLError):
        return ""
    return "; ".join(_changed(f"prompt.{name}", repr(old[name]), repr(new[name])) for name in names)


def comparison_json(comparison: Comparison, prices: Prices | None = None, shown: Sequence[Point] = ()) -> str:
    pairs, verdict = comparison.pairs, comparison.verdict
    record = {"verdict": comparison.outcome, "reasons": verdict.reasons, "notes": comparison.notes}
    record["measure"] = comparison.measure
    sizes = {"distinct_problems": pairs.clusters(), "problems_needed": verdict.problems_needed}
    scope = {"coverage": verdict.coverage, "doubts": verdict.doubts, "not_checked": verdict.not_checked}
    scope["unscored_traffic"] = verdict.unscored_traffic
    scope["slices"] = list(map(_slice_record, verdict.slices))
    listed = [{"name": each.name, "accuracy": each.accuracy, "tokens_per_problem": each.tokens} for each in shown]
    others: dict[str, Any] = {"free_alternative": comparison.standing, "points": listed}
    others["frontier"] = [each.name for each in on_frontier(shown)]
    figures = _figures(comparison, prices)
    return strict_json({**record, "margin": comparison.margin, **sizes, **figures, **scope, **others})


def _slice_record(part: Slice) -> dict[str, Any]:
    return {
        "name": part.name,
        "problems": len(part.members),
        "accuracy_change": part.accuracy_change,
        "state": part.state,
        "examples": part.examples if part.harmed else [],
    }


def comparison_text(comparison: Comparison, prices: Prices | None, listed: int, public: bool = False) -> str:
    """A `public` text quotes no question, and names no slice but a set."""
    sides = {"base": comparison.base, "tuned": comparison.tuned}
    heading = [f"{side:<7}{one_line(f'{describe_model(e.settings)} ({e.folder})')}" for side, e in sides.items()]
    blocks = ["\n".join([*heading, describe_pairs(comparison)]), *map(table, comparison_tables(comparison, prices))]
    worse = got_worse(comparison)
    lines = [describe_movement(comparison.pairs)]
    for where, before, after, question in worse[1 : listed + 1]:
        lines.append(f"  {one_line(where)}: {before} -> {after}  {one_line(question, 80)}")
    if 0 < listed < len(worse) - 1:
        lines.append(f"  ... --worse={len(worse) - 1} shows them all")
    blocks += ["\n".join(lines), "\n".join(map(one_line, comparison.notes))]
    return "\n\n".join(filter(None, [*blocks, verdict_text(comparison.verdict, public)]))


def verdict_text(verdict: Verdict, public: bool = False) -> str:
    """The slices that did worst, what the verdict leaves open, and its reasons."""
    listed = worst_first(verdict.slices)[:_SLICES_LISTED]
    blocks = [table(slices_table(listed))] if listed and not public else []
    reasons = [one_line(_without_names(each, verdict.slices) if public else each) for each in verdict.reasons]
    if verdict.slices and verdict.slices[0].harmed and not public:
        first = verdict.slices[0]
        reasons += [f"Problems that got worse there ({one_line(first.name)}):"]
        reasons += [f"  {one_line(question, 110)}" for question in first.examples]
    return "\n\n".join([*blocks, "\n".join(map(one_line, describe_scope(verdict, public))), "\n".join(reasons)])


def _without_names(reason: str, slices: Sequence[Slice]) -> str:
    """A slice's name may quote a cell, a gold or a word of the user's data. One name may hold another."""
    for name in sorted((each.name for each in slices if each.kind != "set"), key=len, reverse=True):
        reason = reason.replace(name, "[name withheld]")
    return reason


def worst_first(slices: Sequence[Slice]) -> list[Slice]:
    unharmed = sorted((each for each in slices if not each.harmed), key=lambda each: each.accuracy_change.value)
    return [*(each for each in slices if each.harmed), *unharmed]


def slices_table(slices: Sequence[Slice]) -> Table:
    rows = [[each.name, f"{len(each.members):,}", points(each.accuracy_change), each.state] for each in slices]
    measure = measure_of(", ".join(each.whole.base.evaluation.settings.task for each in slices))
    return [["slice", "problems", f"change in {measure}", "state"], *rows]


def describe_scope(verdict: Verdict, public: bool = False) -> list[str]:
    states = Counter(each.state for each in verdict.slices)
    lines = []
    if verdict.slices:
        lines.append(
            f"Of {counted(len(verdict.slices), 'slice')}, {states['harmed']:,} lost more than the margin, "
            f"{states['held']:,} held, and {states['unresolved']:,} had too few problems to tell."
        )
    if states["unresolved"] and not public:
        names = [each.name for each in worst_first(verdict.slices) if each.state == "unresolved"]
        lines.append(f"Too small to tell: {some_of(names, _SLICES_LISTED)}.")
    return [*lines, f"Not checked: {'; '.join(verdict.not_checked)}."]


def describe_pairs(comparison: Comparison) -> str:
    pairs, task = comparison.pairs, one_line(comparison.tuned.settings.task)
    blocks = pairs.bootstrap().prompts
    resampled = f", resampled in {counted(blocks, 'block')} of whole prompts" if blocks < len(pairs) else ""
    return f"{counted(len(pairs), 'paired problem')}{resampled}; task {task}; 95% intervals"


def describe_movement(pairs: Pairs) -> str:
    change = pairs.accuracy_change
    return f"{counted(int((change < 0).sum()), 'problem')} got worse and {(change > 0).sum():,} got better."


def comparison_tables(
    comparison: Comparison, prices: Prices | None = None, names: tuple[str, str] = ("base", "tuned")
) -> list[Table]:
    figures = _figures(comparison, prices)

    def row(title: str, name: str, write: Callable[[Estimate], str], change: str | None = None) -> list[str]:
        base, tuned = figures["base"][name], figures["tuned"][name]
        return [title, write(base), write(tuned), change or _plain_change(base, tuned)]

    overall = [
        ["", *names, "change"],
        row(comparison.measure, "accuracy", percent, points(figures["accuracy_change"])),
        row("tokens per problem", "tokens_per_problem", amount, relative(figures["token_ratio"])),
        row(f"tokens per {comparison.right} answer", "tokens_per_correct", amount),
        row("truncated", "truncated", percent, points(figures["truncated_change"])),
    ]
    if "episodes" in figures:
        overall += episode_rows(figures["episodes"])
    elif prices:
        overall += [row(f"cost of 1,000 {comparison.right}", "cost_of_1000_correct", money)]
    by_set = [["set", "problems", f"change in {comparison.measure}", "change in tokens"]]
    for name, part in figures["sets"].items():
        by_set.append([name, f"{part['problems']:,}", points(part["accuracy_change"]), relative(part["token_ratio"])])
    return [overall, by_set] if len(by_set) > 2 else [overall]


def _figures(comparison: Comparison, prices: Prices | None) -> dict[str, Any]:
    pairs = comparison.pairs
    figures = _changes(pairs)
    if has_episodes(pairs):
        figures["episodes"] = episode_figures(pairs, comparison.prices)
    for side, evaluation, scores in (("base", comparison.base, pairs.base), ("tuned", comparison.tuned, pairs.tuned)):
        own = scores.bootstrap()
        accuracy = np.where(np.isnan(pairs.accuracy_change), np.nan, scores.accuracy)  # of the same problems on both
        figures[side] = {
            "folder": str(evaluation.folder),
            "model": describe_model(evaluation.settings),
            "task": evaluation.settings.task,
            "unscored": scores.unscored,
            "accuracy": own.share(accuracy),
            "tokens_per_problem": own.ratio(scores.tokens),
            "tokens_per_correct": own.ratio(scores.tokens, accuracy),
            "truncated": own.share(scores.mean("truncated")),
        }
        if prices:
            of_1000 = np.dot(prices, [scores.mean("prompt_tokens"), scores.tokens]) / 1000
            figures[side]["cost_of_1000_correct"] = own.ratio(of_1000, accuracy)
    return figures | {"sets": {name: _changes(part) for name, part in pairs.by_set().items()}}


def _changes(pairs: Pairs) -> dict[str, Any]:
    accuracy, tokens = pairs.changes()
    truncated = pairs.tuned.mean("truncated") - pairs.base.mean("truncated")
    return {
        "problems": len(pairs),
        "accuracy_change": accuracy,
        "token_ratio": tokens,
        "truncated_change": pairs.bootstrap().share_change(truncated),
    }


def got_worse(comparison: Comparison) -> Table:
    """The problems that lost accuracy, the largest loss first."""
    pairs = comparison.pairs
    change = pairs.accuracy_change
    rows = [["problem", f"{comparison.right} before", f"{comparison.right} after", "question"]]
    for index in np.argsort(change, kind="stable")[: (change < 0).sum()]:
        grades = [[row.correct for row in side.rows[index] if row.scored] for side in (pairs.base, pairs.tuned)]
        counts = [f"{sum(correct)}/{len(correct)}" for correct in grades]
        row = pairs.tuned.rows[index, 0]
        rows.append([f"{pairs.tuned.set_name[index]} #{row.problem}", *counts, row.asked])
    return rows


def _plain_change(base: Estimate, tuned: Estimate) -> str:
    return f"{tuned.value / base.value - 1:+z.1%}" if 0 < base.value < math.inf > tuned.value else "n/a"
