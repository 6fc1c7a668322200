"""Parts of the problems, each tested for a loss that the pooled accuracy would hide."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from statistics import NormalDist
from typing import Literal

import numpy as np

from lit_reason.analysis.intervals import MIN_PROMPTS, Estimate, deviate_of_loss, p_value_of_loss
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import by_problem, levels
from lit_reason.analysis.text_slices import count_numbers, predicted_ranks, questions_by_term
from lit_reason.analysis.wording import is_maths
from lit_reason.errors import require
from lit_reason.terminal import one_line

FALSE_ALARMS = 0.05  # the most that any slice at all is called harmed, when none is
# The same for "likely harmed", if every slice lost just the margin. Where none lost anything, it is far rarer.
_LIKELY_ALARMS = 0.2
_SUSPECT_ALARMS = 0.5  # for choices that a later test will judge
# The same for a test in rounds. Its last round withholds a little more, to make up for what the others let through.
_ALARMS_IN_ROUNDS = 0.3
_SURE = NormalDist().inv_cdf(0.95)  # that the whole test would pass a slice, for a round to end judging
Kind = Literal["set", "column", "measured", "word", "predicted"]
# Each kind's part of the false alarms, so that lengths and words do not drown the user's own sets and columns.
_WEIGHTS: dict[Kind, float] = {"set": 0.3, "column": 0.5, "measured": 0.12, "word": 0.08, "predicted": 0.3}
_PREDICTED_SHARES = (0.2, 0.05)
_FEWEST_PREDICTED = 50  # problems, for any share but the first
_FEWEST_WITH_WORD = 10  # fewer could not show a loss among so many words
_MOST_VALUES = 100  # of a column
_MOST_NUMBERS = 20  # more distinct numbers are a measurement, and no categories
_FEWEST_PER_VALUE = 3  # problems, on average
_COLLAPSE = 0.9  # the share of its right answers that luck rarely takes from a slice
_STEEP_FALL = 0.5  # in accuracy, which is as rare where most answers were right
_FEWEST_COLLAPSED = 4  # problems
_EXAMPLES = 3
Members = Iterable[tuple[str, np.ndarray]]  # names, each with the indices of its problems


@dataclass(frozen=True)
class Slice:
    name: str
    kind: Kind
    whole: Pairs
    members: np.ndarray  # indices in `whole`
    margin: float
    p_value: float  # against a loss of at most the margin
    adjusted: float = 1.0  # the p-value, allowing for all the slices that were tested
    harmed: bool = False
    weight: float = 1.0  # its share of the false alarms

    @cached_property
    def pairs(self) -> Pairs:
        return self.whole[self.members]

    @cached_property
    def accuracy_change(self) -> Estimate:
        return self.pairs.bootstrap().share_change(self.pairs.accuracy_change)

    @cached_property
    def state(self) -> Literal["harmed", "held", "unresolved"]:
        """It has held by the rule of the pooled verdict."""
        if self.harmed:
            return "harmed"
        if not self.accuracy_change.low > -self.margin:
            return "unresolved"
        lowest = self.pairs.bootstrap().worst_share_change(self.pairs.worst_accuracy_change)
        return "held" if lowest > -self.margin else "unresolved"

    @property
    def likely_harmed(self) -> bool:
        """It takes less evidence to withhold a saving than to call a slice harmed."""
        return self.adjusted <= _LIKELY_ALARMS or self._has_collapsed

    @property
    def is_suspect(self) -> bool:
        return self.adjusted <= _SUSPECT_ALARMS or self._has_collapsed

    def may_hide_a_loss(self, progress: float | None) -> bool:
        """Whether the whole test might well find it likely harmed, given this share of the replies.

        This is stochastic curtailment. If the whole test's deviate were just at its limit, then whatever the true
        change, this one would be normal with the mean `limit * sqrt(progress)` and the variance `1 - progress`.
        """
        if progress is None or len(self.members) == len(self.whole):  # another test set is whole from the start
            return False
        limit = NormalDist().inv_cdf(1 - _ALARMS_IN_ROUNDS * self.weight)
        deviate = deviate_of_loss(self.pairs.accuracy_change, self.pairs.blocks(), self.margin)
        return deviate > limit * math.sqrt(progress) - _SURE * math.sqrt(1 - progress)

    @property
    def _has_collapsed(self) -> bool:
        """A handful of problems can never pass the correction, even if all of them are lost."""
        lost = -self.pairs.accuracy_change.sum()
        if lost < _COLLAPSE * _FEWEST_COLLAPSED:
            return False
        if lost > max(_STEEP_FALL, self.margin) * len(self.members):
            return bool(self.accuracy_change.high < 0)
        return bool(lost >= _COLLAPSE * self.pairs.base.accuracy.sum() and self.accuracy_change.high < -self.margin)

    @property
    def growth_needed(self) -> float:
        """How many times its problems would show the measured loss, four times in five. At least twice."""
        if not 0 < self.p_value < self.adjusted <= _LIKELY_ALARMS:
            return 2.0
        reached, wanted, power = map(
            NormalDist().inv_cdf, (self.p_value, FALSE_ALARMS * self.p_value / self.adjusted, 0.2)
        )
        return max(((wanted + power) / reached) ** 2, 2.0)

    @property
    def examples(self) -> list[str]:
        """The questions that lost most."""
        change = self.pairs.accuracy_change
        worst = np.argsort(change, kind="stable")[:_EXAMPLES]
        return [self.pairs.base.rows[index, 0].asked for index in worst if change[index] < 0]


def find_slices(
    pairs: Pairs,
    margin: float,
    named: Collection[str] = (),
    others: Sequence[Pairs] = (),
    errors: float = 1.0,
    progress: float | None = None,
) -> list[Slice]:
    """The harmed ones come first. `named` are columns, and `others` are test sets that are not among `pairs`.

    `errors` is the share of the false alarms that this test may take. `progress` is as in `Look`.
    """
    stored_names = {*pairs.base.evaluation.checks.slices, *pairs.tuned.evaluation.checks.slices}
    held = {name for own in _columns(pairs) for name in own}
    for name in named:
        require(
            name in held | stored_names,
            f"the evaluations hold no column {name!r} (they hold: {one_line(', '.join(sorted(held)), 200) or 'none'}"
            "): correct --slices, or evaluate again with it",
        )
    named = {*named, *stored_names}
    pairs = _scored(pairs)
    found = _slices(pairs, margin, "set", _sets(pairs))
    if len(pairs):
        shapes = list(_by_shape(pairs))
        found += _slices(pairs, margin, "column", [*_by_gold(pairs), *_by_column(pairs, named)])
        found += _slices(pairs, margin, "measured", shapes)
        found += _by_text(pairs, margin, [members for _, members in shapes])
    # One set of problems is one test, whatever names it has.
    distinct: dict[bytes, Slice] = {}
    for each in found:
        if len(each.members) < len(pairs):
            distinct.setdefault(each.members.tobytes(), each)
    found = [*distinct.values(), *_by_base(pairs, margin)]
    for other in map(_scored, others):
        found += _slices(other, margin, "set", _sets(other))
    return _worth_showing(_with_holm(found, errors * FALSE_ALARMS), progress)


def has_other_samples(pairs: Pairs) -> bool:
    """Whether the base can be measured on other samples than those that it is compared on."""
    return pairs.base.samples > 1 and pairs.base.evaluation.settings.temperature > 0


def _scored(pairs: Pairs) -> Pairs:
    return pairs[~np.isnan(pairs.accuracy_change)]


def _slices(pairs: Pairs, margin: float, kind: Kind, named: Members) -> list[Slice]:
    changes, blocks = pairs.accuracy_change, pairs.blocks()
    return [
        Slice(name, kind, pairs, members, margin, p_value_of_loss(changes[members], blocks[members], margin))
        for name, members in named
        if len(members)
    ]


def _with_holm(found: list[Slice], level: float) -> list[Slice]:
    """Holm's correction, with weights. A slice that is too small to test takes no part of the false alarms."""
    tested = [each for each in found if len(each.members) >= MIN_PROMPTS]
    counts = Counter(each.kind for each in tested)
    total = sum(_WEIGHTS[kind] for kind in counts) or 1
    weights = {each.kind: _WEIGHTS[each.kind] / total / (counts[each.kind] or len(found)) for each in found}
    remaining = 1.0
    highest = 0.0
    corrected = {}
    for each in sorted(tested, key=lambda each: each.p_value / weights[each.kind]):
        highest = min(max(highest, each.p_value * remaining / weights[each.kind]), 1.0)
        corrected[id(each)] = replace(each, adjusted=highest, harmed=highest <= level)
        remaining -= weights[each.kind]
    return [replace(corrected.get(id(each), each), weight=weights[each.kind]) for each in found]


