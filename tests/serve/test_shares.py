import pytest

from lit_reason.serve.protocol import Said
from lit_reason.serve.shares import sections, whole
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import make_task

QUESTIONS = ["How many apples?", "How many pears?", "How many plums?"]
H1, H2, H3 = (f"\n### Problem {number}\n" for number in (1, 2, 3))
A1, A2, A3 = (f"Answer{number}: \\boxed{{{number}0}}" for number in (1, 2, 3))
B1, B2, B3 = (f"Answer: \\boxed{{{number}0}}" for number in (1, 2, 3))
C1, C2, C3 = (f"```python\n# Problem {number}\nprint({number})\n```" for number in (1, 2, 3))


def told(task, text, stopped=True, in_think=False):
    task = make_task(task)
    pieces, _ = task.read(text, 3, stopped=stopped, in_think=in_think)
    found = list(sections(text, task, QUESTIONS, pieces, stopped, in_think))
    assert not any(each and each.thinking for each in found)
    return [each and each.content for each in found]


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("number", f"Sure.{H1}It is 5.{H2}6 pears{H3}7", ["It is 5.", "6 pears", "7"]),
        ("choice", f"{H1}It is (B).{H2}A{H3}**C**", ["It is (B).", "A", "**C**"]),
        ("json", f'{H1}```json\n{{"a": 1}}\n```{H2}[2]{H3}none', ['```json\n{"a": 1}\n```', "[2]", None]),
        ("exact", f"<think>{H1}x{H2}y{H3}z</think>{H1}a{H2}<think>a, c</think>b{H3}c", ["a", "b", "c"]),
        ("number", f"{H1}5\n2. There are 6.{H3}7", [None, None, "7"]),  # or the first would be told 6
        ("number", f"{H1}5{H2}99{H2}6{H3}7", [None] * 3),
        ("number", f"{H1}5{H2}6{H3}7{H2}99{H3}99", [None] * 3),
        ("number", f"{H1}5{H2}As in problem 1, 6{H3}7", ["5", None, "7"]),
        ("number", f"{H1}How many pears? 6{H2}How many pears? 6{H3}7", [None, "How many pears? 6", "7"]),
        ("number", f"{H1}5{H2}6{H3}7\nAnswer 1: 5", ["5", "6", None]),
        ("number", f"{H1}5{H2}6{H3}7\n\n---\n**Summary**\nApples: 5, pears: 6, plums: 7", ["5", "6", "7"]),
        ("number", f"{H1}5{H2}6{H3}7\n\nSo there are 7 plums, 5 apples and 6 pears.", ["5", "6", None]),
        ("number", f"{H1}5{H2}6{H3}It is 7.\nEnjoy the apples and pears!", ["5", "6", "It is 7."]),
        ("number", f"{H1}5{H2}6{H3}Let me count.\n\nIt is 7.", ["5", "6", "Let me count.\n\nIt is 7."]),
        ("code", f"{H1}{C1}{H2}{C2}{H3}{C3}\nThese count apples and pears.", [C1, C2, C3]),
        ("math", f"{H1}{A1}{H2}{A2}{H3}\\boxed{{30}}\nAll: 10, 20, \\boxed{{30}}", [B1, B2, "\\boxed{30}"]),
        (
            "number",
            f"{H1}As in problem 17, 5{H2}The answer 6: six{H3}7",
            ["As in problem 17, 5", "The answer 6: six", "7"],
        ),
        ("number", f"{H1}Problem 1: Apples? 5{H2}\n**Problem 2:** 6{H3}7", ["Apples? 5", "6", "7"]),
        ("code", f"{H1}{C1}{H2}{C2}{H3}{C3}", [C1, C2, C3]),
        ("code", f"{H1}{C1}\n{C2}{H3}{C3}", [None, None, C3]),
        ("code", f"{H1}{C1.removesuffix('```')}{H2}{C2}{H3}{C3}", [None, None, C3]),  # the first block holds the second
        ("number", "5, 6 and 7", [None] * 3),
        ("math", f"{H1}So.\n{A1}{H2}**{A2}**{H3}${A3}$.\nAll: 10, 20, 30", [f"So.\n{B1}", f"**{B2}**", f"${B3}$."]),
        ("math", f"<think>{H1}x {A1}{H2}y {A2}{H3}z {A3}</think>{H1}{A1}{H2}{A2}{H3}{A3}", [B1, B2, B3]),
        ("math", f"{H1}{A1}\nNow the pears.\n{A2}{H3}{A3}", [B1, None, B3]),
        ("math", f"{H1}\\boxed{{10}}\nPears: \\boxed{{20}}{H3}{A3}", [None, None, B3]),
        ("math", f"{H1}x{H2}y{H3}z\n{A1}\n{A2}\n{A3}", [None] * 3),
    ],
)
def test_a_caller_gets_only_text_that_is_surely_theirs(task, text, expected):
    assert told(task, text) == expected


def test_free_text_that_goes_on_to_the_other_questions_is_told_to_nobody():
    text = f"{H1}Few.{H2}Some.{H3}Lots.\n\nI hope that this helps with the apples and pears."
    pieces, _ = Task().read(text, 3)
    assert list(sections(text, Task(), QUESTIONS, pieces, True, False)) == [Said("Few."), Said("Some."), None]


def test_a_reply_that_was_cut_gives_only_finished_sections_and_no_thinking():
    assert told("number", f"{H1}5{H2}6{H3}7", stopped=False) == ["5", "6", None]
    assert told("number", f"{H1}5{H2}6{H3}7", stopped=False, in_think=True) == [None] * 3
    assert told("math", f"<think>{H1}{A1}{H2}{A2}{H3}", stopped=False) == [None] * 3


def test_a_caller_who_was_alone_gets_all():
    math, exact = make_task("math"), make_task("exact")
    assert whole(f"Hm.</think>{H1}So.\n{A1}", math, True, True, False) == Said(f"So.\n{B1}", "Hm.")
    assert whole("<think>Hm, and", exact, False, False, False) == Said("", "Hm, and", stopped=False)
    call = 'Wait.<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    assert whole(call, exact, True, False, True) == Said("Wait.", tool_calls=({"name": "f", "arguments": {"x": 1}},))
    assert whole(call, exact, True, False, False) == Said(call)
