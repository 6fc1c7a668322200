import numpy as np
import pytest

from lit_reason.data.grouping import TrainingPrompts, difficulties, evaluation_prompts, stratify
from lit_reason.records import Problem

PROBLEMS = [Problem(f"question {n}", str(n), float(n % 5)) for n in range(31)]


def test_a_prompt_takes_one_problem_from_each_band_in_any_order():
    difficulty = np.random.default_rng(0).permutation(900)
    prompts = stratify(difficulty, 3, seed=1)
    bands = difficulty[prompts] // 300
    assert sorted(prompts.flat) == list(range(900))
    assert (np.sort(bands) == [0, 1, 2]).all()
    assert np.bincount(bands[:, -1]) / 300 == pytest.approx([1 / 3] * 3, abs=0.08)
    assert difficulty[prompts].mean(1).std() < 0.4 * difficulty.reshape(-1, 3).mean(1).std()


def test_gaps_take_the_median_and_length_stands_in_where_nothing_is_stated():
    assert difficulties([Problem("q", "1", level) for level in (1, None, 2, 9)]).tolist() == [1, 2, 2, 9]
    assert difficulties([Problem("abc", "1"), Problem("a", "1")]).tolist() == [3, 1]


def test_an_epoch_holds_no_problem_twice_and_leftovers_get_their_turn():
    source = TrainingPrompts(PROBLEMS, 3, seed=0)
    epochs = [[problem for prompt in source.draw(step, 10) for problem in prompt.problems] for step in range(4)]
    assert [len(set(epoch)) for epoch in epochs] == [30] * 4
    assert set().union(*epochs) == set(PROBLEMS)


def test_prompts_depend_on_seed_step_and_stream_alone():
    used = TrainingPrompts(PROBLEMS, 3, seed=0)
    steps = [used.draw(step, 4) for step in range(5)]
    assert TrainingPrompts(PROBLEMS, 3, seed=0).draw(2, 4) == steps[2]  # it crosses the end of the data
    others = [used.draw(2, 4, stream=1), TrainingPrompts(PROBLEMS, 3, seed=1).draw(2, 4), *steps]
    assert len({tuple(prompt.problems for prompt in prompts) for prompts in others}) == 7
    assert len({prompt.seed for prompts in others for prompt in prompts}) == 28


@pytest.mark.parametrize(("size", "sizes"), [(1, [1] * 5), (2, [2, 2, 1]), (9, [5])])
def test_an_evaluation_asks_every_problem_once_in_the_same_order_for_every_size(size, sizes):
    prompts = evaluation_prompts("set", PROBLEMS[:5], size, seed=0)
    order = [index for prompt in prompts for index in prompt.problem_indices]
    assert [len(prompt.prompt.problems) for prompt in prompts] == sizes
    assert sorted(order) == [0, 1, 2, 3, 4]
    assert tuple(order) == evaluation_prompts("set", PROBLEMS[:5], 5, seed=0)[0].problem_indices
    assert [problem for prompt in prompts for problem in prompt.prompt.problems] == [PROBLEMS[i] for i in order]
