"""The answer that a reply in prose commits to, for `number`, `choice`, `label` and `exact`."""

import random

import pytest

from lit_reason.records import Problem
from lit_reason.tasks import Completion
from lit_reason.tasks.choosing import make_task

KILN = "A kiln fires 14 pots a day. How many does it fire in 6 days?"
LEMONS = "A box holds 9 lemons. How many are in 4 boxes?"
LABELS = ["billing", "other", "shipping", "tech_support"]


def answer_of(task, reply, question):
    return task.read(reply, 1, questions=[question])[0][0].answer


def is_right(task, reply, gold, question="?"):
    task = make_task(task)
    return task.grade([Completion(Problem(question, gold), reply, answer_of(task, reply, question))])[1][0]


@pytest.mark.parametrize(
    ("question", "reply", "number"),
    [
        (KILN, "14 × 6 = 84, so the kiln fires \\(\\boxed{84}\\) pots in 6 days.", "84"),
        (KILN, "14 × 6 = 84.\n\nThe kiln fires **84** pots over the 6 days.", "84"),
        (KILN, "It fires **84 pots**. That fills 7 shelves.", "84"),
        (KILN, "**Step 1:** it fires **14** a day.\n**Step 2:** 14 * 6 = 84", "84"),
        (KILN, "14 * 6 = 84\n#### 84\n\nQuestion: A hen lays 2 eggs a day. In 5 days?\nAnswer: 10\n#### 10", "84"),
        (KILN, "I first got \\boxed{84}, but I now think it is \\boxed{90}.", "90"),
        (KILN, "The rate is \\boxed{14}.\n\nAnswer: 84", "84"),
        (KILN, "The answer is 74. Wait, 14 * 6 = 84.", "84"),
        (KILN, "Answer: First, one day gives 14 pots.\nThen 6 days give 84.", "84"),
        (KILN, "The answer is the product of 14 and 6.\n14 * 6 = 84", "84"),
        (KILN, "14 * 6 = 74. Let me check: 14 * 6 = 84.\nIt fires 84 pots.", "84"),
        (KILN, "It fires 84 pots (14 for each of 6 days, or 7 dozen).", "84"),
        (KILN, "It fires 84 pots, not 74.", "84"),
        (KILN, '{"answer": 84, "confidence": 0.9}', "84"),
        (KILN, "<answer>84</answer> in 6 days", "84"),
        (KILN, "\\boxed{n = \\$1{,}250 \\text{ a day}}", "1250"),
        (KILN, "1. Take 14.\n2. Multiply to get 84.\n3. Done.", "84"),
        (LEMONS, "Therefore, 36 lemons are in 4 boxes.", "36"),
        (LEMONS, "So, in 4 boxes there are 36 lemons.", "36"),
        (LEMONS, "So, 36 lemons fill the 4 cartons.", "36"),
        ("", "So, 36 lemons are in 4 boxes.", "36"),
        ("Ten crates hold 100 jars. How many in each?", "So 20 jars fill all 10 crates.", "20"),
        ("Tom has 10 apples and eats 5 apples.", "10 - 5 = 5. He has 5 apples of the 10 apples left.", "5"),
        ("What is 8 - 4?", "Take 4 from 8.\n4", "4"),
        ("", "So he has 5 left. He buys 3 more, which makes 8.", "8"),
        ("", "x = 5 because 3 + 2", "5"),
        ("", "答案是-42", "-42"),
        ("", "It is 3/4 or 0.75.", "0.75"),
        ("", "It is either 6 or 7.", None),
        ("", "The answer is 6 pots, or maybe 7 pots.", None),
        ("", "It is 6. Or 7.", None),
        ("", "The answer is not 7.", None),
        ("", "It is between 6 and 7.", None),
        (LEMONS, "The answer is 4 boxes * 9 lemons = 36 lemons.", "36"),
        (LEMONS, "Answer: 4 boxes hold 36.", "36"),
        (LEMONS, "It is 36 - a lot.\nIn other words, 4 boxes times 9.", "36"),
        ("", "-\\boxed{5}", None),
        ("", "\\boxed{9 \\times 4}", None),
    ],
)
def test_the_number_that_a_reply_commits_to(question, reply, number):
    assert answer_of(make_task("number"), reply, question) == number


@pytest.mark.parametrize(
    ("reply", "value", "part"),
    [
        ("It makes $36\\,000$ bolts.", "36000", "0"),
        ("It makes $36,\\!000$ bolts.", "36000", "36"),
        ("It makes 36\N{THIN SPACE}500 bolts.", "36500", "500"),
        ("That is 3½ hours.", "3.5", "3"),
        ("There are 1.2 million people.", "1200000", "1.2"),
        ("The side is $\\boxed{\\sqrt{5}}$.", "\\sqrt{5}", "5"),
        ("The side is $2\\sqrt{5}$ cm.", "\\sqrt{20}", "5"),
        ("It is \\boxed{6} or \\boxed{7}.", "6, 7", "7"),
        ("1/2^3", "0.125", "0.5"),
        ("(-2)^2", "4", "-2"),
        ("2**10", "1024", "10"),
        ("10^(-3)", "0.001", "-3"),
        ("3 / 4", "0.75", "4"),
        ("1.5/3", "0.5", "3"),
        ("It starts at 3:30.", "3:30", "30"),
        ("5 million", "5 million", "5"),
    ],
)
def test_a_number_is_read_whole(reply, value, part):
    assert is_right("number", reply, value)
    assert not is_right("number", reply, part)


@pytest.mark.parametrize(
    ("gold", "gradable"), [("42", True), ("$1,250", True), ("\\sqrt{2}", True), ("# 42", False), ("Ann", False)]
)
def test_a_gold_that_no_number_matches_is_known(gold, gradable):
    assert make_task("number").gradable(Problem("?", gold)) is gradable


# For each task: its question, its gold, a wrong answer, ways to give an answer, and text that gives none.
WORDINGS = {
    "number": (
        KILN,
        "84",
        "74",
        ["{}", "\\boxed{{{}}}", "The answer is {}.", "It fires **{}** pots.", "So, {} pots are fired in 6 days."],
        [
            KILN,
            "We know that the kiln fires 14 pots a day.",
            "That is the total for 6 days.",
            "Check: 84 / 6 = 14.",
            "Let me verify.\n\n74 + 10 = 84",
            "For example, in 2 days the answer would be 28.",
            "Note that a week has 7 days.",
            "Would you like 3 more problems?",
        ],
    ),
}


@pytest.mark.parametrize("name", WORDINGS)
def test_harmless_text_changes_no_verdict(name):
    question, gold, wrong, forms, harmless = WORDINGS[name]
    task = make_task({"name": name, "args": {"labels": LABELS}} if name == "label" else name)
    draw = random.Random(0)
    for _ in range(300):
        said = draw.choice([gold, wrong])
        before, after = (draw.sample([*harmless, "I hope this helps!"], draw.randint(0, 3)) for _ in range(2))
        reply = draw.choice(["\n", "\n\n"]).join([*before, draw.choice(forms).format(said), *after])
        assert is_right(task, reply, gold, question) is (said == gold), reply
