"""A reply that loops is ended early, by every sampler alike, and honest repetition is not."""

import json
import re

import numpy as np
import pytest

from lit_reason.records import Rollout
from lit_reason.sampling.loops import loop_end, until_loop
from lit_reason.sampling.sampler import Request, Sampling, TextRollout
from lit_reason.sampling.scheduler import Sequence

SAMPLING = Sampling(1.0, 1.0, frozenset([0]))
REQUEST = Request(np.arange(50), (0,), 8000)
DOUBT = "Wait, perhaps I misread the problem. Let me add the 3 rows of 14 jars once more, and take away those sold.\n"
HONEST = {
    "table": "".join(f"| {row} | not yet checked by anyone on the team | pending | none |\n" for row in range(400)),
    "list": "".join(f"- Try n = {n}: it is not divisible by 7, so it does not work.\n" for n in range(400)),
    "code": "".join(f"def test_{n}():\n    assert solve(load(), strict=True) is not None\n\n" for n in range(300)),
    "grid": json.dumps([[0] * 30] * 30),
    "decimal": "0." + "142857" * 300,
}


def encode(text):
    """A token for each word, digit and sign."""
    return np.unique(re.findall(r" ?[A-Za-z]+|.", text, re.DOTALL), return_inverse=True)[1]


def looping(start, period, length):
    return np.concatenate([np.arange(start) + 10_000, np.resize(np.arange(period) + 1, length - start)])


def as_text(text, length):
    return TextRollout(stopped=True, text=text, length=length, prompt_length=50)


@pytest.mark.parametrize(
    ("start", "period", "prompt", "end"),
    [
        (0, 20, 50, 1024),
        (100, 20, 50, 1152),  # the first look after 100 + 1024
        (100, 700, 50, 2304),  # three copies
        (100, 3, 50, 4224),  # it might be a grid
        (100, 20, 3000, 6144),  # it might be copied from the prompt
        (100, 2500, 50, None),
    ],
)
def test_where_a_loop_is_ended(start, period, prompt, end):
    assert loop_end(looping(start, period, 8000), prompt) == end


@pytest.mark.parametrize("burst", [1, 7, 16])
def test_the_engine_ends_a_loop_where_a_servers_reply_is_cut_and_both_count_the_limit(burst):
    tokens = np.append(looping(100, 20, 3000), 0)  # this one would have escaped
    [sequence] = Sequence.group(REQUEST, 0)
    while sequence.remaining:
        sequence.extend(tokens[len(sequence.tokens) :][:burst].tolist(), [0.0] * burst, SAMPLING)
    for rollout in sequence.rollout(), until_loop(Rollout(tokens, np.zeros(3001), True), REQUEST, SAMPLING):
        assert rollout.tokens.tolist() == tokens[:1152].tolist()
        assert (len(rollout.logprobs), rollout.stopped, rollout.unsampled) == (1152, False, 8000 - 1152)
        assert [rollout.within(limit).unsampled for limit in (1000, 2000)] == [0, 2000 - 1152]


def test_a_loop_that_came_as_text_is_cut_near_the_same_place():
    text = DOUBT * 200
    whole = as_text(text, len(encode(text)))
    rollout = until_loop(whole, REQUEST, SAMPLING)
    assert rollout.length == pytest.approx(loop_end(encode(text), 50), rel=0.2)
    assert text.startswith(rollout.text)
    assert (rollout.stopped, rollout.length + rollout.unsampled) == (False, 8000)
    assert until_loop(whole, REQUEST, Sampling(1.0, 1.0, frozenset(), ends_loops=False)) is whole


@pytest.mark.parametrize("kind", HONEST)
def test_honest_repetition_is_left_whole(kind):
    tokens = encode(HONEST[kind])
    assert len(tokens) > 1500 and loop_end(tokens, 50) is None
    assert until_loop(as_text(HONEST[kind], len(tokens)), REQUEST, SAMPLING).stopped


def test_of_real_replies_only_those_that_never_finished_are_ended(public_data):
    with (public_data / "responses/minerva_math_skyt1_long.jsonl").open() as file:
        replies = [json.loads(line)["response"] for line in file]
    ended = [text for text in replies if loop_end(encode(text), 100)]
    assert len(ended) >= 10
    assert all(text[-200:] in text[:-200] for text in ended)  # they were still looping at their limit
    with (public_data / "responses/aime_think.jsonl").open() as file:
        traces = [json.loads(line) for line in file]
    assert not any(loop_end(encode(trace["response"]), 100) for trace in traces if trace["label"])
