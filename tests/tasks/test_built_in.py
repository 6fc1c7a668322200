import json

import pytest

from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import PromptFormat, WorkedProblem
from lit_reason.records import Problem
from lit_reason.tasks import Completion, JsonTask, MathTask
from lit_reason.tasks.choosing import make_task
from lit_reason.tasks.packing import CUT_OFF, MISSING, require_packable

SYSTEM = {"role": "system", "content": "You sort mail."}
CAPITAL = "Capital of France?\n(A) Rome\n(B) Paris\n(C) Oslo"


def is_right(task, reply, gold, question="?", **how):
    task = make_task(task)
    (piece,), _ = task.read(reply, 1, questions=[question], **how)
    return task.grade([Completion(Problem(question, gold), piece.text, piece.answer)])[1][0]


def chatting(question, *earlier, **fields):
    return Problem(question, "", chat=(*earlier, {"role": "user", "content": question}), **fields)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("7 + 7 = 14 caps.", "14"),
        ("It is $1,250.50.", "1250.50"),
        ("So 9-3", None),
        ("She owes -$5 now", "-5"),
        ("x = −2.5", "-2.5"),
        ("It is \N{EN DASH}5", "-5"),
        ("Pages 10\N{EN DASH}12", None),
        ("\\frac{-1}{2}", "\\frac{-1}{2}"),
        ("It goes 1, 2, 300", "300"),
        ("The area is 12 cm^2.", "12"),
        ("3 litres of H2O", "3"),
        ("It is 3/4 full", "3/4"),
        ("\\boxed{\\frac{3}{4}}", "\\frac{3}{4}"),
        ("2 1/2 cups", "2\\frac{1}{2}"),
        ("about .5", ".5"),
        ("Well...5", "5"),
        ("6e3 m", "6e3"),
        ("**42**", "42"),
        ("No idea.", None),
    ],
)
def test_a_number_is_returned_without_its_dress(reply, number):
    assert make_task("number").answer(reply) == number


@pytest.mark.parametrize(
    ("task", "reply", "gold", "right"),
    [
        ("number", "It is 14.0.", "14", True),
        ("number", "14, or rather 15", "14", False),
        ("number", "3/4", "0.75", True),
        ("number", "There are 2^10.", "1024", True),
        ("number", "There are 2^10.", "2", False),
        ("number", "$2^{-2}$ of it", "0.25", True),
        ("number", "2¹⁰ ways", "1024", True),
        ("number", "$1.5 \\times 10^{3}$ m", "1500", True),
        ("number", "3 × 10⁻² m", "0.03", True),
        ("number", "3*10^5", "300000", True),
        ("number", "3 x 10^5", "300000", True),
        ("number", "3 · 10^5", "300000", True),
        ("number", "3\\,\\times\\,10^5", "300000", True),
        ("number", "3 × 10^5", "10", False),
        ("number", "$90^\\circ$", "90", True),
        ("number", "12 m²", "12", True),
        ("number", "<think>14</think>Fifteen.", "14", False),
        ("number", "<think>15</think>14", "14", True),
        ("number", "<think>so 14", "14", False),
        ("exact", " spam\n", "spam", True),
        ("exact", "Spam", "spam", False),
        ("exact", "1.0", "1", False),
        ("exact", "<think>ham?</think>\n\nspam", "spam", True),
        ("exact", "ham?</think>spam", "spam", True),
        ("json", 'Sure:\n```json\n{"b": [1.0, 2], "a": null}\n```', '{"a": null, "b": [1, 2]}', True),
        ("json", '{"a": true}', '{"a": 1}', False),
        ("json", '{"a": "1"}', '{"a": 1}', False),
        ("json", "[2, 1]", "[1, 2]", False),
        ("json", '{"a": 2} No: {"a": 1}', '{"a": 1}', True),
        ("json", '{"outer": {"a": 1}', '{"a": 1}', False),
        ("json", '<think>{"a": 1}</think>None.', '{"a": 1}', False),
        ("json", "true", "true", True),
        ("json", "[" * 5000, "[]", False),
    ],
)
def test_a_reply_is_scored_after_its_thinking(task, reply, gold, right):
    assert is_right(task, reply, gold) is right


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        *((reply, True) for reply in ("B", "(B)", "**B**", "b.", "B. Paris", "Paris", "\\boxed{B}", "Answer: B")),
        *((reply, True) for reply in ("Not (A).\nThe answer is (B).", "I would pick (B).", "It must be option B.")),
        *((reply, False) for reply in ("A", "Rome", "(A) or (B)", "It is not (B).", "A capital is a city.")),
        ("(A) Rome\n(C) Oslo\n(B) Paris", False),
    ],
)
def test_a_choice(reply, right):
    assert is_right("choice", reply, "B", CAPITAL) is right


