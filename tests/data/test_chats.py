"""What a row gives besides its question: its chat, its tools, its columns, and a gold for any task."""

import csv
import json

import datasets
import pytest

from lit_reason.cli import main
from lit_reason.data.questions import QuestionTable
from lit_reason.data.responses import read_responses
from lit_reason.data.sources import read_problems
from lit_reason.errors import UserError
from lit_reason.records import Problem


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def one(row, **options):
    (problem,) = read_problems([row], **options).problems
    return problem


CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}},
    {"type": "function", "function": {"name": "clock", "parameters": {"zone": {"type": "string"}}}},
]
CHAT = [
    turn("system", " Be brief. "),
    turn("user", "Is it warm?", name="ann"),
    turn("assistant", "", tool_calls=[CALL]),
    turn("tool", "3 C", tool_call_id="a"),
    turn("user", "And in F?"),
]
ROW = {"prompt": CHAT, "tools": TOOLS, "answer": "37.4", "id": 7}


@pytest.mark.parametrize("form", ["list", "dataset", "dict", "jsonl", "parquet", "csv"])
def test_the_whole_chat_and_its_tools_come_from_any_source(tmp_path, form):
    source = tmp_path / f"mine.{form}"
    if form == "jsonl":
        source.write_text(json.dumps(ROW | {"tools": json.dumps(TOOLS)}))
    elif form == "csv":
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([ROW, ROW.values()])
    elif form == "parquet":
        datasets.Dataset.from_list([ROW]).to_parquet(source)
    else:
        dataset = datasets.Dataset.from_list([ROW])
        source = {"list": [ROW], "dataset": dataset, "dict": datasets.DatasetDict(test=dataset, train=dataset)}[form]
    found = read_problems(source)
    assert (found.problems, found.warning()) == ([Problem("And in F?", "37.4", None, tuple(CHAT), tuple(TOOLS))], None)
    assert found.name == ("problems" if form in ("list", "dataset", "dict") else "mine")
    row = found.problems[0].row
    assert (list(row), row["prompt"][-1]["content"], str(row["id"])) == (list(ROW), "And in F?", "7")
    (asked,) = QuestionTable(source)
    assert (asked.question, asked.problem) == ("And in F?", Problem("And in F?", "", None, tuple(CHAT), tuple(TOOLS)))
    assert asked.problem.row == row


def test_a_dataset_gives_its_rows_as_it_would_to_trl():
    rows = [{"question": "q?", "label": 1, "meta": {"a": [1]}}, {"question": "r?", "label": -1, "meta": {"b": "x"}}]
    kinds = {"question": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(kinds | {"meta": datasets.Json()}))
    problems = read_problems(dataset, golds="optional").problems
    assert [(p.gold, p.row, type(p.row["label"])) for p in problems] == [("yes", rows[0], int), ("", rows[1], int)]
    shouted = dataset.with_transform(lambda batch: {"prompt": [text.upper() for text in batch["question"]]})
    assert [p.question for p in read_problems(shouted, golds="optional").problems] == ["Q?", "R?"]


def test_what_is_no_source_or_no_row_is_named():
    with pytest.raises(UserError, match="a dict is not a source"):
        read_problems({"question": ["q?"]})
    with pytest.raises(UserError, match="row 1: not a dict"):
        read_problems(["q?"])
    with pytest.raises(UserError, match="no rows"):
        read_problems([])


def test_sharegpt_and_a_system_column():
    turns = [{"from": "human", "value": "q?"}, {"from": "gpt", "value": "So.\n#### 7"}]
    expected = Problem("q?", "7", chat=(turn("system", "Be brief."), turn("user", "q?")))
    assert one({"conversations": turns, "system": "Be brief."}) == expected
    assert one({"question": "q?", "answer": "7", "system_prompt": "Be brief."}) == expected
    assert one({"question": "q?", "answer": "7", "system": None}) == Problem("q?", "7")


def test_a_closing_assistant_turn_is_the_gold_only_without_a_gold_column():
    asked = turn("user", "q?")
    row = {"messages": [asked, turn("assistant", r"It is \boxed{7}.")]}
    assert one(row) == Problem("q?", "7", chat=(asked,))
    assert one(row, golds="whole").gold == r"It is \boxed{7}."
    assert one(row | {"answer": "8"}) == Problem("q?", "8", chat=(asked,))
    called = one({"messages": [asked, turn("assistant", None, tool_calls=[CALL])]}, golds="whole")
    assert (json.loads(called.gold), called.chat) == ([CALL], (asked,))
    assert one({"prompt": [asked], "completion": [turn("assistant", "yes")]}, golds="whole").gold == "yes"


