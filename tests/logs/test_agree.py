import json

import pytest

from lit_reason.data.datamodule import Source, default_task
from lit_reason.data.logs.problems import read_logged
from lit_reason.records import Problem
from lit_reason.tasks import AgreeTask, Completion
from lit_reason.tasks.agree import StillProseTask
from lit_reason.tasks.gists import gist_of
from tests.faulty_server import FaultyServer
from tests.judges import fair
from tests.logs.entries import pair, request, save

SUM = "Tom has 3 boxes of 4 pens. How many pens has he?"
ESSAY = "The sky is blue because air scatters short wavelengths more than long ones."


def tagged(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def score(task, question, logged, reply):
    problem = Problem(question, gist_of(logged, Problem(question, "")).text)
    return task.score_all([Completion(problem, reply, reply)])[0]


@pytest.mark.parametrize(
    ("question", "logged", "reply", "expected"),
    [
        ("Go", tagged(a=1, b=2), "Let me look. " + tagged(b=2.0, a=1), 1),
        ("Go", tagged(a=1) + tagged("g"), tagged("g") + tagged(a=1), 1),
        ("Go", tagged(a=1), '{"name": "f", "parameters": {"a": 1}}', 1),
        ("Go", tagged(a=1), '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]', 1),
        ("Go", tagged(a=1), "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", 1),
        ("Go", tagged(a=1), tagged(a=True), 0),
        ("Go", tagged(a=1), tagged("g", a=1), 0),
        ("Go", tagged(a=1), tagged(a=1) * 2, 0),
        ("Go", tagged(a=1), tagged(a=1) + "<tool_call>{</tool_call>", 0),
        ("Go", tagged(a=1), '{"name": "f", "arguments": {"a": 1}}', 0),  # no server would run these two
        ("Go", tagged(a=1), tagged(a=1).removesuffix("</tool_call>"), 0),
        ("Go", '{"a": [1, 2], "b": null}', '```json\n{"b":null,"a":[1,2]}\n```', 1),
        ("Go", '{"a": [1, 2]}', '{"a": [2, 1]}', 0),
        ("Go", '{"a": 1, "b": 2}', '{"a": 1}', 0),
        ("Spam?", "Not spam.", "**not spam**", 1),
        ("Spam?", "Not spam.", "Spam", 0),
        ("Spam?", "Spam", "", 0),
        ("When?", "2024-01-05", "2024-02-04", 0),
        ("Which order?", "007", "7", 0),
        (SUM, "Each box has 4 pens, so 3 * 4 = 12. Tom has 12 pens.", "12", 1),
        (SUM, "Each box has 4 pens, so 3 * 4 = 12. Tom has 12 pens.", "12.0", 1),
        (SUM, "Each box has 4 pens, so 3 * 4 = 12. Tom has 12 pens.", "He has 7 pens.", 0),
        ("Half? Use \\boxed{}.", "It is one part of two, so \\boxed{\\frac{1}{2}}", "\\boxed{0.5}", 1),
        ("Half? Use \\boxed{}.", "It is one part of two, so \\boxed{0.5}", "0.5", 0),
        ("Half? Use \\boxed{}.", "It is one part of two, so \\boxed{0.5}", "Answer: 0.5", 0),
        (f"{SUM} Use <answer> tags.", "So 3 * 4 = 12. <answer>12</answer>", "<answer>12.0</answer>", 1),
        (f"{SUM} Use <answer> tags.", "So 3 * 4 = 12. <answer>12</answer>", "<answer>13</answer>", 0),
        (f"{SUM} Use <answer> tags.", "So 3 * 4 = 12. <answer>12</answer>", "Answer: 12", 0),
        ("Capital? End with Answer: CITY", "It lies on the Seine.\nAnswer: Paris", "Answer: paris", 1),
        ("Capital? End with Answer: CITY", "It lies on the Seine.\nAnswer: Paris", "\\boxed{Paris}", 0),
        ("Capital? Use \\boxed{}.", "It lies on the Seine: \\boxed{\\text{Paris}}", "\\boxed{Paris}", 1),
        ("Which? Use \\boxed{}.\n(A) cat\n(B) dog", "Dogs bark, so \\boxed{B}", "\\boxed{B}", 1),
        ("Which? Use \\boxed{}.\n(A) cat\n(B) dog", "Dogs bark, so \\boxed{B}", "\\boxed{A}", 0),
        ("Ends?", "I add one to each of the two ends: \\boxed{[1, 2]}", "\\boxed{[1, 2]}", 1),
        ("Which?\n(A) cat\n(B) dog", "Dogs bark and cats do not, so the answer is (B).", "B", 1),
        ("Why is the sky blue?", ESSAY, ESSAY, None),
        ("How many pens are in 3 boxes of 4, and how much at 2 each?", f"12 pens cost 24. {ESSAY}", "24", None),
        ("Create a quiz.", "Which of the planets is the largest of them all?\nAnswer: Jupiter", "Jupiter", None),
        ("Summarise: sales rose 3%.", "Sales went up over the last year, as 100 * 1.03 = 103", "103", None),
        ("Question: Write code that sets x1 to 5.\nAnswer:", "```python\nx1 = 5\nprint(x1 + 2)\n```", "2", None),
        (
            "How do I log in?",
            "Answer: Follow these steps:\n- Open the app\n- Tap your name",
            "Follow these steps:",
            None,
        ),
    ],
)
def test_what_agrees(question, logged, reply, expected):
    assert score(AgreeTask(), question, logged, reply) == expected


def test_only_prose_goes_to_the_judge():
    with FaultyServer(fair) as server:
        task = AgreeTask(url=server.url)
        assert [score(task, "Why?", ESSAY, reply) for reply in (f"Well. {ESSAY}", "Magic")] == [1, 0]
        asked = len(server.requests)
        assert (score(task, "Why?", ESSAY, tagged()), score(task, "Spam?", "Yes", "yes")) == (0, 1)
        assert len(server.requests) == asked
        problems = read_logged([pair("Why?", ESSAY), pair("How?", ESSAY[::-1]), pair("Spam?", "Yes")], task).problems
        assert task.audit(problems[2:], []) is None and not task.audit(problems, []).warnings


def test_with_no_judge_prose_must_at_least_stay_prose():
    replies = ["Air scatters the blue light most.", "Air.", tagged(about="the colour of the sky")]
    assert [StillProseTask().score(reply, Problem("Why?", ESSAY)) for reply in replies] == [1, 0, 0]


def test_the_model_is_asked_only_where_nothing_was_answered():
    def sample(problems, task):
        return [["No", "Yes", "yes"] for _ in problems]

    (problem,) = read_logged([{"question": "Tea?", "answer": "hidden"}], AgreeTask(), sample).problems
    assert (problem.gold, "answer" in problem.row) == ("Yes", False)
    (problem,) = read_logged([{"prompt": "Tea?", "response": "No"}, {"prompt": "Milk?"}], AgreeTask(), sample).problems
    assert problem.gold == "No"


CHAT = {"messages": [*request("1 + 1?")["messages"], {"role": "assistant", "content": "2"}]}


@pytest.mark.parametrize(
    ("row", "for_compress", "for_fit"),
    [
        (pair("1 + 1?", "2"), "agree", "agree"),
        (pair("1 + 1?", "2") | {"gold": "2"}, "math", "math"),
        (CHAT, "agree", "math"),
        (CHAT | {"answer": "2"}, "math", "math"),
        ({"question": "1 + 1?"}, "agree", "math"),
        ({"question": "1 + 1?", "Expected total": 2}, "math", "math"),
        ({"input": "1 + 1?", "output": "2"}, "math", "math"),
    ],
)
def test_the_task_where_none_is_named(row, for_compress, for_fit, tmp_path):
    path = str(save(tmp_path / "rows.jsonl", [row]))
    for data in ({"train": path, "val": "holdout"}, {"val": [Source(f"{path}[:1]")]}, {"train": [row]}):
        assert (default_task(data, "compress"), default_task(data, "fit")) == (for_compress, for_fit)
        assert default_task(data | {"answer_column": "x"}, "compress") == "math"