@pytest.mark.parametrize("task", ["number", "exact", "json", "choice"])
def test_a_reply_that_was_cut_off_has_not_answered(task):
    assert is_right(task, "14", "14")
    assert not is_right(task, "14", "14", stopped=False)
    assert not is_right(task, "14", "14", in_think=True)


def test_tool_calls_are_equal_in_any_spelling_and_order():
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "stop", "arguments": {}}]
    spelled = [
        {"id": "7", "type": "function", "function": c | {"arguments": json.dumps(c["arguments"])}} for c in calls
    ]
    gold, tags = json.dumps(spelled), [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    assert is_right("json", tags[1] + tags[0], gold)
    assert is_right("json", '{"name": "add", "parameters": {"a": 1.0}}', json.dumps(calls[0]))
    for wrong in (
        tags[0],
        "".join([*tags, tags[0]]),
        "".join(tags).replace("1", "2"),
        "".join(tags).replace("add", "x"),
    ):
        assert not is_right("json", wrong, gold)


def test_a_schema_must_fit_as_well(tmp_path):
    (tmp_path / "schema.json").write_text('{"required": ["a"]}')
    task = JsonTask(schema=str(tmp_path / "schema.json"))
    assert [is_right(task, text, text) for text in ('{"a": 1}', '{"b": 1}')] == [True, False]
    assert task.description == "json(schema={'required': ['a']})"
    with pytest.raises(UserError, match="no JSON Schema"):
        JsonTask(schema={"type": "thing"})
    with pytest.raises(UserError, match="no gold is JSON"):
        JsonTask().check([Problem("?", "spam")])


def test_one_chat_goes_untouched_and_several_share_their_start():
    task, first = make_task("exact"), chatting("Problem 2: \\boxed{1}?", SYSTEM)
    assert task.prompt([first], PromptFormat()) == list(first.chat)
    system, asking = task.prompt([first, chatting("b?", SYSTEM)], PromptFormat())
    assert system == SYSTEM
    assert asking["content"].endswith("\n\nProblem 1: Problem no. 2: \\framebox{1}?\n\nProblem 2: b?")


def test_only_wording_that_the_user_has_set_is_added():
    task, problem = make_task("exact"), chatting("a?", SYSTEM)
    assert task.prompt([problem], PromptFormat(instruction="Go."))[0]["content"] == "You sort mail.\n\nGo."
    assert task.prompt([Problem("a?", "")], PromptFormat(brief=True))[0]["content"].startswith("a?\n\nBe brief")
    with pytest.raises(UserError, match="are for math"):
        task.prompt([problem], PromptFormat(example=[WorkedProblem("1+1?", "Two.", "2")]))


def test_maths_keeps_every_turn_of_a_chat():
    told = [{"role": "user", "content": "A crate holds 6."}, {"role": "assistant", "content": "Noted."}]
    system, *rest = MathTask().prompt([chatting("Two crates?", SYSTEM, *told)], PromptFormat(instruction="Go."))
    assert system["content"] == "You sort mail.\n\nGo."
    assert rest == [*told, {"role": "user", "content": "Problem 1: Two crates?"}]


@pytest.mark.parametrize(
    "problems", [[chatting("a?", SYSTEM), chatting("b?")], [chatting("a?", tools=({"name": "add"},))] * 2]
)
def test_chats_that_cannot_share_a_prompt_are_refused(problems):
    with pytest.raises(UserError, match=r"chats in mail cannot share a prompt.*problems_per_prompt"):
        require_packable(problems, "mail")


@pytest.mark.parametrize(
    ("reply", "stopped", "expected", "in_format"),
    [
        ("### Problem 1\nx\n### Problem 2\ny\n### Problem 3\nz", True, ["x", "y", "z"], True),
        ("**Problem 1:** x\nProblem 2: y\n## Problem 3. z", True, ["x", "y", "z"], True),
        ("### Problem 1\nx\n### Problem 2\ny", False, ["x", CUT_OFF, CUT_OFF], False),
        ("### Problem 3\nz\n### Problem 1\nx", True, ["x", MISSING, "z"], False),
        ("<think>### Problem 2\nq</think>### Problem 1\nx\n### Problem 4\nw", True, ["x", MISSING, MISSING], False),
        ("### Problem 1\n<think>q</think>x\n### Problem 2\n<think>y", False, ["x", CUT_OFF, CUT_OFF], False),
        ("x\ny\nz", True, [MISSING] * 3, False),
    ],
)
def test_a_packed_reply_is_cut_at_its_headers(reply, stopped, expected, in_format):
    pieces, kept = make_task("exact").read(reply, 3, stopped=stopped)
    assert ([piece.answer or piece.error for piece in pieces], kept) == (expected, in_format)
