import pytest

from lit_reason.errors import UserError, require
from lit_reason.records import EvalSample, Problem
from lit_reason.tasks import Completion, ExactTask, FunctionTask, Task
from lit_reason.tasks.instructions import InstructionsTask, instruction_problems
from lit_reason.tasks.probing import Probe


def probe(task, problems, replies):
    answers = [task.read(reply, 1)[0][0].answer for reply in replies]
    correct = task.grade(list(map(Completion, problems, replies, answers)))[1]
    rows = [
        EvalSample(n, 0, n, 0, 1, problem.question, problem.gold, None, answers[n], correct[n], 1, 1, 1, False, reply)
        for n, (problem, reply) in enumerate(zip(problems, replies, strict=True))
    ]
    return Probe(task, problems, rows).run()


def scorer(rule, calls=None):
    def score(completions, wanted, **_):
        (calls if calls is not None else []).extend(completions)
        return [float(rule(reply, own)) for reply, own in zip(completions, wanted, strict=True)]

    return FunctionTask(score)


def problems(wanted, golds=True):
    return [Problem(f"Item {n}?", own if golds else "", row={"wanted": own}) for n, own in enumerate(wanted)]


WORDS = [f"w{n}." for n in range(200)]


@pytest.mark.parametrize("golds", [True, False])
@pytest.mark.parametrize(
    "rule",
    [lambda reply, own: True, lambda reply, own: reply.endswith("."), lambda reply, own: reply in own],
    ids=["always", "any reply in the format", "the empty reply"],
)
def test_a_scorer_that_passes_wrong_replies_is_doubted(rule, golds):
    assert "cannot tell right from wrong" in probe(scorer(rule), problems(WORDS, golds), WORDS).doubt


def test_a_sound_scorer_costs_few_calls():
    calls = []
    found = probe(scorer(lambda reply, own: reply == own, calls), problems(WORDS), WORDS)
    assert (found.doubt, found.faults) == (None, {})
    assert len(calls) == 200 + 2 * 48  # the replies themselves, then an empty one and another's for 48 rows


@pytest.mark.parametrize("golds", [True, False])
def test_a_label_that_is_right_by_chance_is_no_fault(golds):
    wanted = ["spam" if n % 10 == 0 else "ham" for n in range(200)]
    replies = [f"Mail {n} is {own}" for n, own in enumerate(wanted)]
    found = probe(scorer(lambda reply, own: reply.endswith(f" {own}")), problems(wanted, golds), replies)
    assert (found.doubt, found.faults) == (None, {})


class Options(Task):
    """A gold is the text of an option, and a reply gives its letter."""

    def score(self, answer, problem):
        return float(answer == problem.row["wanted"])


def test_two_options_whose_golds_are_their_texts_are_no_fault():
    letters = ["B" if n % 5 == 0 else "A" for n in range(200)]
    asked = [Problem(f"Item {n}?", f"text {n}", row={"wanted": own}) for n, own in enumerate(letters)]
    found = probe(Options(), asked, letters)
    assert (found.doubt, found.faults) == (None, {})


def test_a_function_that_raises_on_a_wrong_reply_does_not_pass_it():
    found = probe(scorer(lambda reply, own: {own: True}[reply]), problems(WORDS), WORDS)
    assert (found.doubt, found.faults) == (None, {})


def test_raising_on_one_reply_does_not_hide_that_the_others_pass():
    lenient = scorer(lambda reply, own: {own: True}[reply] if own.endswith("0.") else True)
    assert "cannot tell right from wrong" in probe(lenient, problems(WORDS), WORDS).doubt


def test_a_judge_that_is_down_leaves_no_lasting_doubt():
    class Down(Task):
        def score_all(self, completions):
            require(len(completions) == len(WORDS), "the judge gave no verdict")
            return [1] * len(completions)

    with pytest.raises(UserError, match="gave no verdict"):
        probe(Down(), problems(WORDS), WORDS)


def test_every_row_that_cannot_fail_is_found():
    wanted = ["." if n % 10 == 0 else word for n, word in enumerate(WORDS)]
    found = probe(scorer(lambda reply, own: own in reply), problems(wanted), WORDS)
    assert (found.doubt, found.faults) == (None, dict.fromkeys(range(0, 200, 10), "cannot fail"))


def test_every_row_whose_gold_fails_is_found_but_no_row_that_is_only_hard():
    wanted = [word.upper() if n % 10 == 0 else word for n, word in enumerate(WORDS)]
    replies = [word if n % 3 else "no idea" for n, word in enumerate(WORDS)]
    found = probe(scorer(lambda reply, own: reply.lower() == own), problems(wanted), replies)
    assert found.faults == dict.fromkeys(range(0, 200, 10), "cannot pass")


def test_a_gold_need_not_be_in_the_format_of_a_reply():
    replies = [f"<a>{word if n % 3 else '?'}</a>" for n, word in enumerate(WORDS)]
    found = probe(scorer(lambda reply, own: reply.split("<a>")[1] == f"{own}</a>"), problems(WORDS), replies)
    assert (found.doubt, found.faults) == (None, {})


def test_one_gold_for_all_rows_is_no_fault_of_the_scorer():
    found = probe(ExactTask(), problems(["7"] * 20), ["7"] * 20)
    assert (found.doubt, found.faults) == (None, {})


def test_each_general_instruction_passes_its_example_and_fails_a_bare_answer():
    task, shipped = InstructionsTask(), instruction_problems()
    assert [task.score(problem.gold, problem) for problem in shipped] == [1] * 48
    for reply in ("42", "3 + 4 = 7", "I do not know.", "word " * 20_000):
        assert not any(task.score(reply, problem) for problem in shipped)
    found = probe(task, shipped, [problem.gold for problem in shipped])
    assert (found.doubt, found.faults) == (None, {})
