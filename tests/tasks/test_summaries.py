"""A packed reply's closing summary is not the last problem's answer."""

import pytest

from lit_reason import Predictor
from lit_reason.records import Problem, Prompt
from lit_reason.sampling.sampler import Sampling
from lit_reason.sampling.server import ServerSampler
from lit_reason.tasks import Task
from lit_reason.tasks.choosing import make_task
from lit_reason.tasks.summaries import without_doubtful_answers
from tests.faulty_server import FaultyServer
from tests.sampling.test_server import collector_for

QUESTIONS = ["How many apples?", "How many pears?", "How many plums?"]
H1, H2, H3 = (f"\n### Problem {number}\n" for number in (1, 2, 3))
PACKED = f"{H1}15{H2}16{H3}17\n\nSo there are 17 plums, 15 apples and 16 pears."


def answers(task, text, count=3):
    pieces, _ = task.read(text, count, questions=QUESTIONS[:count])
    return [each.answer for each in without_doubtful_answers(text, task, QUESTIONS[:count], pieces, False, False)]


@pytest.mark.parametrize(
    "summary",
    [
        "\n\nSo there are 17 plums, 15 apples and 16 pears.",
        " plums. That makes 15 apples and 16 pears.",
        "\n\n---\n**Summary**\n- Plums: 17\n- Pears: 16\n- Apples: 15",
        "\n\nIn summary, the pears came to 16.",
        "\n\nFinal answers: 15, 16, 17 (48 in all)",
        "\n\n1. 15\n2. 16\n3. 17\n\nThat is 48 fruits.",
        "\n\n| Fruit | Count |\n|---|---|\n| plums | 17 |\n| apples | 15 |\n| pears | 16 |",
        "\n\nThe largest was in problem 2, with 16.",
        "\n\nProblem 1: 15, Problem 2: 16, Problem 3: 17",
    ],
)
def test_no_problem_gets_a_number_from_the_summary(summary):
    found = answers(make_task("number"), f"{H1}15{H2}16{H3}17{summary}")
    assert all(answer in (own, None) for answer, own in zip(found, ["15", "16", "17"], strict=True))
    assert found.count(None) <= 1


@pytest.mark.parametrize(
    ("task", "text", "count", "expected"),
    [
        (make_task("number"), f"{H1}15{H2}16\nWe have 16 pears and 15 apples.", 2, ["15", None]),
        (make_task("number"), f"{H1}15{H2}16{H3}17\nThe answers are 15, 16 and 17.", 3, ["15", "16", "17"]),
        (make_task("number"), f"{H1}15{H2}16{H3}One box has 15.\n15 + 2 = 17\nOverall, 17.", 3, ["15", "16", "17"]),
        (make_task("number"), f"{H1}15\nAnd the pears are 16.{H3}17", 3, [None, None, "17"]),
        (make_task("number"), f"{H1}15{H3}17", 3, ["15", None, "17"]),
        (Task(), f"{H1}Few.{H2}Some.\n\nSo problem 1 had fewer.", 2, ["Few.", None]),
        (Task(), f"{H1}Few.{H2}Some.\n\nOverall, enough.", 2, ["Few.", "Some.\n\nOverall, enough."]),
        (
            make_task("math"),
            f"{H1}\\boxed{{15}}{H2}\\boxed{{16}}\nAnswers: \\boxed{{16}}, \\boxed{{15}}",
            2,
            ["15", None],
        ),
        (make_task("math"), f"{H1}x{H2}y\nAnswer2: \\boxed{{16}}\nAnswer1: \\boxed{{15}}", 2, ["15", "16"]),
    ],
)
def test_an_answer_stands_only_if_it_is_the_same_without_the_text_about_others(task, text, count, expected):
    assert answers(task, text, count) == expected


@pytest.mark.parametrize(
    "closing",
    [
        "So Bob has 7 pets and Ann has $4,000 left.",
        "And Ann keeps 5200 - 1200 = 4000.",
        "The answer to the first problem is 4000.",
    ],
)
def test_another_problems_answer_is_known_however_it_comes_up(closing):
    task = make_task("number")
    questions = ["Ann earns 5200 and pays 1200. What is left?", "Bob has 3 cats and 4 dogs. How many pets?"]
    text = f"{H1}5200 - 1200 = 4000.{H2}3 + 4 = 7 pets.\n\n{closing}"
    pieces = without_doubtful_answers(text, task, questions, task.read(text, 2, questions=questions)[0], False, False)
    assert [(each.answer, each.draft) for each in pieces] == [("4000", None), (None, "7")]


def test_a_closing_list_of_all_the_answers_is_nobodys_answer():
    values = f'{H1}{{"a":1}}{H2}{{"b":2}}\n\nAll together:\n[{{"a":1}},{{"b":2}}]'
    assert answers(make_task("json"), values, 2) == ['{"a": 1}', None]
    assert answers(make_task("choice"), f"{H1}A{H2}B\n\nFinal answer: A, B", 2) == ["A", None]


def test_predict_asks_again_alone_an_evaluation_counts_no_answer_and_training_credits_the_problems_own():
    with FaultyServer(lambda prompt: PACKED if "apples" in prompt else "17") as server:
        sampler = ServerSampler(server.url, route="chat")
        with Predictor("m", sampler=sampler, problems_per_prompt=3, device="cpu", task="number") as predictor:
            found = predictor.predict(QUESTIONS)
        collector, stop_ids = collector_for(server)
        collector.task = make_task("number")
        prompt = Prompt(tuple(Problem(question, "17") for question in QUESTIONS), seed=0)
        ((_, reply),) = collector.stream([(0, prompt)], lambda _: 999, Sampling(1, 1, stop_ids), lenient=False)
        evaluated, trained = (next(collector.grade([[reply]], drafts)) for drafts in (False, True))
    assert [(each.answer, each.attempts) for each in found] == [("15", 1), ("16", 1), ("17", 2)]
    assert (evaluated.answers, trained.answers) == ((("15", "16", None),), (("15", "16", "17"),))
