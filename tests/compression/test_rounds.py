"""Judging in rounds: their sizes, and what a round may conclude."""

import json
import shutil

import numpy as np
import pytest

from lit_reason.analysis.folders import compare
from lit_reason.analysis.intervals import Bootstrap
from lit_reason.compression.rounds import Round, plan_rounds
from lit_reason.compression.sets import count, split_sets
from lit_reason.compression.sizes import Size, size_of
from lit_reason.errors import UserError
from lit_reason.records import Problem
from lit_reason.settings import EvalProtocol
from lit_reason.storage.evaluation import Checks, EvaluationWriter, ProblemFacts
from tests.analysis.conftest import rows_of, settings_of

ANY = Size(1, 1)


@pytest.mark.parametrize(
    ("fewest", "most", "disagreeing", "rounds"),
    [
        # 7.84 * 0.08 * 0.54 / 0.02 ** 2 + 3.22 / 0.02 = 1,008 problems
        (ANY, Size(5061, 2), 0.08, [(1008, 2, 0.1), (2025, 2, 0.1), (2531, 2, 0.1), (3290, 2, 0.1), (5061, 2, 0.6)]),
        (ANY, Size(5061, 2), 0.25, [(2807, 2, 0.3), (3290, 2, 0.1), (5061, 2, 0.6)]),
        (ANY, Size(1200, 7), 0.002, [(400, 2, 0.1), (1200, 3, 0.1), (1200, 4, 0.1), (1200, 5, 0.1), (1200, 7, 0.6)]),
        (ANY, Size(1200, 7), 0.3, [(1200, 7, 1)]),
        (Size(1200, 4), Size(1200, 7), 0.08, [(1200, 4, 0.3), (1200, 5, 0.1), (1200, 7, 0.6)]),
        (ANY, Size(200, 4), 0.08, [(200, 4, 1)]),
        (Size(5061, 2), Size(5061, 2), 0.08, [(5061, 2, 1)]),
    ],
)
def test_the_rounds_follow_the_measured_disagreement(fewest, most, disagreeing, rounds):
    planned = plan_rounds(fewest, most, 0.02, disagreeing)
    assert [(each.problems, each.samples, each.shown) for each in planned] == rounds
    assert sum(each.worse for each in planned) == pytest.approx(1)


def test_a_stricter_interval_is_as_wide_as_the_normal_one():
    changes = np.random.default_rng(0).choice([-0.5, 0, 0.5], 900)
    found = Bootstrap(np.arange(900), np.zeros(900)).stricter(0.2).share_change(changes)
    assert (found.high - found.low) / 2 == pytest.approx(2.576 * changes.std() / 30, rel=0.06)


@pytest.fixture
def judged(tmp_path):
    """The verdict of a `compress` folder in a round of 400 x 1. A quarter of the problems are about tax."""

    def judged(before, after, present, earlier=(), later=(), margin=0.02, words=("sum",) * 400):
        shutil.rmtree(tmp_path / "judging", ignore_errors=True)
        questions = [f"Question {n:03}: {word}?" for n, word in enumerate(words)]
        facts = [ProblemFacts(columns={"topic": "rent" if n % 4 else "tax"}) for n in range(400)]
        for name, correct, tokens in (("base", before, 100), ("trained", after, 50)):
            sets = {"sums": rows_of(correct, tokens, question=questions)}
            writer = EvaluationWriter(tmp_path / "judging" / name, settings_of(sets))
            writer.add("sums", sets["sums"])
            writer.finish(Checks(problems={"sums": facts}))
        rounds = [vars(each) for each in (*earlier, present, *later)]
        (tmp_path / "compress.json").write_text(
            json.dumps({"config": {"margin": margin}, "rounds": rounds, "round": len(earlier)})
        )
        return compare(tmp_path)

    return judged


PLACE = np.arange(400) // 4
TAX = np.arange(400) % 4 == 0


