"""A wordy reply and a terse one get the same verdict from the `json` and `code` tasks, and from a judge's words."""

import json
import random

import pytest

from lit_reason.records import Problem
from lit_reason.tasks import CodeTask, Completion, JsonTask
from lit_reason.tasks.verdicts import _read_verdict
from tests.bubblewrap import needs_bubblewrap

PROSE = ["Let me restate the task in my own words.", "I checked this twice, and it holds.", "See passage [1]."]


def wordy(seed, reply, before, after):
    draw = random.Random(seed)
    parts = [*draw.sample(PROSE + before, draw.randint(0, 3)), reply, *draw.sample(PROSE + after, draw.randint(1, 3))]
    return draw.choice(["\n", "\n\n"]).join(parts)


def verdicts(task, problem, replies):
    pieces = [task.read(reply, 1)[0][0] for reply in replies]
    return task.grade([Completion(problem, piece.text, piece.answer) for piece in pieces])[1]


def fenced(text, language="python"):
    return f"```{language}\n{text}\n```"


def call(year):
    return json.dumps({"name": "note", "arguments": {"year": year}})


@pytest.mark.parametrize(
    ("value", "form"),
    [
        *(('{{"year": {}}}'.format, form) for form in ("{}", fenced("{}", "json"), "The answer is {}.")),
        ("[{}]".format, "<answer>{}</answer>"),
        (call, "<tool_call>\n{}\n</tool_call>"),
        (call, "{}"),
    ],
)
@pytest.mark.parametrize("year", [1887, 1900], ids=["right", "wrong"])
def test_json(value, form, year):
    """The examples hold the other value, so that reading one would change the verdict."""
    other = value(1887 + 1900 - year)
    examples = [f"For example, another mill would give:\n{fenced(other, 'json')}", f"The form is e.g. {other}."]
    around = [*examples, 'The record {"mill": "Ash"} has one year.', f"To check: {value(year)} is valid JSON."]
    replies = [wordy(seed, form.format(value(year)), around, around) for seed in range(100)]
    assert set(verdicts(JsonTask(), Problem("?", value(1887)), replies)) == {year == 1887}


@pytest.mark.parametrize("between", ["or", "Or maybe:", "Alternatively:"])
def test_two_fenced_values_that_are_both_offered_are_no_answer(between):
    assert JsonTask().answer(f"{fenced('[1]', 'json')}\n{between}\n{fenced('[2]', 'json')}") is None


@pytest.mark.parametrize("program", ["def root(n):\n    return math.isqrt(n)", "print(math.isqrt(int(input())))"])
def test_imports_in_an_earlier_block_belong_to_the_program(program):
    reply = f"First:\n{fenced('import math')}\nThen:\n{fenced(program)}\nUse:\n{fenced('from solution import root')}"
    assert CodeTask().answer(reply) == f"import math\n\n{program}"


@needs_bubblewrap
@pytest.mark.parametrize(
    ("row", "program"),
    [
        ({"test_list": ["assert twice(3) == 6"]}, "def twice(n):\n    return n * {}"),
        ({"input_output": {"inputs": ["3"], "outputs": ["6"]}}, "n = int(input())\nprint(n * {})"),
    ],
)
@pytest.mark.parametrize("factor", [2, 3], ids=["right", "wrong"])
def test_code(row, program, factor):
    program = program.format(factor)
    around = [
        f"You can call it like this:\n{fenced('print(twice(3))  # 6')}",
        "A check:\n" + fenced("import unittest\ndef test_twice():\n    assert twice(1) == 7\ntest_twice()"),
        "Try it:\n" + fenced("n = int(input('A number? '))\nprint(twice(n))"),
        f"Run it with:\n{fenced('python twice.py', 'bash')}",
        f"It prints:\n{fenced('6', '')}",
        "In the shell:\n" + fenced(">>> twice(3)\n6"),
        *(f"One line is:\n{fenced(line)}" for line in program.splitlines()),
    ]
    replies = [wordy(seed, fenced(program), around, around) for seed in range(100)]
    assert set(verdicts(CodeTask(), Problem("?", "", row=row), replies)) == {factor == 2}


@pytest.mark.parametrize("form", ["{}", "**{}**", "Verdict: {}", "Final answer: {}."])
@pytest.mark.parametrize(("word", "other"), [("yes", "no"), ("no", "yes")])
def test_a_judges_words(form, word, other):
    around = [f"For example, a reply of {other} would be another matter.", "No doubt the question is a fair one."]
    for seed in range(50):
        message = {"content": wordy(seed, form.format(word), around, around)}
        assert _read_verdict({"choices": [{"finish_reason": "stop", "message": message}]}) is (word == "yes")
