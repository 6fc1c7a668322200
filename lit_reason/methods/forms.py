"""The shorter forms of a right reply, which the task grades in turn."""

from collections.abc import Iterator
from typing import NamedTuple

from lit_reason.methods.cuts import Cut
from lit_reason.methods.sentences import Sentences, ThinkingReply
from lit_reason.methods.waste import calculated_in, closings, select, statements
from lit_reason.records import Problem

# Most right replies are to easy problems, and would teach the hard ones to stop after one step.
_TIMES_WITH_STEPS = 3


class Form(NamedTuple):
    text: str
    times: int = 1  # that it is learned
    forks: tuple[str, ...] = ()  # the starts of the text whose next token decides whether the thinking goes on


def without_thinking(sentences: Sentences, problem: Problem, filler: set[str]) -> Iterator[Form]:
    choices, results = select(sentences.texts, problem, filler, sentences.before_last_block)
    for kept in choices:
        yield Form(sentences.only(set(kept)), _TIMES_WITH_STEPS if results > 1 else 1)


def with_thinking(reply: ThinkingReply, cut: Cut, problem: Problem, keeps_said: bool) -> Iterator[Form]:
    """The answer is worked out once: in the thinking, or for an easy problem in what is said."""
    said = reply.said
    calculation = calculated_in(said.texts, problem)
    # A model that guessed right would learn to guess, so being right with no thinking is not enough.
    if cut.is_easy and calculation is not None:
        start = reply.opening + reply.closing.lstrip()
        forks = [reply.opening]
        shorter = [said.through_paragraph_of(calculation).rstrip()]
    else:
        thinking = reply.thinking.first(cut.sentences)
        start = thinking.reply + reply.closing
        forks = [reply.opening, thinking.reply, thinking.reply + reply.closing.removesuffix(reply.closing.lstrip())]
        repeats = closings(said.texts, problem) if statements(thinking.texts, problem) else []
        shorter = [said.paragraph_of(number).strip() for number in repeats]
    for ending in [said.reply] if keeps_said else [*shorter, said.reply]:
        yield Form(start + ending, forks=tuple(forks))
