"""Telling a reply that goes round in circles from one that is only long.

A reply is ended only for word-for-word repetition, since a table or a list repeats all but its numbers. The rule reads
nothing but the reply and its prompt's length, so it ends the same replies in the engine and after any server. An ended
reply counts as its whole limit, which is what it would cost in production.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Request, Sampling, TextRollout

_EVERY = 128  # tokens between two looks
_COPIES = 3  # of one passage, in a row
_LONGEST_PASSAGE = 2048  # tokens
_SHORTEST_LOOP = 1024  # tokens
_SHORTEST_PLAIN_LOOP = 4096  # tokens, for a passage that may be a row of a grid
_PLAIN = 16  # such a passage has fewer distinct tokens
_MATCHED = 256  # the last tokens, whose previous copy gives the passage's length
_PIECE = re.compile(r" ?[^\W\d]{1,8}|.", re.DOTALL)  # about a token, for a reply that came as text

_WINDOW = 256  # the last tokens
_PHRASE = 4  # tokens
_MOST_NEW = 0.4  # a loop that counts up still has some new phrases

AnyRollout = TypeVar("AnyRollout", bound=Rollout)


def ends_in_loop(tokens: Sequence[int] | np.ndarray, prompt_length: int) -> bool:
    """Whether a reply is to be ended after these tokens."""
    if len(tokens) % _EVERY or len(tokens) < _SHORTEST_LOOP:
        return False
    recent = np.asarray(tokens[-_LONGEST_PASSAGE - _MATCHED :], np.int32)
    previous = recent[:-1].tobytes().rfind(recent[-_MATCHED:].tobytes())
    if previous < 0:
        return False
    period = len(recent) - _MATCHED - previous // recent.itemsize
    plain = len(np.unique(recent[-period:])) < _PLAIN
    shortest = _SHORTEST_PLAIN_LOOP if plain else _SHORTEST_LOOP
    span = max(shortest, _COPIES * period, 2 * prompt_length)  # it may be copying out a prompt that repeats itself
    return len(tokens) >= span and np.array_equal(tokens[-span:-period], tokens[period - span :])


def until_loop(rollout: AnyRollout, request: Request, sampling: Sampling) -> AnyRollout:
    """A server's whole reply, as the engine would have ended it."""
    if not sampling.ends_loops:
        return rollout
    if isinstance(rollout, TextRollout):
        pieces = _PIECE.findall(rollout.text)
        if not (end := loop_end(np.array([hash(piece) % 2**31 for piece in pieces]), rollout.prompt_length)):
            return rollout
        length = rollout.hidden + (rollout.length - rollout.hidden) * end // len(pieces)
        unsampled = max(request.limit, rollout.length) - length
        return replace(rollout, text="".join(pieces[:end]), length=length, stopped=False, unsampled=unsampled)
    if not (end := loop_end(rollout.tokens, len(request.prompt_tokens))):
        return rollout
    return replace(rollout.within(end), unsampled=request.limit - end)


def loop_end(tokens: np.ndarray, prompt_length: int) -> int | None:
    """After how many tokens a whole reply would have been ended, if at all."""
    ends = range(_SHORTEST_LOOP, len(tokens), _EVERY)
    return next((end for end in ends if ends_in_loop(tokens[:end], prompt_length)), None)


def is_looping(tokens: Sequence[int] | np.ndarray) -> bool:
    """A looser guess, for a reply that met its limit: would it fill a higher one too?"""
    tail = np.asarray(tokens[-_WINDOW:])
    if len(tail) < _WINDOW // 2:
        return False
    phrases = np.lib.stride_tricks.sliding_window_view(tail, _PHRASE)
    return len(np.unique(phrases, axis=0)) < _MOST_NEW * len(phrases)
