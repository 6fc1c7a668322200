"""The answer that a reply in prose commits to, for `number`, `choice`, `label` and `exact`."""

import json
import random
from pathlib import Path

import pytest

from lit_reason.cli.grade import grade
from lit_reason.errors import UserError
from lit_reason.records import Problem
from lit_reason.tasks import Completion
from lit_reason.tasks.choosing import make_task, stored_settings

CASES = Path(__file__).parents[1] / "fixtures" / "cases"
KILN = "A kiln fires 14 pots a day. How many does it fire in 6 days?"
LEMONS = "A box holds 9 lemons. How many are in 4 boxes?"
ORGAN = "Which organ filters blood to make urine?\n(A) liver\n(B) kidney\n(C) spleen\n(D) lung"
VIRUS = "Which is caught from food?\n(A) Hepatitis C\n(B) Hepatitis A\n(C) Hepatitis D\n(D) Hepatitis B"
HALF = "What is 1 - 0.5?\nA. $\\frac{1}{3}$\nB. $\\frac{1}{2}$\nC. 3\nD. -3"
TICKET = "I was charged twice, and the shipping was slow."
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
        ("", "It takes 5 days. So the answer is (A).", None),
        pytest.param("", "Then x = 4.\n" * 200 + "So we need", None, id="broken off"),
        pytest.param("", "Then x = 4.\n" * 200 + "So y = 5", "5", id="long"),
        ("", "\\boxed{9 \\times 4}", None),
        ("", "72/8", None),
        ("", "\\boxed{\\frac{72}{8}}", None),
        ("", "Each gets 7 sweets, which is 72/8.", "7"),
        ("", "It is half of 72.", None),
        (KILN, "The answer is **84** pots (14 × 6).", "84"),
        (KILN, "**Answer: 84** pots", "84"),
        ("", "Answer: 2 ** 10", "2^{10}"),
        (KILN, "**Given:** **14** pots, **6** days.\nIt fires 84 pots.", "84"),
        (KILN, "84\n\nWe multiply the 14 by 6.", "84"),
        (KILN, "It fires 84 pots.\n\nConfidence: 95%", "84"),
        ("Tom has 9 apples and eats 2.", "Tom has 9 apples, so the number when he has eaten is 9 - 2 = 7.", "7"),
        (KILN, "\\boxed{84}\nWait, that is wrong. It is 74.", "74"),
        (KILN, "Final answer: 74. Actually, the answer is 84.", "84"),
        (KILN, "\\boxed{84}\nWait, is 84 / 6 = 14? Yes.", "84"),
        ("", "It is negative 9.", "-9"),
        ("", "More than 9.", None),
        ("", "9 is not the answer.", None),
        ("", "About 8 to 9 sweets.", None),
        ("", "The answer is 9, 10, 11", None),
        ("", "It rose from 8 to 9.", "9"),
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


@pytest.mark.parametrize(
    ("question", "reply", "letter"),
    [
        *(
            (ORGAN, reply, "B")
            for reply in (
                "Answer: B (kidney)",
                "Answer: B - kidney",
                "So the answer is B, kidney.",
                "The final answer is **B** (kidney).",
                "Its rate is $\\boxed{v = 3}$ l/h.\n\nAnswer: B",
                "Urine is made in the nephrons. Therefore, option B is correct.",
                "B is the correct answer.",
                "The answer is most likely B.",
                "The answer is B. A is wrong.",
                "The answer is b",
                "Answer: C\n\nWait, no. It is B.",
                "B. Because it has nephrons.",
                "**B. kidney**\n\nThe others:\n- **A** makes bile.\n- **D** exchanges gases.",
                "A. liver: makes bile.\nB. kidney: makes urine.\nC. spleen: stores blood.\nSo it is B.",
                "It is not (A) but (B).",
                "It is the kidney.",
                "The answer is A. Wait, that makes bile. It is B.",
                "\\boxed{\\text{(B) kidney}}",
                "答案：B",
                "尿液在肾单位中形成，所以答案是B。",
                "Der Urin entsteht in den Nephronen.\nAntwort: B",
                "Svar: B",
                "La respuesta correcta es B.",
                "(A) liver - This is incorrect.\n(B) kidney - This is correct.\n(C) spleen - No.",
                '{"answer": "B"}',
                "Nephrons make urine.\nANSWER: [B]",
            )
        ),
        *(
            (ORGAN, reply, None)
            for reply in (
                "The answer is B, or maybe C.",
                "Answer: B/C",
                "Either A or B",
                "B is unlikely.",
                "Answer: B, C",
                "Option B is incorrect.",
                "(B) is wrong",
                "Anything but (B)",
                "I don't think it is B.",
                "B. spleen",
                "The answer is B. spleen",
                "A\nC\nD\nB",
                "B\nA\nC\nD",
                "Vitamin B is good for you.",
                "It is kidney stones.",
            )
        ),
        (VIRUS, "The answer is B) Hepatitis A.", "B"),
        (VIRUS, "The answer is D) Hepatitis B.", "D"),
        (VIRUS, "Hepatitis B", "D"),
        (HALF, "(A) is too small, so it is \\boxed{0.5}.", "B"),
        (HALF, "Option C is far off. The answer is 1/2.", "B"),
        (HALF, "The answer is -3.", "D"),
        ("Which?\n(A) $x$\n(B) $\\frac{a}{2} + C$", "\\boxed{\\frac{a}{2}+ C}", "B"),
        ("Which? The options are in the picture.", "The answer is D) Hepatitis B.", "D"),
    ],
)
def test_the_option_that_a_reply_picks(question, reply, letter):
    assert [gold for gold in "ABCD" if is_right("choice", reply, gold, question)] == ([letter] if letter else [])