def _worth_showing(found: list[Slice], progress: float | None) -> list[Slice]:
    """The worst of many words always looks bad, so a word is shown only if it withholds a saving, and then only one."""
    words = sorted((each for each in found if each.kind == "word"), key=lambda each: each.p_value)
    telling = (each for each in words if each.adjusted <= _LIKELY_ALARMS or each.may_hide_a_loss(progress))
    shown = [*(each for each in found if each.kind != "word"), *islice(telling, 1)]
    harmed = sorted((each for each in shown if each.harmed), key=telling_first)
    return [*harmed, *(each for each in shown if not each.harmed)]


def telling_first(part: Slice) -> tuple[bool, float]:
    """A key to sort by. A slice that a column names tells the user more than one that was found in the text."""
    return part.kind in ("word", "predicted"), part.p_value


def _sets(pairs: Pairs) -> Members:
    for name in dict.fromkeys(pairs.base.set_name):
        yield f"set {name}", np.flatnonzero(pairs.base.set_name == name)


def _by_gold(pairs: Pairs) -> Members:
    """Classes and stated difficulties. Each set has its own."""
    sets = dict(_sets(pairs))
    sums = is_maths(pairs.base.evaluation.settings.task)
    for name, members in sets.items():
        where = f" in {name}" if len(sets) > 1 else ""
        golds = [row.gold.strip() or None for row in pairs.base.rows[members, 0]]
        are_labels = not sums and _as_numbers(golds) is None
        for gold, own in _categories(golds, _MOST_NUMBERS if sums else _MOST_VALUES, are_labels):
            yield f"gold = {gold}{where}", members[own]
        for level, own in levels(pairs.base.difficulty[members]).items():
            yield f"difficulty {level}{where}", members[own]


