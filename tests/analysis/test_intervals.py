import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lit_reason.analysis.intervals import Bootstrap
from lit_reason.analysis.verdict import Outcome, judge_pooled
from scripts.simulate_intervals import World, coverage, shown, wrongly_shown


def alone(problems):
    return Bootstrap(np.arange(problems), np.zeros(problems))


@pytest.mark.parametrize(("correct", "problems"), [(3, 10), (29, 30), (250, 500), (9000, 10_000)])
def test_plain_counts_get_jeffreys_interval(correct, problems):
    found = alone(problems).share(np.arange(problems) < correct)
    low, high = stats.beta(correct + 0.5, problems - correct + 0.5).interval(0.95)
    assert (found.low, found.high) == pytest.approx((low, high), abs=0.05 * (high - low))


def test_an_all_correct_set_is_not_certain():
    found = alone(30).share(np.ones(30))
    assert (found.value, found.high) == (1, 1)
    assert found.low == pytest.approx(stats.beta(30.5, 0.5).ppf(0.025), abs=0.01)
    assert alone(30).share_change(np.zeros(30)).low < -0.06


@pytest.mark.parametrize("lost", [0, 1, 7])
def test_the_worst_case_for_plain_losses_is_clopper_and_pearsons(lost):
    exact = stats.binomtest(lost, 100, alternative="less").proportion_ci(0.96).high
    assert alone(100).worst_share_change(-1.0 * (np.arange(100) < lost)) == pytest.approx(-exact, rel=0.07)


def test_a_ratio_agrees_with_scipys_paired_bootstrap():
    random = np.random.default_rng(0)
    base = random.lognormal(5, 0.5, 400)
    tuned = base * random.lognormal(-0.4, 0.3, 400)
    theirs = stats.bootstrap((tuned, base), lambda t, b, axis: t.sum(axis) / b.sum(axis), paired=True, rng=random)
    ours = alone(400).ratio(tuned, base)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), rel=0.004)


def test_copies_inside_a_prompt_add_no_evidence():
    values = np.random.default_rng(0).random(40)
    copied = Bootstrap(np.arange(200) // 5, np.zeros(200))
    for interval in (Bootstrap.share, Bootstrap.share_change, Bootstrap.ratio):
        assert vars(interval(copied, values.repeat(5))) == pytest.approx(vars(interval(alone(40), values)))


def test_a_gap_between_sets_is_not_an_error():
    sets = np.arange(200) // 100
    tokens = 100 + 9900 * sets + np.random.default_rng(0).normal(size=200)
    found = Bootstrap(np.arange(200), sets).ratio(tokens)
    assert found.high - found.low == pytest.approx(2 * 1.96 / math.sqrt(200), rel=0.15)


def test_too_few_prompts_bound_no_token_count():
    assert vars(alone(4).ratio(np.full(4, 10.0))) == {"value": 10, "low": 0, "high": math.inf}


@pytest.mark.parametrize("shorter", [1, 2, 3])
def test_a_few_shorter_replies_among_equal_ones_show_no_saving(shorter):
    found = alone(100).ratio(np.where(np.arange(100) < shorter, 50.0, 100.0), np.full(100, 100.0))
    assert 0.9 < found.low < found.value < 1 < found.high


@pytest.mark.slow
@pytest.mark.parametrize("world", [World(30, 16), World(60, 4, 3)], ids=["30x16", "60x4 in threes"])
def test_intervals_cover_the_truth_93_to_97_times_in_100(world):
    assert {name: share for name, share in coverage(world, 2000).items() if not 0.93 <= share <= 0.97} == {}


@pytest.mark.slow
@pytest.mark.parametrize("world", [World(30, 1), World(100, 8, skill=50)], ids=["small", "flawless"])
def test_what_is_not_there_is_shown_at_most_5_times_in_100(world):
    assert max(wrongly_shown(world, 600).values()) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("world", [World(100, 4, loss=0), World(30, 1, skill=50, loss=0)], ids=["noisy", "flawless"])
def test_the_number_of_problems_asked_for_is_enough_and_not_extravagant(world):
    random = np.random.default_rng(0)
    verdicts = [judge_pooled(world.draw(random), 0.05) for _ in range(41)]
    needed = int(np.median([each.problems_needed or world.problems for each in verdicts]))
    assert sum(each.outcome is Outcome.INCONCLUSIVE for each in verdicts) > 20
    assert shown(replace(world, problems=needed), 100) >= 0.8
    assert shown(replace(world, problems=needed // 3), 100) < 0.7
