import re

from lit_reason.data.generated import generate_problems


def the_sum(problem):
    a, b = map(int, re.findall(r"\d+", problem.question))
    sign = "*" if "each" in problem.question else "-" if "left" in problem.question else "+"
    return sign, a, b


def test_every_gold_is_right():
    for problem in generate_problems(True) + generate_problems(False):
        sign, a, b = the_sum(problem)
        assert int(problem.gold) == {"+": a + b, "-": a - b, "*": a * b}[sign] > 0


def test_the_splits_share_no_sum_even_with_its_numbers_swapped():
    training, validation = (
        {(sign, frozenset(numbers)) for sign, *numbers in map(the_sum, generate_problems(split))}
        for split in (True, False)
    )
    assert training.isdisjoint(validation)
    assert {sign for sign, _ in training} == {sign for sign, _ in validation} >= set("+-")


def test_a_split_is_the_same_every_time_and_has_no_repeats():
    problems = generate_problems(False)
    assert problems == generate_problems(False)
    assert len({problem.question for problem in problems}) == len(problems) > 200
