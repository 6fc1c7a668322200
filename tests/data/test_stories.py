import re
from collections import Counter
from fractions import Fraction

import pytest
from datasets import Dataset

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.sources import read_problems
from lit_reason.data.stories import story_problems
from lit_reason.errors import UserError

# The operation is told from a story's words alone. The first cue that fits decides.
CUES = {
    "/": r"equal|each ticket|teams|needed|does it take",
    "*": r"\b[Ee]ach|tickets|a day|an hour",
    "-": r"left|remain|How many more|had \d+ \w+ and sold",
    "+": r"more|together|in all|in total",
}


def calculation(problem):
    small, large = sorted(map(int, re.findall(r"\d+", problem.question)))
    return next(sign for sign, cue in CUES.items() if re.search(cue, problem.question)), large, small


def test_every_gold_follows_from_its_story_and_is_not_in_it():
    for problem in story_problems():
        sign, a, b = calculation(problem)
        assert int(problem.gold) == {"+": a + b, "-": a - b, "*": a * b, "/": Fraction(a, b)}[sign], problem.question
        assert int(problem.gold) not in (0, a, b)


def test_no_two_problems_share_a_calculation():
    calculations = list(map(calculation, story_problems()))
    assert len(set(calculations)) == len(calculations)
    # The pairs of 35 numbers; of 17, less the 9 with a = 2b; of 13, with squares; and 9 x 9, less the squares.
    assert Counter(sign for sign, _, _ in calculations) == {"+": 595, "-": 127, "*": 91, "/": 72}


def test_the_source_is_the_same_every_time_and_its_holdout_retells_nothing():
    assert read_problems("stories").problems == story_problems()
    data = ProblemDataModule(train="stories")
    data.setup("fit")
    held, trained = data.eval_sets["holdout"], data.train_problems
    assert held and len(held) + len(trained) == 885
    assert set(map(calculation, held)).isdisjoint(map(calculation, trained))


def test_it_has_no_splits():
    with pytest.raises(UserError, match="validate on holdout"):
        read_problems("stories:test")


def test_a_folder_of_the_same_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Dataset.from_list([{"question": "1 + 1?", "answer": "2"}]).save_to_disk("stories")
    assert [problem.gold for problem in read_problems("stories").problems] == ["2"]
