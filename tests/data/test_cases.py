"""Files in layouts that were once misread without a word. The fixtures are model-written likenesses of real ones."""

import csv
import json
from pathlib import Path

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from lit_reason.cli import main
from lit_reason.data.questions import QuestionTable
from lit_reason.data.responses import read_responses
from lit_reason.data.sources import read_problems
from lit_reason.errors import UserError

CASES = Path(__file__).parents[1] / "fixtures" / "cases"
SUMS = [("What is 6 times 7?", "42"), ("What is half of 3/4?", r"\frac{3}{8}"), ("What is 9 minus 12?", "-3")]
THINGS = [
    ("Which is a metal?\n(A) wood\n(B) iron\n(C) glass", "B"),
    ("Which is a gas at room temperature?\n(A) oxygen\n(B) salt\n(C) gold", "A"),
    ("Which is a planet?\n(A) Sun\n(B) Moon\n(C) Mars", "C"),
]
THREE = [("Which is prime?\n(A) 4\n(B) 7\n(C) 9", "B"), ("Which is even?\n(A) 3\n(B) 5\n(C) 8", "C")]
FOUR = [(f"{THREE[0][0]}\n(D) 15", "B"), (f"{THREE[1][0]}\n(D) 9", "C")]


def pairs(found):
    return [(problem.question, problem.gold) for problem in found.problems]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("answer_in_assistant_turn.jsonl", SUMS),
        ("answer_in_sharegpt_turn.jsonl", SUMS),
        ("verl_saved_as_csv.csv", SUMS),
        ("solution_in_answer_tags.jsonl", SUMS),
        ("nested_stem_and_choices.jsonl", THINGS),
        ("null_answer_beside_label.jsonl", THINGS),
        ("options_in_one_string.jsonl", THINGS),
        ("options_named_answer_a.csv", FOUR),
        ("options_named_opt_a.csv", FOUR),
        ("superscript.xlsx", [("What is 2^10?", "1024"), ("Write 1000 as a power of ten.", "10^3")]),
    ],
)
def test_a_file_is_read_rightly_with_no_warning(name, expected):
    found = read_problems(CASES / name)
    assert (pairs(found), found.warning()) == (expected, None)
    assert [row.question for row in QuestionTable(CASES / name)] == [question for question, _ in expected]


def test_options_that_the_question_lists_are_not_listed_again():
    found = read_problems(CASES / "options_already_in_question.jsonl")
    assert pairs(found)[0] == ("Which is a metal?\n\nA. wood\nB. iron\nC. glass", "B")
    assert [(question.count("\n"), gold) for question, gold in pairs(found)] == [(4, "B"), (4, "A"), (4, "C")]


def test_a_list_of_answers_is_options_only_beside_a_label():
    found = read_problems(CASES / "options_named_answers.jsonl")
    assert pairs(found) == THREE
    assert "could be positions counted from 1" in found.warning()
    assert pairs(read_problems([{"question": "Roots?", "answers": ["1", "2"]}])) == [("Roots?", "1, 2")]


def test_inspect_shows_the_earlier_turns(capsys):
    main(["inspect", str(CASES / "facts_in_earlier_turn.jsonl"), "--jsonl"])
    shown = list(map(json.loads, capsys.readouterr().out.splitlines()))
    rows = list(map(json.loads, (CASES / "facts_in_earlier_turn.jsonl").read_text().splitlines()))
    assert shown == [row | {"question": "How many pears are in two crates?"} for row in rows]


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("topic_in_label.csv", "read from 'label', not 'solution': --answer_column"),
        ("decimal_comma_beside_latex.csv", "line 2: the answer 12,5 may be graded as a list"),
        ("gold_is_a_sentence.csv", "line 2: the answer The answer is 4. is a sentence"),
        ("rounded_on_screen.xlsx", "3.33 was read as the sheet shows it"),
    ],
)
def test_what_cannot_be_told_is_warned_of(name, warning):
    assert warning in read_problems(CASES / name).warning()


