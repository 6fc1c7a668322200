from contextlib import nullcontext

import numpy as np
import pytest

from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.records import Problem, Prompt, Rollout
from lit_reason.sampling.sampler import Sampler, Sampling
from lit_reason.step.collector import Collector
from lit_reason.step.forcing import Forcing
from lit_reason.tasks.choosing import make_task
from tests.bubblewrap import needs_bubblewrap
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

END = "<|end|>"


class InTurn(Sampler):
    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.asked = tokenizer, list(replies), []

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        (request,), tokens = requests, self.tokenizer.encode(self.replies.pop(0))
        self.asked.append((self.tokenizer.decode(request.prompt_tokens).partition("assistant\n")[2], request.limit))
        tokens = np.array(tokens[: request.limit], dtype=np.int32)
        return [[Rollout(tokens, np.zeros(len(tokens)), tokens[-1] == self.tokenizer.eos_token_id)]]


def forced(task, *replies, golds=("7",), tokenizer=None, window=9999, limit=99):
    tokenizer = tokenizer or byte_tokenizer()
    stops, sampler = frozenset([tokenizer.eos_token_id]), InTurn(tokenizer, replies)
    collector = Collector(PromptEncoder(PromptFormat(), tokenizer, stops), sampler, make_task(task))
    prompt = Prompt(tuple(Problem("Sum?", gold) for gold in golds), 0)
    [(_, replies)] = collector.replies(
        [(0, prompt)], 1, lambda _: limit, Sampling(1, 1, stops), False, Forcing(window), lambda _: None
    )
    [group] = collector.grade([replies], drafts=False)
    assert not sampler.replies
    return group, sampler.asked


@pytest.mark.parametrize(
    ("task", "head", "written", "ending", "answer"),
    [
        ("math", "<think>so \\boxed{5}", "\n</think>\n\nAnswer1: \\boxed{", f"7}}{END}", "7"),
        ("math", "It is \\boxed{5} or", "\n\nAnswer1: \\boxed{", "7}\nWait, \\boxed{8}", "7"),
        ("math", "<think>Answer1: \\boxed{7}", "\n</think>\n\nAnswer1: \\boxed{", "7" * 32, None),
        ("number", "3 + 4 =", "\n\nThe final answer is", ":\n\n7. Step 2", "7"),
        ("number", "3 + 4 =", "\n\nThe final answer is", f":\n$$\n7\n$${END}", "7"),
        ("number", "3 + 4 = 7 and", "\n\nThe final answer is", f" unknown{END}", None),
        ("number", "<think>a</think>So", "\n\nThe final answer is", " about 3 + 4 + 7", None),  # it may go on
        ("exact", "<think>hm", "\n</think>\n\n", f"7{END}", "7"),
        ("exact", "Let me see", "\n\nFinal answer:", f" 7{END}", "7"),
    ],
)
def test_only_the_forced_part_is_read_and_all_of_it_is_counted(task, head, written, ending, answer):
    group, asked = forced(task, head, ending)
    assert asked[1][0] == head + written
    assert (group.answers, bool(group.correct[0, 0])) == (((answer,),), answer == "7")
    assert group.lengths[0] == group.segment_tokens[0, 0] == len(head + written + ending.replace(END, "."))
    assert not group.rollouts[0].stopped


@pytest.mark.parametrize("reply", [f"No idea.{END}", "Answer1: \\boxed{7} and so"])
def test_a_reply_that_stopped_or_has_answered_is_left_alone(reply):
    assert forced("math", reply)[0].lengths[0] == len(reply.replace(END, "."))


def test_in_a_packed_reply_each_missing_answer_is_forced_in_turn():
    head = "### Problem 1\nAnswer1: \\boxed{1}\n### Problem 2\nSo"
    group, asked = forced("math", head, "2}\nMore", f"9}}{END}", golds="123")
    assert asked[2][0] == f"{head}\n\n### Problem 2\nAnswer2: \\boxed{{2}}\n\n### Problem 3\nAnswer3: \\boxed{{"
    assert group.correct.tolist() == [[True, True, False]]
    assert group.lengths[0] == len(asked[2][0]) + len("\nMore") + 3


@pytest.mark.parametrize(
    ("words", "opened", "head", "written"),
    [
        (["[THINK]", "[/THINK]"], "", "[THINK]hm", "\n[/THINK]\n\n"),
        ([], "<think>\n", "hm", "\n</think>\n\n"),
        (
            ["<|channel|>"],
            "",
            "<|channel|>analysis<|message|>hm",
            "\n<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_the_thinking_is_closed_with_the_models_own_mark(words, opened, head, written):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("assistant\n", f"assistant\n{opened}"), words)
    group, asked = forced("exact", head, f"7{END}", tokenizer=tokenizer)
    assert (asked[1][0], group.answers) == (opened + head + written, (("7",),))


def test_a_reply_that_would_fill_the_context_is_cut_soon_enough_to_answer():
    group, asked = forced("number", "." * 999, f" 7{END}", window=200, limit=999)
    assert len(group.prompt_tokens) + len(asked[1][0]) + asked[1][1] <= 200
    assert (asked[1][1], group.answers) == (16, (("7",),))


@pytest.mark.parametrize(("head", "written"), [("<think>hm", "\n</think>\n\n"), ("3 + 4", "\n\nFinal answer:")])
def test_a_reward_function_sees_the_whole_forced_reply(head, written):
    def whole(completions, **_):
        seen.extend(completions)
        return [float(each.endswith(f"{written}7")) for each in completions]

    seen = []
    assert forced(whole, head, f"7{END}")[0].correct.all()
    assert f"{head}{written}7" in seen


@needs_bubblewrap
@pytest.mark.parametrize(("head", "gap"), [("<think>```\nx", "\n</think>\n\n"), ("```python\nx =", "\n```\n\n")])
def test_a_program_is_forced_in_a_block_of_its_own(head, gap):
    ending = "a = 1. \nb = 2\n```\nOr:\n```\nc"
    group, asked = forced("code", head, ending, limit=len(head))
    assert asked[1] == (f"{head}{gap}```python\n", 512)
    assert group.answers == (("a = 1. \nb = 2",),)
