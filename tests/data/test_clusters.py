import copy
import random
from dataclasses import replace

import pytest

from lit_reason.data.clusters import are_related, clustered
from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.holdout import Holdout, cluster_rank, rank_of
from lit_reason.errors import UserError
from lit_reason.records import Problem

STORY = "Ann has 3 red apples in her basket and her brother gives her 4 more. How many apples does she have now?"
OTHER = Problem("Name the capital of Peru.", "Lima")


def clusters(problems):
    return [problem.cluster for problem in clustered({"a": problems})["a"]]


def chat(*texts):
    turns = tuple({"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts))
    return Problem(texts[-1], "", chat=turns)


def set_up(rows, **flags):
    data = ProblemDataModule(train=rows, **flags)
    data.setup("fit")
    return data


@pytest.mark.parametrize("gold", ["{}", ""])
@pytest.mark.parametrize(
    "form", ["Q{}. {}", "{}) {}", "Question {}: {}", "[id {}] {}", "q{} {}", "{1} (copy {0})", "Be brief.\n#{} {}"]
)
def test_twelve_numbered_problems_are_twelve(form, gold):
    problems = [Problem(form.format(n, f"What is {n % 12} + 5?"), gold.format(n % 12 + 5)) for n in range(300)]
    found = clusters(problems)
    assert len(set(found)) == 12
    assert found == found[:12] * 25


@pytest.mark.parametrize(
    ("one", "other", "related"),
    [
        ((STORY, "7"), (f"Quick question: {STORY}", "7"), True),
        ((STORY, "7"), (STORY.replace("Ann", "Mia"), "7"), True),
        ((STORY, "7"), (STORY.upper().replace(".", " ."), "8"), True),  # a copy, whatever its gold
        (("小明有3个红色的苹果，他的哥哥又给了他4个，现在他一共有几个苹果？", "7"),
         ("请问小明有3个红色的苹果，他的哥哥又给了他4个，现在他一共有几个苹果", "7"), True),
        ((STORY, "7"), (STORY.replace("3", "2").replace("4", "5"), "7"), False),
        ((STORY, "7"), (STORY.replace("gives her", "takes"), "-1"), False),
        ((STORY, "7"), ("A bus has 3 riders and 4 get on. How many ride it?", "7"), False),
        (("Is 17 prime?", "yes"), ("Is 19 prime?", "yes"), False),
        (("2.5 * 0", "0"), ("3.5 * 0", "0"), False),
        (("What is 2 + 2?", "4"), ("What is 2 * 2?", "4"), False),
    ],
)  # fmt: skip
def test_near_copies(one, other, related):
    found = clusters([Problem(*one), Problem(*other), OTHER])
    assert (found[0] == found[1]) == related
    assert are_related([Problem(*one), OTHER], [Problem(*other)]) == [related, False]


@pytest.mark.parametrize("golds", [["yes"] * 19 + ["no"], ["yes"], [""]])
def test_a_long_template_does_not_make_its_problems_one(golds):
    words = [a + b for a in "abcdefghij" for b in "klmnopqrst"]
    problems = [Problem(f"{STORY} {STORY[::-1]} Is {w} a word?", golds[n % len(golds)]) for n, w in enumerate(words)]
    assert len(set(clusters(problems))) == 100


def test_the_turns_of_a_conversation_are_related_and_a_shared_opening_is_not():
    talks = [[f"Plan trip {n}", "Where to?", "Rome", "When?", "In May"] for n in range(5)]
    found = clusters([chat(*talk[:turns]) for turns in (5, 1, 3) for talk in talks])
    assert found == found[:5] * 3
    assert len(set(found)) == 5
    greeted = [chat("Hi", "Hello!", *talk[:turns]) for turns in (1, 3) for talk in talks]
    assert len(set(clusters(greeted))) == 5
    assert len(set(clusters([chat("Hi"), *greeted]))) == 6


def test_clusters_do_not_depend_on_the_order_and_a_lone_problem_keeps_its_rank():
    rng = random.Random(0)
    words = STORY.split()
    problems = [Problem(" ".join(w for w in words if rng.random() > 0.1), "7") for _ in range(200)] + [OTHER]
    found = clusters(problems)
    assert 2 < len(set(found)) < 150
    assert clusters(problems[::-1]) == found[::-1]
    assert cluster_rank(replace(OTHER, cluster=found[-1])) == rank_of(OTHER.question)


def customers(count, each, column="customer"):
    return [{"question": f"What is {n} + 1?", "answer": n + 1, column: n % count} for n in range(count * each)]


@pytest.mark.parametrize(("column", "flag"), [("customer", "customer"), ("conversation_id", None)])
def test_a_group_stays_on_one_side_and_a_tenth_of_the_groups_is_held_out(column, flag, caplog):
    data = set_up(customers(400, 8, column), group_column=flag)
    held, trained = ({p.row[column] for p in own} for own in (data.eval_sets["holdout"], data.train_problems))
    assert held.isdisjoint(trained)
    assert len(held | trained) == 400
    assert 25 < len(held) < 55
    assert len(data.eval_sets["holdout"]) == min(8 * len(held), 256)
    assert not caplog.text


def test_rows_with_no_group_are_not_one_group_and_a_misspelt_column_is_refused():
    rows = [row | {"customer": (None, "", "N/A", 7, "7", 7.0)[n]} for n, row in enumerate(customers(6, 1))]
    assert len({p.cluster for p in set_up(rows, val=None, group_column="customer").train_problems}) == 4
    with pytest.raises(UserError, match=r"--data\.group_column"):
        set_up(rows, group_column="costumer")


def test_no_edit_of_the_file_brings_a_trained_problem_into_the_holdout():
    rows = customers(100, 6)
    first = set_up(rows[:400], group_column="customer")
    for edited, flags in ((rows[150:], {"group_column": "customer"}), (rows, {})):
        later = set_up(edited, **flags)
        assert set(later.eval_sets["holdout"]) & set(first.train_problems)
        later.keep_split(copy.deepcopy(first.holdout))
        assert set(later.eval_sets["holdout"]) <= set(first.eval_sets["holdout"])


def test_a_released_checkpoint_keeps_its_split_by_content():
    rows = [{"question": f"Q{n}. What is {n % 12} + 5?", "answer": n % 12 + 5} for n in range(300)]
    data = set_up(rows)
    data.keep_split(Holdout(by="content", cutoffs={"problems": 0.1}, drawn=[]))
    held = {row["question"] for row in rows if rank_of(row["question"]) <= 0.1}
    assert {problem.question for problem in data.eval_sets["holdout"]} == held
    assert len(data.train_problems) == 300 - len(held)
