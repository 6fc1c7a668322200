from contextlib import nullcontext

import numpy as np
import pytest

from lit_reason.data.grouping import TrainingPrompts
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.records import Problem, Prompt, Rollout
from lit_reason.rl.rewards import Reward
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler, Sampling
from lit_reason.step.collector import Collector
from lit_reason.tasks import MathTask
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer, load_policy

TOKENIZER = byte_tokenizer(words=["Answer", "\n\n###"])
END = TOKENIZER.eos_token_id
SAMPLING = Sampling(1.0, 1.0, frozenset([END]))
PROMPT = Prompt((Problem("3 + 4?", "7"), Problem("1 / 2?", "0.5")), seed=0)
FIRST, SECOND = "### Problem 1\nSo.\nAnswer 1: \\boxed{7}\n", "### Problem 2\nAnswer 2: \\boxed{\\frac{1}{2}}"


class Scripted(Sampler):
    def __init__(self, replies):
        self.replies, self.requests = replies, []

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        self.requests += requests
        return [[Rollout(np.array(r), np.zeros(len(r)), r[-1] == END) for r in self.replies] for _ in requests]


def collector_for(sampler, tokenizer=TOKENIZER):
    return Collector(PromptEncoder(PromptFormat(), tokenizer, [END]), sampler, MathTask())


def bytewise(text):
    """Tokens that the tokenizer itself would not choose for this text."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def graded(*replies, tokenizer=TOKENIZER, prompt=PROMPT, lenient=False):
    collector = collector_for(Scripted(replies), tokenizer)
    [(_, read)] = collector.replies([(0, prompt)], len(replies), lambda _: 999, SAMPLING, lenient, None, lambda _: None)
    return next(collector.grade([read], drafts=True))


def test_a_group_is_graded_and_only_a_stopped_tidy_reply_is_well_formed():
    whole = bytewise(FIRST + SECOND)
    group = graded([*whole, END], whole, whole[:-1], bytewise(FIRST), [*bytewise(SECOND), END], [END])
    assert group.correct.tolist() == [[1, 1], [1, 1], [1, 0], [1, 0], [0, 1], [0, 0]]
    assert group.reached.tolist() == [[1, 1], [1, 1], [1, 1], [1, 0], [0, 1], [0, 0]]
    assert group.well_formed.tolist() == [1, 0, 0, 0, 0, 0]
    assert group.answers[0] == ("7", "\\frac{1}{2}")


def test_a_rollout_keeps_its_sampled_ids_with_no_end_token_added():
    cut = bytewise(FIRST)
    assert cut != TOKENIZER.encode(FIRST)
    group = graded(cut, [*cut, END])
    assert [rollout.tokens.tolist() for rollout in group.rollouts] == [cut, [*cut, END]]
    assert group.lengths.tolist() == [len(cut), len(cut) + 1]


@pytest.mark.parametrize("encode", [bytewise, TOKENIZER.encode])
@pytest.mark.parametrize("preamble", ["", "Let us see ✓\n", "<think>é</think>"])
def test_segments_are_mapped_to_the_sampled_tokens(encode, preamble):
    parts = [encode(preamble), encode(FIRST.replace("So", "答案 🙂")), [*encode(SECOND), END]]
    group = graded([token for part in parts for token in part])
    start, middle, end = np.cumsum([len(part) for part in parts])
    assert group.spans[0].tolist() == [[start, middle], [middle, end]]
    assert group.outside_tokens.tolist() == [start]
    assert group.texts[0] == (preamble + FIRST.replace("So", "答案 🙂"), SECOND)


def test_a_character_of_several_tokens_stays_whole_at_an_edge():
    first = bytewise("<think>\n" + FIRST + SECOND + " 🙂")
    assert graded([*first, *bytewise("</think>"), END]).spans[0, 1, 1] == len(first)


def test_a_token_that_straddles_an_edge_is_counted_once():
    reply = TOKENIZER.encode(FIRST + "\n" + SECOND)
    edge = reply.index(TOKENIZER.convert_tokens_to_ids("\n\n###")) + 1
    assert graded(reply).spans[0].tolist() == [[0, edge], [edge, len(reply)]]


def test_pieces_join_to_the_reply_when_problems_come_out_of_order():
    group = graded(bytewise(f"{SECOND}\n{FIRST}"))
    assert "".join(group.texts[0]) == f"{SECOND}\n{FIRST}"
    assert group.segment_tokens.tolist() == [[len(FIRST), len(SECOND) + 1]]


def test_a_template_that_opens_think_keeps_format_reward_and_partial_credit():
    tokenizer = byte_tokenizer(CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    finished = [*bytewise(f"Hmm, \\boxed{{9}}?</think>\n{FIRST}{SECOND}"), END]
    musing = bytewise("Perhaps \\boxed{7} and then \\boxed{0.5}")  # unlabelled, and still inside the block
    group = graded(finished, bytewise(FIRST), musing, tokenizer=tokenizer)
    assert Reward()(group, 1, 999) == pytest.approx([1.1, 0.5, 0])
    assert graded(musing).correct.all()


def test_prose_counts_only_in_lenient_mode():
    reply, prompt = [*bytewise("The answer is 7."), END], Prompt(PROMPT.problems[:1], 0)
    assert [graded(reply, prompt=prompt, lenient=mode).correct.item() for mode in (False, True)] == [False, True]


def test_a_long_prompt_is_skipped_and_the_others_are_whole():
    sampler, long = Scripted([[END]]), Prompt((Problem("x" * 900, "7"),), 0)
    collector = collector_for(sampler)
    groups = collector.collect([long, PROMPT, long], 1, lambda length: 8 * (length < 900), SAMPLING)
    assert [group and group.prompt for group in groups] == [None, PROMPT, None]
    (request,) = sampler.requests
    assert TOKENIZER.decode(request.prompt_tokens.tolist()) == collector.encoder.render(collector.chat(PROMPT.problems))
    assert np.array_equal(groups[1].prompt_tokens, request.prompt_tokens)


def test_another_seed_step_round_place_or_member_gives_other_samples(tiny_llama):
    collector = collector_for(BuiltinSampler(), byte_tokenizer())

    def samples(seed=0, step=0, stream=0):
        prompts = TrainingPrompts(PROMPT.problems[:1], 1, seed).draw(step, 2, stream)  # the same text every time
        groups = collector.collect(prompts, 3, lambda _: 6, SAMPLING)
        return [tuple(rollout.tokens) for group in groups for rollout in group.rollouts]

    with collector.sampler.serving(load_policy(tiny_llama)):
        assert samples() == samples()
        assert len({*samples(), *samples(seed=1), *samples(step=1), *samples(stream=1)}) == 24
