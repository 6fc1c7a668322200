"""Related problems stay on one side of the split, and other skills keep their own prompts."""

from dataclasses import replace
from types import SimpleNamespace

from lit_reason.compression.sets import SplitDataModule, count, lowest, split_sets
from lit_reason.data.clusters import clustered
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.records import Problem
from lit_reason.settings import EvalProtocol
from lit_reason.step.collector import Collector
from lit_reason.tasks import ExactTask
from lit_reason.tasks.instructions import SET_NAME, InstructionsTask


def conversation(number, turns=4):
    chat = []
    for turn in range(turns):
        chat.append({"role": "user", "content": f"Turn {turn} about order {number}?"})
        yield Problem(chat[-1]["content"], str(number), chat=tuple(chat))
        chat.append({"role": "assistant", "content": "Yes."})


def golds(sets):
    return {problem.gold for problems in sets.values() for problem in problems}


def test_a_conversation_stays_on_one_side():
    train = [problem for number in range(100) for problem in conversation(number)]
    split = split_sets({"chats": train}, {}, {}, True, 0.02, EvalProtocol())
    parts = [golds(each) for each in (split.training, split.choosing, split.judging)]
    assert list(map(len, parts)) == [50, 10, 40]
    assert len(set().union(*parts)) == 100
    assert (split.choosing_size.problems, split.judging_size.problems) == (40, 160)
    assert golds(lowest(split.judging, 40)) == parts[2]  # a smaller test set still takes every conversation


def test_near_copies_of_the_users_own_sets_leave_training():
    train = [Problem(f"What is {n} squared?", str(n * n)) for n in range(30)]
    val, test = ([replace(each, question=f"Q7. {each.question}") for each in own] for own in (train[:10], train[10:15]))
    split = split_sets({"a": train}, {"b": val}, {"c": test}, False, 0.02, EvalProtocol())
    assert split.training == {"a": train[15:]}


def test_a_group_with_most_of_the_problems_is_trained_on():
    train = [Problem(f"What is {n}?", str(n), group_value="big" if n < 90 else "") for n in range(100)]
    assert count(split_sets(clustered({"a": train}), {}, {}, True, 0.02, EvalProtocol()).training) >= 90


def test_the_test_set_gets_a_second_sample_unless_it_is_greedy():
    train = {"a": [Problem(f"What is {n}?", "1") for n in range(400)]}
    sizes = [split_sets(train, {}, {}, True, 0.2, EvalProtocol(temperature=t)).judging_size for t in (0.6, 0)]
    assert [(size.problems, size.samples) for size in sizes] == [(66, 2), (66, 1)]


def test_other_skills_are_asked_with_their_own_prompt():
    rows = [{"question": f"Item {n}?", "answer": str(n)} for n in range(30)]
    data = SplitDataModule(train=rows, test=[{"question": "Hello?", "answer": "Hi"}])
    data.margin, data.task = 0.1, ExactTask()
    data.setup("fit")
    encoder = SimpleNamespace(wording=PromptFormat(instruction="Give only the code."))
    collector = Collector(encoder, None, data.task, tasks=data.tasks | {SET_NAME: InstructionsTask()})
    instructed = {
        use: "Give only the code." in str(collector.chat(problems[:1]).messages)
        for use, sets in (data.split.named | data.split.other_skills).items()
        for problems in sets.values()
    }
    assert instructed == {"training": True, "choosing": True, "judging": True, "test": False, "general": False}
    assert list(data.split.general) == [SET_NAME]
