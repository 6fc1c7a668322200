import re

from lit_reason.data.generated import generate_problems


def numbers(problem):
    return tuple(sorted(map(int, re.findall(r"\d+", problem.question))))


def test_every_gold_is_right():
    for problem in generate_problems(True) + generate_problems(False):
        assert int(problem.gold) == sum(numbers(problem))


def test_the_splits_share_no_sum_even_with_its_numbers_swapped():
    training, validation = (set(map(numbers, generate_problems(split))) for split in (True, False))
    assert training.isdisjoint(validation)
    assert len(training) > len(validation) > 5


def test_a_split_is_the_same_every_time_and_has_no_repeats():
    problems = generate_problems(False)
    assert problems == generate_problems(False)
    assert len({problem.question for problem in problems}) == len(problems) > 200
