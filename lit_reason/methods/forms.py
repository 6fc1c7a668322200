"""The shorter forms of a right reply, which the task grades in turn."""

from collections.abc import Iterator
from typing import NamedTuple

from lit_reason.methods.sentences import Sentences, ThinkingReply
from lit_reason.methods.waste import closings, select, statements
from lit_reason.records import Problem

# Most right replies are to easy problems, and would teach the hard ones to stop after one step.
_TIMES_WITH_STEPS = 3


class Form(NamedTuple):
    text: str
    times: int = 1  # that it is learned


def without_thinking(sentences: Sentences, problem: Problem, filler: set[str]) -> Iterator[Form]:
    choices, results = select(sentences.texts, problem, filler, sentences.before_last_block)
    for kept in choices:
        yield Form(sentences.only(set(kept)), _TIMES_WITH_STEPS if results > 1 else 1)


def with_thinking(reply: ThinkingReply, cut: int, problem: Problem, keeps_said: bool) -> Iterator[Form]:
    """Where the thinking has stated the answer, the rest of the reply need only repeat it."""
    thinking = reply.thinking.first(cut)
    start = thinking.reply + reply.closing
    if statements(thinking.texts, problem) and not keeps_said:
        for closing in closings(reply.said.texts, problem):
            yield Form(start + reply.said.paragraph_of(closing).strip())
    yield Form(start + reply.said.reply)
