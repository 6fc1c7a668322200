"""Packing for any task: N problems under numbered headers, and the reply cut at those headers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lit_reason.errors import require
from lit_reason.grading.markers import HEADER, THINK_TAG
from lit_reason.grading.prompt_format import listed
from lit_reason.grading.segments import Span
from lit_reason.records import Message, Problem
from lit_reason.tasks.fences import blocks

MISSING = "the reply has no answer"
CUT_OFF = "the reply was cut off before its answer"

_INSTRUCTION = "Answer the problems below in order. Start each answer with its header, like `### Problem 1`."
_END_OF_HEADER = re.compile(r"[:：.]?[*_]{0,3}[:：]?(?!\S)|[:：]|")
_ONE_AT_A_TIME = "set --data.problems_per_prompt and --eval.problems_per_prompt to 1"


@dataclass(frozen=True)
class Piece:
    """What one reply holds for one of its problems."""

    answer: str | None  # what `predict` returns, and what an evaluation scores
    error: str | None  # why the answer is missing, or unfinished
    span: Span | None  # its segment's characters; None if the reply never reached the problem
    text: str  # see `Completion.text`
    draft: str | None = None  # what training credits where there is no answer


def shared_part(problem: Problem) -> str | None:
    """Problems can share a prompt if this is equal. None for one that must go alone."""
    return None if problem.tools or problem.messages[-1]["role"] != "user" else problem.context


def require_packable(problems: Sequence[Problem], name: str) -> None:
    shared = set(map(shared_part, problems))
    cause = "have tools, or do not end with the user" if None in shared else "differ before their last turn"
    require(
        len(problems) == 1 or (len(shared) == 1 and None not in shared),
        f"the chats in {name} cannot share a prompt, because they {cause}: {_ONE_AT_A_TIME}",
    )


def pack(chats: Sequence[list[Message]]) -> list[Message]:
    """One chat stays as it is. Several keep the turns that they share, and their last turns become one list."""
    earlier = chats[0][:-1]
    if len(chats) == 1:
        return chats[0]
    require(
        all(chat[:-1] == earlier and isinstance(chat[-1]["content"], str) for chat in chats),
        f"chats can share a prompt only if they end in text and their earlier turns are the same: {_ONE_AT_A_TIME}",
    )
    return [*earlier, {"role": "user", "content": f"{_INSTRUCTION}\n\n{listed([c[-1]['content'] for c in chats])}"}]


def cut(
    text: str, count: int, stopped: bool, in_think: bool, fenced: bool = False
) -> list[tuple[Span | None, str, bool]]:
    """Each problem's segment, what is said there outside the thinking, and whether the model finished saying it."""
    masked = mask_thinking(text, in_think)
    if count == 1:
        return [((0, len(text)), _unmasked(masked), stopped)]
    code = blocks(masked) if fenced else []
    headers = [each for each in HEADER.finditer(masked) if not any(b.start <= each.start() < b.end for b in code)]
    pieces: dict[int, tuple[Span | None, str, bool]] = {}
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        end = following.start() if following else len(text)
        said = _unmasked(_END_OF_HEADER.sub("", masked[header.end() : end], count=1))
        # A model may copy the list before it answers, so the later of two headers counts.
        pieces[int(header["number"]) - 1] = (header.start(), end), said, stopped or following is not None
    return [pieces.get(number, (None, "", stopped)) for number in range(count)]


def mask_thinking(text: str, in_think: bool) -> str:
    """The text with null characters in place of its thinking, so that every place in it stays the same."""
    parts, done = [], 0
    for tag in THINK_TAG.finditer(text):
        if tag[1]:
            parts.append("\0" * (tag.end() - done - 1) + "\n")
            done = tag.end()
        elif not in_think:
            parts.append(text[done : tag.start()])
            done = tag.start()
        in_think = not tag[1]
    return "".join(parts) + ("\0" * (len(text) - done) if in_think else text[done:])


def _unmasked(text: str) -> str:
    return text.replace("\0", "").strip()
