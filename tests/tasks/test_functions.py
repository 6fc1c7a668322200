import asyncio
import functools
import math
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lit_reason.errors import UserError
from lit_reason.records import Problem
from lit_reason.tasks import Completion, FunctionTask, Task
from lit_reason.tasks.choosing import make_task, stored_settings

CHAT = ({"role": "user", "content": "a?"},)
ASKED = Problem("a?", "7", chat=CHAT, row={"prompt": list(CHAT), "label": "x"}, source="mine")


def grade(function, *replies, problem=ASKED, tokens=(4, 5), in_think=False, **settings):
    task = FunctionTask(function, **settings)
    pieces = [task.read(reply, 1, in_think=in_think)[0][0] for reply in replies or ["x"]]
    run = {"step": 3, "max_steps": 9, "epoch": 1.5}
    return task.grade([Completion(problem, piece.text, piece.answer, np.array(tokens), **run) for piece in pieces])


def test_a_trl_function_gets_what_trl_gives():
    def spy(**given):
        seen.update(given)
        return [1.0]

    seen = {}
    grade(spy, "<think>hm</think>x")
    assert seen["completions"] == [[{"role": "assistant", "content": "<think>hm</think>x"}]]
    assert (seen["prompts"], seen["label"], seen["completion_ids"]) == ([list(CHAT)], ["x"], [[4, 5]])
    assert vars(seen["trainer_state"]) == {"global_step": 3, "max_steps": 9, "epoch": 1.5}
    grade(spy, problem=Problem("a?", ""))
    assert (seen["prompts"], seen["completions"]) == (["a?"], ["x"])
    grade(spy, '<tool_call>{"name": "f", "arguments": {}}</tool_call>', problem=Problem("a?", "", None, CHAT, ({},)))
    assert seen["completions"][0][0]["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {}}}]


def test_trls_own_reward_function_runs_unchanged():
    from trl.rewards import think_format_reward

    assert grade(think_format_reward, "<think>hm</think>x", "x")[0] == [1, 0]


def contains_gold(solution_str, ground_truth):
    return float(ground_truth in solution_str)


def contains_label(completions, label, **_):
    return [float(gold in completion[0]["content"]) for completion, gold in zip(completions, label, strict=True)]


@pytest.mark.parametrize(("function", "gold"), [(contains_gold, "7"), (contains_label, "x")])
def test_an_answer_that_stands_only_in_the_thinking_earns_nothing(function, gold):
    hidden = [f"<think>{gold}</think>No idea.", f"{gold}</think>No idea.", f"<think>{gold}", f"Hm.<think>{gold}"]
    assert grade(function, *hidden, f"<think>hm</think>{gold}") == ([0, 0, 0, 0, 1], [False] * 4 + [True])
    assert grade(function, f"It is {gold}", in_think=True) == ([0], [False])


def test_thinking_keeps_its_format_and_its_cost():
    def strict_format(solution_str):
        return float(bool(re.fullmatch(r"(?s)<think>\n.+\n</think>\n<answer>.+</answer>", solution_str)))

    reply = "<think>\nFirst this.\n\nThen that.\n</think>\n<answer>7</answer>"
    assert grade(strict_format, reply)[0] == [1]
    assert grade(lambda solution_str: -len(solution_str), reply)[0] == [-len(reply)]


def test_several_functions_with_weights():
    from trl.rewards import think_format_reward

    both, replies = [think_format_reward, contains_label], ["<think>hm</think>x", "<think>hm</think>y", "x"]
    assert grade(both, *replies) == ([2, 1, 1], [True, False, False])
    assert grade(both, *replies, weights=[0.25, 1], pass_score=0.8) == ([1.25, 0.25, 1], [True, False, True])
    assert grade([contains_label, lambda **_: [None]]) == ([1], [True])
    assert math.isnan(grade([lambda **_: [None]] * 2)[0][0])
    with pytest.raises(UserError, match="one weight for each function"):
        grade(both, weights=[1])


def test_several_functions_are_stored_by_name():
    names = f"{__name__}.contains_label,{__name__}.contains_gold"
    assert make_task([contains_label, contains_gold]).name == names
    again = make_task(stored_settings(make_task({"name": names, "args": {"weights": [2, 1]}})))
    assert again.grade([Completion(ASKED, "x", "x")])[0] == [2]
    assert stored_settings(make_task(contains_gold))["args"] is None


def test_a_servers_count_of_tokens_serves_for_length_and_for_nothing_else():
    from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

    overlong = get_soft_overlong_punishment(max_completion_len=100, soft_punish_cache=20)
    assert grade(overlong, tokens=[-1] * 90)[0] == [-0.5]
    for function, tokens in ((get_repetition_penalty_reward(), [-1] * 90), (overlong, [])):
        with pytest.raises(UserError, match="reads completion_ids"):
            grade(function, tokens=tokens)


def test_verls_batch_form():
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, extra_infos) == (["mine"] * 2, [ASKED.row] * 2)
        return [{"score": float(reply == gold)} for reply, gold in zip(solution_strs, ground_truths, strict=True)]

    assert grade(compute_score, "7", "8") == ([1, 0], [True, False])


