"""The parts of the `brevity` recipe, against values worked by hand."""

import numpy as np
import pytest

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.callbacks.plateau import Plateau
from lit_reason.callbacks.step_size import StepSize
from lit_reason.rl.brevity import Brevity
from tests.groups import make_group


def brevity(starting_tokens, **options):
    term = Brevity(**options)
    term.starting_tokens = starting_tokens
    return term


@pytest.mark.parametrize(
    ("correct", "pass_rate"), [([1, 1, 1, 1], 5 / 6), ([1, 0, 0, 1], 3 / 6), ([0, 0, 0, 0], 1 / 6)]
)
def test_brevity_is_the_clipped_share_saved_times_the_pass_rate(correct, pass_rate):
    group = make_group(correct, [10, 80, 110, 200])
    assert brevity(100)(group, 1, 999) == pytest.approx(pass_rate * np.array([0.5, 0.2, -0.1, -0.5]))
    assert brevity(1000, by_pass_rate=False)(group, 1, 999) == pytest.approx([0.09, 0.02, -0.01, -0.1])


def test_the_starting_length_is_that_of_the_first_groups_and_is_stored():
    budget, resumed = BudgetEnforcer("follow"), BudgetEnforcer("follow")
    assert budget.starting_tokens([]) == 1
    assert budget.starting_tokens([make_group([1, 0], [10, 30]), make_group([1, 0], [40, 80])]) == 40
    resumed.load_state_dict(budget.state_dict())
    assert resumed.starting_tokens([make_group([1, 0], [5, 5])]) == 40


def test_brevity_pays_nothing_for_a_problem_that_was_never_reached():
    group = make_group([[1, 1], [1, 0]], [[10, 30], [30, 0]])
    assert brevity(20)(group, 1, 999) == pytest.approx([0.75 * 0.5 / 2, -0.75 * 0.5 / 2])


def test_the_rate_grows_to_its_target_and_then_falls_with_the_root_of_the_step():
    size, rates = StepSize(), []
    for step in range(1, 17):
        rates.append(size.rate(0.4, step, least=1e-6))
        size.update(rates[-1], kl=1e5 * rates[-1] ** 2)
    assert rates[:4] == pytest.approx([1e-6, 3e-5, 9e-4, 2e-3])
    assert rates[15] == pytest.approx(1e-3)


def test_a_rate_is_rising_until_it_has_reached_its_target():
    size, rising = StepSize(), []
    for step in range(1, 9):
        rate = size.rate(0.4, step, least=1e-12)
        size.update(rate, kl=1e5 * rate**2)
        rising.append(size.is_rising(0.4, step))
    assert rising == [True] * 7 + [False]  # 30 ** 6 / 1e12 is 7.3e-4, and step 8 wants 1.4e-3
    assert not size.is_rising(None, 1)


def test_the_rate_never_falls_below_the_usual_one():
    size = StepSize()
    size.update(1e-5, kl=50)
    assert size.rate(0.4, 2, least=1e-5) == 1e-5


def test_the_budget_follows_the_longest_right_rollout_down_slowly_and_up_at_once():
    budget, seen = BudgetEnforcer("follow", eval_tokens=1000), []
    budget.fit_window(600, shortest_prompt=10)
    assert (budget.needs_calibration, budget.training_limit(50), budget.training_limit(600)) == (False, 550, 0)
    for right, longest in [(7, 100), (8, 100), (8, 20), (8, 120), (0, 20), (8, 500)]:
        budget.update([make_group([1] * right + [0], [10] * (right - 1) + [longest] * (right > 0) + [590])])
        seen.append(budget.current)
    assert seen == [600, 150, 128, 180, 270, 600]


def test_small_gains_add_up_and_a_plateau_needs_flat_validations_in_a_row():
    plateau = Plateau(patience=2)
    validations = [(0.5, 100), (0.5, 98), (0.5, 96), (0.51, 96), (0.53, 99), (0.54, 95), (0.4, 94)]
    assert [plateau.reached(*each) for each in validations] == [False] * 6 + [True]
    assert not any(Plateau().reached(0.5, 100) for _ in range(5))