def test_a_flag_settles_the_topic_and_cannot_make_an_object_a_gold():
    found = read_problems(CASES / "topic_in_label.csv", answer_column="solution")
    assert ([gold for _, gold in pairs(found)], found.warning()) == (["4", "2"], None)
    with pytest.raises(UserError, match="a list or object stands where text should"):
        read_problems(CASES / "verl_saved_as_csv.csv", answer_column="reward_model")


def test_messages_that_pandas_saved_without_commas(tmp_path):
    chat = [{"content": "Be brief.", "role": "system"}, {"content": "q?", "role": "user"}]
    with (tmp_path / "mine.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "answer"), (f"[{chat[0]}\n {chat[1]}]", "7")])
    assert read_problems(tmp_path / "mine.csv").problems[0].chat == tuple(chat)


@pytest.mark.parametrize("role", ["Assistant", "assistant ", "model"])
def test_a_closing_turn_is_held_back_however_its_role_is_spelled(role):
    row = {"messages": [{"role": "USER", "content": "q?"}, {"role": role, "content": "7"}], "answer": "7"}
    assert read_problems([row]).problems[0].chat == ({"role": "user", "content": "q?"},)


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    assert [gold for _, gold in pairs(read_problems(CASES / "rounded_on_screen.xlsx"))] == ["3.33", "0.67"]
    raised, lowered = InlineFont(vertAlign="superscript"), InlineFont(vertAlign="subscript")
    text = CellRichText("a", TextBlock(lowered, "1"), " = 2", TextBlock(raised, "n+1"), ", 4", TextBlock(raised, "th"))
    shown = {
        "33.3%": (1 / 3, "0.0%"),
        "0.13": (0.125, "0.00"),
        "-1235": (-1234.5, "#,##0;[Red]-#,##0"),
        "2.5": (2.5, "[$€-407] 0.00"),
        "1.234e-05": (1.234e-5, "0.00E+00"),
        "1500.5": (1500.5, "@"),
    }
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for row, (value, code) in enumerate(shown.values(), 2):
        book.active.append([text, value])
        book.active.cell(row, 2).number_format = code
    book.active["XFD1048576"].number_format = "0.00"
    book.save(tmp_path / "book.xlsx")
    assert pairs(read_problems(tmp_path / "book.xlsx")) == [("a_1 = 2^{n+1}, 4th", gold) for gold in shown]


@pytest.mark.parametrize(
    ("row", "golds", "warning"),
    [
        ({"first": "x", "second": "y", "answer": "B"}, "final", "if they are among 'first', 'second', name them"),
        ({"question": "q?\nA. x\nB. y", "id": 1, "answer": "B"}, "final", None),
        ({"answer_a": "x", "answer_b": "y", "answer": "7"}, "final", None),
        ({"choices": ["x", "y"], "answer": 1}, "whole", "--task=choice"),
        ({"question": [{"role": "user", "content": "q?"}], "context": "c", "answer": "7"}, "final", "'context' is not"),
        ({"question": [{"role": "user", "content": "q?"}], "context": ["c"]}, "optional", None),
        ({"answer": "3 + 4 = 7, so he has 7 apples."}, "final", "is a sentence"),
        ({"answer": "7 red apples"}, "final", None),
    ],
)
def test_general_warnings(row, golds, warning):
    found = read_problems([{"question": "q?"} | row], golds=golds)
    assert warning in found.warning() if warning else found.warning() is None


@pytest.mark.parametrize("named", [{}, {"response": "reasoning"}])
def test_the_answer_that_predict_wrote_is_never_the_gold(tmp_path, named):
    saved = list(read_responses(CASES / "predictions_all_wrong.jsonl", None, named))
    golds = ["7", "8", "9", "10", "11", "12"]
    assert [each.problem.gold for each in saved] == [each.problem.row["answer"] for each in saved] == golds
    assert saved[0].columns == {"gold": "original_answer", "response": "reasoning", "question": "question"}
    (tmp_path / "no_gold.jsonl").write_text(json.dumps({k: v for k, v in saved[0].row.items() if "original" not in k}))
    with pytest.raises(UserError, match="--gold_column"):
        list(read_responses(tmp_path / "no_gold.jsonl", None, named))
    (problem,) = (each.problem for each in read_responses(tmp_path / "no_gold.jsonl", None, named, "optional"))
    assert problem.gold == "" and "answer" not in problem.row


def test_the_rows_that_validate_wrote_know_their_place():
    saved = list(read_responses(CASES / "eval_rows_n3.jsonl", None, {}))
    assert [(each.position, each.prompt_size) for each in saved] == [(0, 3), (1, 3), (2, 3)] * 2
    assert [each.problem.gold for each in saved] == ["9", "11", "10", "7", "12", "8"]
    assert saved[0].columns == {"gold": "gold", "response": "response", "question": "question"}


def test_typed_parts_and_medmcqas_options():
    assert pairs(read_problems(CASES / "typed_parts.jsonl")) == [("What is 6 * 7?", "42"), ("What is 9 + 8?", "17")]
    found = read_problems(CASES / "op_columns.jsonl", answer_column="cop")
    assert [problem.gold for problem in found.problems] == ["B", "D", "A"]
    assert found.problems[0].question == "Which bone is in the thigh?\n(A) Ulna\n(B) Femur\n(C) Radius\n(D) Tibia"


@pytest.mark.parametrize(("name", "column"), [("nested_tools", "request.input"), ("allowed_values", None)])
def test_tools_beside_a_nested_chat(name, column):
    found = read_problems(CASES / f"{name}.jsonl", golds="whole", question_column=column)
    assert {(len(problem.chat), len(problem.tools)) for problem in found.problems} == {(1, 1)}
    assert not found.warning()


def test_a_null_that_the_user_wrote_stays_in_the_gold():
    (problem,) = read_problems(CASES / "null_argument.jsonl", golds="whole").problems
    assert json.loads(problem.gold)[0]["function"]["arguments"] == {"id": 4, "due": None}


@pytest.mark.parametrize(
    ("name", "flags", "summary"),
    [
        ("padded.parquet", ["--task=json"], "2 of 2"),
        ("harness_samples.jsonl", ["--task=number"], "1 of 2"),
        ("harness_samples.jsonl", ["--task=number", "--response_column=resps"], "1 of 2"),
        ("batch_output.jsonl", ["--task=number"], "1 of 2"),
    ],
)
def test_saved_responses_of_other_tools(name, flags, summary, capsys):
    main(["grade", str(CASES / name), *flags])
    assert capsys.readouterr().out.startswith(f"{summary} correct")


def test_a_models_own_object_is_not_taken_for_a_servers_reply(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"gold": "1", "response": {"text": "1", "intent": "buy"}}))
    with pytest.raises(UserError, match="list or object"):
        list(read_responses(tmp_path / "in.jsonl", None, {}))


def test_inspect_counts_the_rows_that_no_reply_can_pass(capsys):
    main(["inspect", str(CASES / "prose_golds.jsonl"), "--task=json"])
    assert "no reply can be right on 3 of the 4 rows" in capsys.readouterr().out


def test_a_question_of_several_columns(tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text("Tickets\nSubject,Body,Team\nRefund,I paid twice.,billing\n,It crashes.,bugs\n,,bugs\nTotal,,3\n")
    found = read_problems(path, golds="whole", question_column="subject, body", answer_column="team")
    assert pairs(found) == [("subject: Refund\nbody: I paid twice.", "billing"), ("body: It crashes.", "bugs")]
    assert [row.reason for row in found.skipped] == ["no question"] * 2
    assert next(iter(QuestionTable(path, "subject,body"))).question == found.problems[0].question
    with pytest.raises(UserError, match=r"no column 'subject,text' .* several with commas"):
        read_problems(path, question_column="subject,text")


def test_a_text_beside_a_label_is_the_question_and_a_boolean_gold_is_json():
    assert pairs(read_problems([{"text": "Great film.", "label": True}], golds="whole")) == [("Great film.", "true")]