def test_a_verl_function_gets_what_verl_gives():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": -0.5, "acc": True} if solution_str == "x" else 2

    seen, row = [], {"data_source": "s", "reward_model": {"ground_truth": {"n": 1}}, "extra_info": {"index": 0}}
    assert grade(compute_score, "x", "y", problem=Problem("a?", "", row=row)) == ([-0.5, 2], [True, True])
    grade(compute_score)
    assert seen[::2] == [("s", "x", {"n": 1}, {"index": 0}), ("mine", "x", "7", ASKED.row)]


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor])
def test_correct_is_from_the_pass_score(container):
    assert grade(lambda **_: container([-1, 0.5, 1.0]), *"abc") == ([-1, 0.5, 1], [False, False, True])
    assert grade(lambda **_: container([-1, 0.5, 1.0]), *"abc", pass_score=0.5)[1] == [False, True, True]


def test_none_is_no_score_and_unfinished_thinking_is_never_correct():
    scores, correct = grade(lambda **_: [None, 1], "x", "<think>x")
    assert math.isnan(scores[0])
    assert correct == [False, False]


def test_an_async_function_runs_inside_a_notebooks_loop():
    async def slow(completions):
        await asyncio.sleep(0)
        return [1] * len(completions)

    async def cell():
        return grade(slow)

    assert asyncio.run(cell()) == ([1], [True])


def test_a_function_cannot_change_the_data():
    grade(lambda prompts, **_: [prompts[0][0].clear()])
    assert ASKED.chat[0]["content"] == "a?"


def stubborn(**_):
    try:
        time.sleep(30)
    except:  # noqa: E722
        return [0]


def with_its_own_alarm(**_):
    signal.alarm(0)
    time.sleep(30)


async def waits(**_):
    await asyncio.sleep(30)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: 1 / 0, "raised ZeroDivisionError"),
        (lambda **_: exit(0), "raised SystemExit"),
        (lambda **_: [math.nan], "gave the score nan"),
        (lambda **_: [math.inf], "gave the score inf"),
        (lambda **_: ["1"], "gave the score '1'"),
        (lambda **_: [1, 1], "for 1 completions"),
        (lambda **_: 1.0, "for 1 completions"),
        (lambda **_: None, "for 1 completions"),
        (lambda solution_str: {"acc": 1}, "gave the score {'acc': 1}"),
        (lambda **_: re.match(r"(a+)+b", "a" * 60), "no score within 0.05 s"),
        *((function, "no score within 0.05 s") for function in (stubborn, with_its_own_alarm, waits)),
    ],
)
def test_a_fault_is_named_and_never_a_score(function, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        grade(function, timeout=0.05 if "within" in message else 60)
    assert function.__name__ in str(caught.value)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_outside_the_main_thread_too():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, lambda **_: [1]).result() == ([1], [True])
        with pytest.raises(UserError, match="no score within"):
            pool.submit(grade, lambda **_: time.sleep(2), timeout=0.05).result()


def test_a_missing_column_is_refused_before_any_scoring():
    with pytest.raises(UserError, match=r"'labels'.*it is given prompt, label"):
        FunctionTask(lambda completions, labels, **_: []).check([ASKED])


class Starts(Task):
    def __init__(self, letter="x"):
        self.letter = letter

    def score(self, answer, problem):
        return answer.startswith(self.letter)


def test_a_task_is_stored_by_name_and_a_function_is_not_imported_until_it_scores():
    task = make_task({"name": f"{__name__}.Starts", "pass_score": 0.5, "args": {"letter": "y"}})
    again = make_task(stored_settings(task))
    assert (again.letter, again.pass_score) == ("y", 0.5)
    assert again.description.endswith("Starts(letter='y', pass_score=0.5)")
    assert stored_settings(make_task(functools.partial(stubborn)))["name"] == f"function:{__name__}.stubborn"
    lost = make_task("function:no_such_module.score")
    assert lost.read("x", 1)[0][0].answer == "x"
    with pytest.raises(UserError, match=r"cannot import the task no_such_module\.score"):
        lost.check([ASKED])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("numbr", "no task 'numbr'"),
        ("math.pi", "neither a function nor a Task"),
        ({"name": "number", "schema": {}}, "cannot be built"),
        ({"pass_score": math.nan}, "pass_score"),
    ],
)
def test_a_bad_task_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        make_task(given)
