"""Judging in rounds: their sizes, and what a round may conclude."""

import json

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
        (ANY, Size(5061, 2), 0.08, [(400, 2, 0.05), (1008, 2, 0.45), (1613, 2, 0.2), (2520, 2, 0.15), (5061, 2, 0.15)]),
        (ANY, Size(1200, 7), 0.08, [(400, 2, 0.05), (1008, 2, 0.45), (1200, 3, 0.2), (1200, 7, 0.3)]),
        (ANY, Size(1200, 7), 0.002, [(400, 2, 0.5), (640, 2, 0.2), (1000, 2, 0.15), (1200, 7, 0.15)]),
        (ANY, Size(1200, 7), 0.3, [(1200, 3, 0.05), (1200, 7, 0.95)]),
        (Size(1200, 4), Size(1200, 7), 0.08, [(1200, 4, 0.7), (1200, 7, 0.3)]),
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

    def judged(before, after, present, last=False, margin=0.02):
        facts = [ProblemFacts(columns={"topic": "rent" if n % 4 else "tax"}) for n in range(400)]
        for name, correct, tokens in (("base", before, 100), ("trained", after, 50)):
            sets = {"sums": rows_of(correct, tokens, question=[f"Question {n:03}?" for n in range(400)])}
            writer = EvaluationWriter(tmp_path / "judging" / name, settings_of(sets))
            writer.add("sums", sets["sums"])
            writer.finish(Checks(problems={"sums": facts}))
        rounds = [vars(present), *([] if last else [vars(Round(400, 8, 0.5, 0.9))])]
        (tmp_path / "compress.json").write_text(
            json.dumps({"config": {"margin": margin}, "rounds": rounds, "round": 0})
        )
        return compare(tmp_path)

    return judged


PLACE = np.arange(400) // 4
TAX = np.arange(400) % 4 == 0


def test_a_round_needs_more_evidence_for_either_verdict(judged):
    before, after = PLACE >= 5, PLACE < 95  # 20 are gained and 20 lost, so the standard error is 1.6 points
    assert judged(before, after, Round(400, 1, 1, 1), last=True, margin=0.04).outcome == "shown"
    assert judged(before, after, Round(400, 1, 0.1, 1), last=True, margin=0.04).outcome == "inconclusive"


def test_so_does_a_harmed_slice(judged):
    before, after = PLACE >= 5, ~TAX | (PLACE < 80)  # in tax, 5 are gained and 20 lost
    assert judged(before, after, Round(400, 1, 1, 1), last=True).outcome == "worse"
    assert judged(before, after, Round(400, 1, 1, 0.1), last=True).outcome == "inconclusive"


def test_a_pooled_gain_ends_no_early_round_while_a_slice_may_hide_a_large_loss(judged):
    before, after = PLACE >= 20, ~TAX | (PLACE < 78)  # in tax, 20 are gained and 22 lost
    assert judged(before, after, Round(400, 1, 0.1, 0.1), last=True).outcome == "shown"
    reasons = judged(before, after, Round(400, 1, 0.1, 0.1)).verdict.reasons
    assert reasons[0] == "Inconclusive: the replies so far may hide a loss on topic = tax."


@pytest.mark.parametrize(("lost", "outcome"), [(3, "shown"), (5, "inconclusive")])
def test_no_early_round_passes_a_column_that_measures_beyond_the_margin(judged, lost, outcome):
    before, after = PLACE >= 20, ~TAX | (20 + lost <= PLACE)
    assert judged(before, after, Round(400, 1, 0.5, 0.1), margin=0.04).outcome == outcome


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
