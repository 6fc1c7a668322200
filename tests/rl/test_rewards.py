import math
import random
import statistics

import pytest

from lit_reason.errors import UserError
from lit_reason.rl.rewards import Reward
from tests.groups import make_group

DUAL = {"wrong": -1.0, "format_weight": 0.0, "alpha": 0.2}


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def paper_bcr(correct, well_formed, format_weight):
    return [sum(row) / len(row) + format_weight * kept for row, kept in zip(correct, well_formed, strict=True)]


def paper_deepcompress(correct, lengths, ema):
    mean, std, beta = statistics.mean(lengths), statistics.pstdev(lengths), sum(correct) / len(correct) - ema
    rewards = []
    for right, length in zip(correct, lengths, strict=True):
        bonus = 0.2 * sigmoid(-beta * ((length - mean) / std if std else 0)) if right and not all(correct) else 0
        rewards.append((1 if right else -1) + bonus + min(0, -(length - 8192) / 2048))
    return rewards


def test_check_values():
    # Lengths with mean 10 and population std 1; three of four are right, so an EMA of 0.25 gives beta 0.5.
    group = make_group([1, 1, 1, 1, 1, 1, 0, 0], [9, 10, 11, 10, 10, 9, 9, 12])
    assert Reward(**DUAL)(group, 0.25, 100)[[0, 1, 2, 6]] == pytest.approx([1.12449, 1.1, 1.07551, -1], abs=5e-6)


@pytest.mark.parametrize("seed", range(20))
def test_one_problem_with_signed_outcomes_is_deepcompress(seed):
    rng = random.Random(seed)
    size, ema = rng.randint(2, 8), rng.random()
    correct = [rng.random() < 0.7 for _ in range(size)]
    lengths = [rng.choice([9000, rng.randint(1, 10240)]) for _ in range(size)]
    rewards = Reward(**DUAL, overlong_share=0.2)(make_group(correct, lengths), ema, 10240)
    assert rewards == pytest.approx(paper_deepcompress(correct, lengths, ema))


@pytest.mark.parametrize("seed", range(20))
def test_no_length_reward_with_plain_outcomes_is_bcr(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 5)
    correct = [[rng.random() < 0.5 for _ in range(count)] for _ in range(6)]
    well_formed = [rng.random() < 0.5 for _ in range(6)]
    group = make_group(correct, [[rng.randint(1, 99) for _ in row] for row in correct], well_formed=well_formed)
    assert Reward()(group, rng.random(), 500) == pytest.approx(paper_bcr(correct, well_formed, 0.1))


def test_a_cut_rollout_keeps_the_credit_for_its_earlier_answers():
    group = make_group([[1, 1, 0], [0, 0, 0]], [[50, 50, 0], [9, 9, 9]], well_formed=[0, 1], stopped=[False, True])
    assert Reward()(group, 1, 100) == pytest.approx([2 / 3, 0.1])


def test_a_problem_is_judged_among_the_rollouts_that_reached_it():
    # Problem 2 is Simple (2 of 2) and not Hard (2 of 4): its shorter segment wins. Problem 1 has beta 0.
    group = make_group([[1, 1], [1, 1], [1, 0], [0, 0]], [[5, 10], [5, 20], [40, 0], [40, 0]], well_formed=[1, 1, 0, 0])
    expected = [
        (1.1 + 1 + 0.2 * sigmoid(0.25)) / 2 + 0.1,
        (1.1 + 1 + 0.2 * sigmoid(-0.25)) / 2 + 0.1,
        (1.1 - 1) / 2,
        -1,
    ]
    assert Reward(wrong=-1, alpha=0.2)(group, 0.75, 40) == pytest.approx(expected)


def test_tokens_outside_every_segment_are_charged_equally():
    group = make_group([[1, 1], [1, 0]], [[4, 6], [4, 6]], outside=[10, 0])
    assert group.segment_tokens.tolist() == [[9, 11], [4, 6]]
    expected = [1 + 0.2 * sigmoid(-1), (1 + 0.2 * sigmoid(1) - 1) / 2]
    assert Reward(**DUAL, beta=1)(group, 0, 100) == pytest.approx(expected)


def test_equal_lengths_give_no_length_preference_even_in_thirds_of_a_token():
    group = make_group([[1, 1, 0]] * 7, outside=1)
    assert Reward(**DUAL)(group, 0.1, 100) == pytest.approx([(1.1 + 1.1 - 1) / 3] * 7, abs=1e-12)


def test_a_problem_that_nobody_reached_is_just_wrong():
    assert Reward(**DUAL)(make_group([[1, 0], [0, 0]], [[5, 0], [5, 0]]), 0.9, 5) == pytest.approx([0.05, -1])


@pytest.mark.parametrize(
    ("settings", "correct", "expected"),
    [
        (DUAL | {"beta": 1}, [1, 0], [1 + 0.2 * sigmoid(1), -1]),
        (DUAL | {"beta": -1}, [1, 0], [1 + 0.2 * sigmoid(-1), -1]),
        (DUAL, [1, 0], [1 + 0.2 * sigmoid(-0.4), -1]),  # Hard: the shorter answer earns less than half of alpha
        (DUAL | {"correct_only": False}, [1, 0], [1 + 0.2 * sigmoid(-0.4), -1 + 0.2 * sigmoid(0.4)]),
        (DUAL, [1, 1], [1, 1]),
        (DUAL | {"length_when_all_correct": True}, [1, 1], [1 + 0.2 * sigmoid(0.1), 1 + 0.2 * sigmoid(-0.1)]),
        ({"format_weight": 0, "length_penalty": 0.5}, [1, 0], [0.9, -0.45]),
        ({"format_weight": 0, "overlong_share": 0.2}, [1, 1], [1, 0.5]),
        ({"format_weight": 0.25, "format_needs_accuracy": True}, [1, 0], [1.25, 0]),
    ],
)
def test_switches_and_controls(settings, correct, expected):
    assert Reward(**settings)(make_group(correct, [20, 90]), 0.9, 100) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("wrong", 1), ("wrong", -math.inf), ("alpha", -0.1), ("beta", math.nan), ("overlong_share", 2048)],
)
def test_senseless_weights_are_refused(name, value):
    with pytest.raises(UserError, match=f"--reward.{name}"):
        Reward(**{name: value})