def test_a_round_needs_more_evidence_for_either_verdict(judged):
    before, after = PLACE >= 5, PLACE < 95  # 20 are gained and 20 lost, so the standard error is 1.6 points
    assert judged(before, after, Round(400, 1, 1, 1), margin=0.04).outcome == "shown"
    assert judged(before, after, Round(400, 1, 0.1, 1), margin=0.04).outcome == "inconclusive"


def test_so_does_a_harmed_slice(judged):
    before, after = PLACE >= 5, ~TAX | (PLACE < 80)  # in tax, 5 are gained and 20 lost
    assert judged(before, after, Round(400, 1, 1, 1)).outcome == "worse"
    assert judged(before, after, Round(400, 1, 1, 0.1)).outcome == "inconclusive"


def tax_loses(lost):
    """It gains 20 of its 100 problems, so it is (lost - 22) / sqrt(lost + 21) standard errors beyond the margin."""
    return PLACE >= 20, ~TAX | (100 - lost > PLACE)


@pytest.mark.parametrize(
    ("samples", "passed", "withheld"),
    [
        # Each of two slices has half of the 30% of false alarms, so the limit is 1.04 standard errors.
        (2, 19, 20),  # 1.04 * sqrt(1 / 2) - 1.64 * sqrt(1 / 2) = -0.43, between -0.47 and -0.31
        (8, 14, 16),  # 1.04 * sqrt(1 / 8) - 1.64 * sqrt(7 / 8) = -1.17, between -1.35 and -0.99
    ],
)
def test_the_earlier_a_round_the_better_a_slice_must_be(judged, samples, passed, withheld):
    present, later = Round(400, 1, 0.1, 0.1), [Round(400, samples, 0.9, 0.9)]
    assert judged(*tax_loses(passed), present, later=later).outcome == "shown"
    reasons = judged(*tax_loses(withheld), present, later=later).verdict.reasons
    assert reasons[0] == "Inconclusive: the replies so far may hide a loss on topic = tax."


def test_the_last_round_withholds_more_than_a_single_verdict(judged):
    """The limits are 1.04 and 1.28 standard errors. Tax is at 0.99 with 29 lost, and 1.12 with 30."""
    last, earlier = Round(400, 1, 0.9, 0.9), [Round(200, 1, 0.1, 0.1)]
    assert judged(*tax_loses(29), last, earlier).outcome == "shown"
    assert judged(*tax_loses(30), last, earlier).outcome == "inconclusive"
    assert judged(*tax_loses(30), Round(400, 1, 1, 1)).outcome == "shown"


def test_a_word_that_is_not_yet_likely_harmed_keeps_judging_going(judged):
    words = ["sum"] * 376 + ["fee"] * 12 + ["due"] * 12
    before, after = PLACE >= 20, np.arange(400) < 398  # 2 of the 12 with "due" are lost
    single = judged(before, after, Round(400, 1, 1, 1), words=words)
    early = judged(before, after, Round(400, 1, 0.1, 0.1), later=[Round(800, 1, 0.9, 0.9)], words=words)
    assert (single.outcome, early.outcome) == ("shown", "inconclusive")
    assert [each.name for each in early.verdict.slices if each.kind == "word"] == ["questions with 'due'"]


def test_a_folder_between_two_rounds_has_no_verdict(judged):
    with pytest.raises(UserError, match="has not finished judging"):
        judged(PLACE >= 0, PLACE >= 0, Round(400, 2, 0.1, 0.1))


def test_the_user_can_set_the_size_of_the_test():
    def split(size):
        train = {"a": [Problem(f"What is {n}?", "1") for n in range(100)]}
        return split_sets(train, {}, {}, True, 0.02, EvalProtocol(), size_of(size, 3))

    assert (split("60x2").judging_size, count(split("60x2").judging)) == (Size(60, 2), 60)
    assert split(7).judging_size == Size(7, 3)
    with pytest.raises(UserError, match="can spare 89"):
        split(90)
    with pytest.raises(UserError, match="as in 200x4"):
        split("0x4")