def _columns(pairs: Pairs) -> list[dict[str, str | float]]:
    """An older evaluation has none, so the other side's serve."""
    return [tuned.columns | base.columns for base, tuned in zip(pairs.base.facts, pairs.tuned.facts, strict=True)]


def _by_column(pairs: Pairs, named: Collection[str]) -> Members:
    rows = _columns(pairs)
    for name in sorted({name for row in rows for name in row}, key=lambda name: (name not in named, name)):
        cells = [row.get(name) for row in rows]
        numbers = _as_numbers(cells)
        if name in named and numbers is not None and len(set(cells)) > _MOST_NUMBERS:
            yield from ((f"{name} {level}", np.flatnonzero(own)) for level, own in levels(numbers).items())
        else:
            most = _MOST_VALUES if numbers is None else _MOST_NUMBERS
            yield from ((f"{name} = {value}", own) for value, own in _categories(cells, most, name in named))


def _as_numbers(cells: Sequence[str | float | None]) -> np.ndarray | None:
    with suppress(ValueError):
        return np.array([np.nan if cell is None else float(cell) for cell in cells])
    return None


def _categories(cells: Sequence[str | float | None], most: int, wanted: bool) -> Members:
    """Each value's problems, if there are few values. Of many `wanted` values, those with enough problems to test."""
    texts = np.array([f"{cell:.12g}" if isinstance(cell, float) else cell for cell in cells], dtype=object)
    counts = Counter(text for text in texts if text is not None)
    are_few = len(counts) <= min(most, counts.total() / _FEWEST_PER_VALUE)
    for value, count in counts.most_common():
        if are_few or (wanted and count >= MIN_PROMPTS):
            yield one_line(value, 60), np.flatnonzero(texts == value)


def _by_shape(pairs: Pairs) -> Members:
    rows = pairs.base.rows[:, 0]
    lengths = np.array([len(row.context) + len(row.asked) for row in rows], dtype=float)
    for level, own in levels(lengths, parts=4, most=4).items():
        yield f"questions of {level} characters", np.flatnonzero(own)
    numbers = np.array([count_numbers(row.asked) for row in rows], dtype=float)
    for level, own in levels(numbers, parts=10, most=4).items():
        yield f"questions with {level} {'number' if level == '1' else 'numbers'}", np.flatnonzero(own)


def _by_text(pairs: Pairs, margin: float, shapes: list[np.ndarray]) -> list[Slice]:
    """A single word can mark a slice, and so can many words of which none stands out."""
    rows = pairs.base.rows[:, 0].tolist()
    if not (terms := questions_by_term(rows)):
        return []
    ranks = predicted_ranks(rows, shapes, list(terms.values()), pairs.accuracy_change, pairs.blocks())
    widest, *narrower = _PREDICTED_SHARES
    shares = [widest, *(share for share in narrower if share * len(rows) >= _FEWEST_PREDICTED)]
    predicted = (
        (f"the {share:.0%} of questions whose text predicts the worst change", np.flatnonzero(ranks < share))
        for share in shares
    )
    words = {term: own for term, own in terms.items() if " " not in term and term != "0"}
    single = ((f"questions with {word!r}", own) for word, own in words.items() if len(own) >= _FEWEST_WITH_WORD)
    return [*_slices(pairs, margin, "predicted", predicted), *_slices(pairs, margin, "word", single)]


def _by_base(pairs: Pairs, margin: float) -> list[Slice]:
    """Half of the base's samples sort the problems and the rest are compared, or luck would look like a loss.

    The tuned side's samples of the same numbers are left out too, as they have the same seeds and so share that luck.
    """
    if not (len(pairs) and has_other_samples(pairs)):
        return []
    kept = (pairs.base.samples + 1) // 2
    sorting = pairs.base.rows[:, kept:]
    sides = (pairs.base, pairs.tuned)
    compared = Pairs(*(side.with_rows(np.delete(side.rows, slice(kept, pairs.base.samples), 1)) for side in sides))
    known = ~np.isnan(compared.accuracy_change)
    solved = by_problem(sorting[known], lambda row: row.correct, scored=True)
    tokens = by_problem(sorting[known], lambda row: row.segment_tokens).round()
    parts = {
        "problems that the starting model finds easy": solved >= 0.75,
        "problems that the starting model finds middling": (solved > 0.25) & (solved < 0.75),
        "problems that the starting model finds hard": solved <= 0.25,
    }
    for level, own in levels(tokens, 4, 4).items():
        parts[f"problems that take the starting model {level} tokens"] = own
    members = ((name, np.flatnonzero(own)) for name, own in parts.items() if not own.all())
    return _slices(compared[known], margin, "measured", members)