def test_a_gold_may_pick_several_options():
    replies = ["The answer is A, C and D.", "Answer: ACD", "Answer: A, C", "Answer: A, C or D"]
    assert [is_right("choice", reply, "ACD", ORGAN) for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("labels", "reply", "label"),
    [
        (LABELS, "Billing.", "billing"),
        (LABELS, "This is a billing issue", "billing"),
        (LABELS, "**Tech support**", "tech_support"),
        (LABELS, '{"reason": "no shipping fault, some other thing", "label": "billing"}', "billing"),
        (LABELS, "They mention shipping, but this is a billing issue.", "billing"),
        (LABELS, "Billing, not shipping.", "billing"),
        (LABELS, "Billing - the shipping came up only in passing.", "billing"),
        (LABELS, "I would file it under billing. The other complaint is minor.", "billing"),
        (LABELS, "The customer has a billing problem.", "billing"),
        (LABELS, "It is shipping. Actually, it is billing.", "billing"),
        (LABELS, "**Category:** billing\n\n**Reason:** the lesser complaint is shipping.", "billing"),
        (LABELS, "The topic is billing. The closing remark is about shipping.", "billing"),
        (LABELS, "The first remark is about shipping. Overall it leans towards billing.", "billing"),
        (LABELS, "It is billing, though the second half is about shipping.", "billing"),
        (LABELS, "It is hardly billing.", None),
        (LABELS, "Billing or shipping.", None),
        (LABELS, "Billing. Or maybe shipping.", None),
        (LABELS, "It is a billing issue or a shipping issue.", None),
        (LABELS, "It could be billing, but it could be shipping.", None),
        (LABELS, "This is not a billing issue.", None),
        (LABELS, "Billing is wrong.", None),
        (LABELS, "billing\nother\nshipping\ntech_support", None),
        (LABELS, "Rebilling.", None),
        (["not spam", "spam"], "This is not spam.", "not spam"),
        (["positive", "very positive"], "Very positive!", "very positive"),
        (["no", "yes"], "Yes, there is no problem.", "yes"),
        (["no", "yes"], "No, it is not.", "no"),
        (["-1", "0", "1"], "Label: -1", "-1"),
        (["A", "B"], "It is a clear B.", "B"),
        (["C", "C++"], "It is C++.", "C++"),
        (["正面", "负面"], "这条评论是负面的。", "负面"),
    ],
)
def test_the_label_that_a_reply_gives(labels, reply, label):
    assert make_task({"name": "label", "args": {"labels": labels}}).answer(reply) == label


def test_the_labels_are_learned_once_and_stored():
    task = make_task("label")
    task.prepare(Problem("?", gold) for gold in ("shipping", "billing", "Billing", "Tech support", "tech_support"))
    task.prepare([Problem("?", "refund")])
    stored = make_task(stored_settings(task))
    assert stored.labels == ["Billing", "shipping", "Tech support"]
    assert is_right(stored, "tech support", "tech_support")
    assert not stored.gradable(Problem("?", "refund"))


