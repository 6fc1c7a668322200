"""Reading questions that have no gold."""

import json

import pytest

from lit_reason.data.questions import QuestionTable
from lit_reason.data.sources import read_problems
from lit_reason.errors import UserError


def questions(path, text, **flags):
    path.write_text(text)
    return [each.question for each in QuestionTable(str(path), **flags)]


@pytest.mark.parametrize(
    "row",
    [
        {"context": "Ann has 3.", "question": "How many?", "answer": "3"},
        {"question": "Which?", "choices": ["x", "y"], "answer": "B"},
        {"question": "Which?", "A": "x", "B": "y", "C": "z", "answer": "B"},
        {"prompt": [{"role": "user", "content": "How many?"}], "answer": "3"},
    ],
)
def test_a_question_is_put_as_in_training_with_or_without_its_gold(tmp_path, row):
    path = tmp_path / "mine.jsonl"
    with_gold = questions(path, json.dumps(row))
    assert with_gold == [read_problems(str(path)).problems[0].question]
    assert questions(path, json.dumps({name: row[name] for name in row if name != "answer"})) == with_gold


def test_golds_that_training_would_refuse_do_not_matter(tmp_path):
    assert questions(tmp_path / "mine.csv", "question,gold,final_answer\nq,1,2\nr,,\n") == ["q", "r"]


def test_a_table_of_one_column_keeps_its_commas_and_its_empty_cells(tmp_path):
    text = 'question\n"Add 1, 2"\n""\nAdd 3, 4; then |x|\nAdd 3, 4; then |x|\n'
    assert questions(tmp_path / "mine.csv", text) == ["Add 1, 2", "", *["Add 3, 4; then |x|"] * 2]


@pytest.mark.parametrize("top", ["My sums\n\n", "Exported by,me\nDate,today\n\n", "Questions\n"])
def test_a_header_with_one_familiar_name_is_found_below_other_lines(tmp_path, top):
    assert questions(tmp_path / "mine.csv", f"{top}id,question\n1,q?\n2,r?\n") == ["q?", "r?"]


@pytest.mark.parametrize("top", ['My sums\n""\n', "# Exported: today\n# By: me\n", "Questions\n\n"])
def test_a_list_of_questions_may_have_a_title(tmp_path, top):
    assert questions(tmp_path / "mine.csv", f"{top}question\nAdd 1, 2\nAdd 3\n") == ["Add 1, 2", "Add 3"]


def test_a_value_that_is_a_familiar_name_makes_no_header(tmp_path):
    text = "team,question,kind\nB,q?,quiz\nA,r?,problem\nC,s?,quiz\n"
    assert questions(tmp_path / "mine.csv", text) == ["q?", "r?", "s?"]
    with pytest.raises(UserError, match="no question column"):
        questions(tmp_path / "mine.csv", "text,kind\nAdd 1 and 2,problem\nAdd 3 and 4,quiz\n")


def test_a_named_column_the_first_rows_and_a_built_in_source(tmp_path):
    assert questions(tmp_path / "mine.csv", "text\nq?\nr?\n", question_column="text") == ["q?", "r?"]
    assert [each.row for each in QuestionTable(f"{tmp_path / 'mine.csv'}[:1]", "text")] == [{"text": "q?"}]
    assert [each.question for each in QuestionTable("generated[:3]")] == [
        problem.question for problem in read_problems("generated[:3]").problems
    ]