def test_options_go_into_the_last_user_turn_and_not_into_the_callers_rows():
    row = {"messages": [turn("user", "Hi."), turn("assistant", "Hi."), turn("user", "q?")], "choices": ["x", "y"]}
    problem = one(row | {"answer": 1})
    assert problem == Problem("q?\n(A) x\n(B) y", "B", chat=(*row["messages"][:2], turn("user", "q?\n(A) x\n(B) y")))
    assert row["messages"][-1] == turn("user", "q?")


def test_a_chat_is_found_beside_its_bare_question():
    chat = [turn("system", "Use tags."), turn("user", "Solve: q?")]
    row = {"question": "q?", "answer": "7", "prompt": chat}
    assert one(row) == Problem("q?", "7", chat=tuple(chat))
    assert one(row, question_column="question").chat == ()
    assert "not 'prompt'" in read_problems([row | {"prompt": "Solve: q?"}], golds="optional").warning()


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"answer": "So \\boxed{7}\n#### 8"}, "So \\boxed{7}\n#### 8"),
        ({"answer": "12,5"}, "12,5"),
        ({"output": "It is a refund request. " * 20 + "Yes."}, "It is a refund request. " * 20 + "Yes."),
        ({"target": {"tags": ["a", None], "sure": True}}, '{"tags": ["a", null], "sure": true}'),
        ({"answer": ["a", "b"]}, '["a", "b"]'),
        ({"answer": '["a","b"]'}, '["a","b"]'),
        ({"answer": "y", "choices": ["x", "y"]}, "y"),
    ],
)
@pytest.mark.parametrize("golds", ["whole", "optional"])
def test_a_whole_gold_is_the_cell(row, gold, golds):
    found = read_problems([{"question": "q?"} | row], golds=golds)
    assert (found.problems[0].gold, found.warning()) == (gold, None)


@pytest.mark.parametrize(
    "row",
    [{}, {"answer": None}, {"gold": "1", "ground_truth": "2"}, {"options": {"retries": {}}}, {"choices": "many"}],
)
def test_an_optional_gold_refuses_nothing(row):
    found = read_problems([{"prompt": "q?"} | row], golds="optional")
    assert (found.problems, found.warning(), found.problems[0].row) == (
        [Problem("q?", "")],
        None,
        {"prompt": "q?"} | row,
    )
    with pytest.raises(UserError):
        read_problems([{"prompt": "q?"} | row], golds="whole")


def test_saved_responses_have_their_chat_and_need_a_gold_only_if_the_task_does(tmp_path):
    path, row = tmp_path / "mine.jsonl", {"messages": CHAT, "tools": TOOLS, "response": "37"}
    path.write_text(json.dumps(row))
    (saved,) = read_responses(path, None, {}, "optional")
    assert (saved.problem, saved.problem.row) == (Problem("And in F?", "", None, tuple(CHAT), tuple(TOOLS)), row)
    with pytest.raises(UserError, match="--gold_column"):
        list(read_responses(path, None, {}, "whole"))
    path.write_text(json.dumps(row | {"gold": ["a", "b"]}))
    assert [next(read_responses(path, None, {}, golds)).problem.gold for golds in ("final", "whole")] == [
        "a, b",
        '["a", "b"]',
    ]


def reward(completions, **_):
    return [1.0] * len(completions)


def test_inspect_shows_every_turn_and_reads_golds_for_the_task(tmp_path, capsys):
    path = tmp_path / "mine.jsonl"
    path.write_text(json.dumps(ROW | {"answer": "So.\n#### 37.4 °F"}, ensure_ascii=False), encoding="cp1252")
    for task, gold in (
        ("number", "37.4 °F"),
        ("exact", "So.\n#### 37.4 °F"),
        (f"{__name__}.reward", "So.\n#### 37.4 °F"),
    ):
        main(["inspect", str(path), "--jsonl", f"--task={task}", "--encoding=cp1252"])
        out, err = capsys.readouterr()
        assert (json.loads(out), err) == (
            {"question": "And in F?", "answer": gold, "messages": CHAT, "tools": TOOLS},
            "",
        )
    main(["inspect", str(path)])
    assert "  tool: 3 C\n  user: And in F?\n" in capsys.readouterr().out
