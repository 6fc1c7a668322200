import copy
import logging

import pytest

from lit_reason.data.datamodule import ProblemDataModule, Source
from lit_reason.errors import UserError
from lit_reason.settings import EvalProtocol
from tests.guesser import save_problems


def set_up(stage="fit", seed=0, **flags):
    data = ProblemDataModule(EvalProtocol(), seed, **flags)
    data.setup(stage)
    return data


@pytest.fixture
def train(tmp_path):
    return str(save_problems(tmp_path / "train.jsonl", 40))


def test_overlap_is_counted_whatever_the_case_and_spacing(train, tmp_path, caplog):
    val = save_problems(tmp_path / "val.jsonl", 10, first=37)
    val.write_text(val.read_text().replace("What is", "WHAT  is"))
    set_up(train=train, val=str(val))
    assert "3 of the 10 validation problems in val overlap" in caplog.text


def test_the_generated_splits_do_not_overlap(caplog):
    assert len(set_up(train="generated", val="generated[:96]").eval_sets["generated"]) == 96
    assert "overlap" not in caplog.text


def test_the_holdout_leaves_training_with_its_repeats_and_is_the_same_for_every_seed_and_command(tmp_path):
    path = save_problems(tmp_path / "twice.jsonl", 40)
    path.write_text(path.read_text() * 2)
    data = set_up(train=str(path))
    assert 0 < 2 * len(data.eval_sets["holdout"]) == 80 - len(data.train_problems) < 20
    assert set(data.eval_sets["holdout"]).isdisjoint(data.train_problems)
    assert set_up("validate", seed=5, train=str(path)).eval_sets == data.eval_sets


def held_out(data):
    return {problem.question for problem in data.eval_sets["holdout"]}


def numbered(numbers):
    return [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in numbers]


def test_whether_a_problem_is_held_out_depends_on_it_alone():
    whole, part = held_out(set_up(train=numbered(range(2000)))), set_up(train=numbered(range(1500, 0, -3)))
    assert 170 < len(whole) < 230
    assert held_out(part) == whole & {row["question"] for row in numbered(range(1500, 0, -3))}


def test_a_run_that_holds_out_the_most_never_adds_a_problem_that_it_trained_on():
    first = set_up(train=numbered(range(4000)))
    gone = first.eval_sets["holdout"][0].question
    later = set_up(train=[row for row in numbered(range(4000)) if row["question"] != gone])
    assert len(held_out(first)) == len(held_out(later)) == 256
    later.keep_split(first.holdout)
    assert held_out(later) == held_out(first) - {gone}


def test_the_split_by_position_is_the_first_releases_and_is_remembered():
    first = set_up(train=numbered(range(40)), holdout_by="position")
    assert [problem.gold for problem in first.eval_sets["holdout"]] == ["25", "27", "3", "17"]  # random.Random(0)
    later = set_up(train=numbered(range(1, 40)))
    later.keep_split(first.holdout)
    assert later.eval_sets == first.eval_sets


def test_a_holdout_that_the_checkpoint_was_trained_on_is_named(train, caplog):
    set_up("validate", train=train).keep_split(None)
    assert "may have been trained on these" in caplog.text


@pytest.mark.parametrize(("by", "other"), [("content", range(1000)), ("cluster", range(5000, 5100))])
def test_another_file_is_named_only_if_it_holds_out_what_may_have_been_trained_on(by, other, caplog):
    first = set_up(train=numbered(range(4000)), holdout_by=by)
    for numbers, warned in ((range(4000), False), (other, True)):
        set_up(train=Source(numbered(numbers), name="renamed")).keep_split(copy.deepcopy(first.holdout))
        assert ("may have been trained on these" in caplog.text) == warned


def test_copies_among_the_problems_to_evaluate_are_counted(caplog):
    set_up("validate", val=[{"question": q, "answer": "2"} for q in ("1 + 1", "1+1", " 1 +  1", "1 + 1.0")])
    assert "2 of the 4 problems to evaluate are copies" in caplog.text


def test_too_few_problems_to_hold_out_are_all_trained_on(train, caplog):
    data = set_up(train=f"{train}[:9]")
    assert (data.eval_sets, len(data.train_problems)) == ({}, 9)
    assert "too few problems" in caplog.text


def test_sets_with_one_name_are_both_kept_and_validating_reads_no_training_data(train):
    data = set_up("validate", train="missing.jsonl", val=[f"{train}[:2]", f"{train}[:3]", f"{train}[:2]"])
    assert {name: len(problems) for name, problems in data.eval_sets.items()} == {"train": 2, "train-2": 3}


@pytest.mark.parametrize(("test", "name"), [("generated[:3]", "generated"), (None, "train")])
def test_the_test_sets_default_to_the_validation_sets(train, test, name):
    assert list(set_up("test", val=train, test=test).eval_sets) == [name]


def test_the_stand_in_for_difficulty_is_stated(train, caplog):
    caplog.set_level(logging.INFO, "lit_reason")
    set_up(train="generated", val=None, problems_per_prompt=3)
    assert not caplog.text
    set_up(train=train, problems_per_prompt=3)
    assert "length of their questions" in caplog.text


@pytest.mark.parametrize(
    ("stage", "flags", "message"),
    [
        ("fit", {}, "nothing to train on"),
        ("validate", {}, "nothing to evaluate"),
        ("fit", {"train": "generated[:2]", "problems_per_prompt": 3}, "cannot fill a prompt of 3"),
        ("fit", {"train": "generated", "prompts_per_step": 0}, "--data.prompts_per_step"),
    ],
)
def test_refusals(stage, flags, message):
    with pytest.raises(UserError, match=message):
        set_up(stage, **flags)


def test_math_prompts_have_similar_mean_levels(public_data):
    data = set_up(train=str(public_data / "benchmarks/math_train_levels.json"), problems_per_prompt=3)
    assert len(data.eval_sets["holdout"]) == 256
    prompts = data.prompts(0, count=2000)
    means = [sum(problem.difficulty or 4 for problem in prompt.problems) / 3 for prompt in prompts]
    assert 2.5 < min(means) < max(means) < 4.5  # of levels 1 to 5