def test_the_model_is_told_the_labels_unless_the_prompt_names_them():
    task = make_task({"name": "label", "args": {"labels": ["ham", "spam"]}})
    (asked,) = task.messages(Problem("Buy spam now!", ""))
    assert asked["content"] == "Buy spam now!\n\nAnswer with one of these labels: ham, spam."
    chat = [{"role": "system", "content": "Say Spam or Ham."}, {"role": "user", "content": "Hello"}]
    assert task.messages(Problem("Hello", "", chat=tuple(chat))) == chat


def test_labels_that_cannot_be_classes_are_refused():
    for golds in (["spam"] * 5, [f"reply {number}" for number in range(50)]):
        with pytest.raises(UserError, match="no classes"):
            make_task("label").prepare(Problem("?", gold) for gold in golds)
    with pytest.raises(UserError, match="in quotes"):
        make_task({"name": "label", "args": {"labels": [True, False]}})
    with pytest.raises(UserError, match="no golds"):
        make_task("label").messages(Problem("?", ""))


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("It sells pills.\n**Answer:** spam", "spam", True),
        ("**Answer: spam**", "spam", True),
        ("Answer: **spam**", "spam", True),
        ("\\boxed{\\text{spam}}", "spam", True),
        ("Answer: **kwargs", "**kwargs", True),
        ("True", "true", True),
        ("Answer: Spam", "spam", False),
        ("Answer: spam or ham", "spam", False),
        ("The answer is blowing in the wind", "The answer is blowing in the wind", True),
        ("<think>Hm.</think>Q: Why?\nAnswer: So.", "Q: Why?\nAnswer: So.", True),
        ("Q: How?\nAnswer: So.", "Q: Why?\nAnswer: So.", False),
    ],
)
def test_an_exact_answer_may_be_marked(reply, gold, right):
    assert is_right("exact", reply, gold) is right


@pytest.mark.parametrize("task", ["number", "choice", "exact"])
def test_the_reported_replies(task, tmp_path):
    grade(str(CASES / "replies.jsonl"), task=task, output=str(tmp_path / "graded.jsonl"))
    rows = [json.loads(line) for line in (tmp_path / "graded.jsonl").read_bytes().splitlines()]
    own = [row for row in rows if row["task"] == task]
    assert own
    assert [row["response"] for row in own if row["correct"] != row["right"]] == []


def test_golds_with_a_stray_mark_are_reported(capsys):
    grade(str(CASES / "marked_golds.jsonl"), task="number")
    assert "warning: 2 with no usable gold" in capsys.readouterr().out


# For each task: its question, its gold, a wrong answer, ways to give an answer, and text that gives none.
WORDINGS = {
    "math": (
        KILN,
        "84",
        "74",
        ["Answer1: \\boxed{{{}}}", "It fires $\\boxed{{{}}}$ pots in 6 days."],
        [KILN, "Check: 84 / 6 = 14.", "For example, in 2 days the answer would be 28."],
    ),
    "number": (
        KILN,
        "84",
        "74",
        [
            *("{}", "\\boxed{{{}}}", "The answer is {}.", "The answer is **{}** pots."),
            *("It fires **{}** pots.", "So, {} pots are fired in 6 days."),
        ],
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
    "choice": (
        ORGAN,
        "B",
        "C",
        ["{}", "\\boxed{{{}}}", "The answer is ({}).", "**{}**", "So option {} is correct."],
        [
            ORGAN,
            "A human has two of these.",
            "Option A is wrong, as the liver makes bile.",
            "Check: (D) exchanges gases.",
            "For example, for bile the answer would be A.",
            "Note that vitamin C leaves in urine.",
        ],
    ),
    "label": (
        TICKET,
        "billing",
        "other",
        ["{}", "Label: {}", "This is a {} issue.", "**{}**", "The answer is {}."],
        [
            TICKET,
            "The labels are billing, other, shipping and tech_support.",
            "It is not tech support.",
            "Check: nothing here is about tech support.",
            "For example, a lost parcel would be shipping.",
        ],
    ),
    "exact": (
        TICKET,
        "billing",
        "other",
        ["\\boxed{{{}}}", "Answer: {}", "<answer>{}</answer>"],
        [TICKET, "Check: billing fits.", "For example, for a lost parcel the answer is shipping."],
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
