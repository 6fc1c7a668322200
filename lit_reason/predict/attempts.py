"""A reply's share for each of its problems: an answer that can be trusted, its reasoning and its tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lit_reason.grading.markers import Marker, find_markers
from lit_reason.grading.reply import read_reply
from lit_reason.grading.segments import Span
from lit_reason.step.replies import Reply

MISSING = "the reply has no answer"
CUT_OFF = "the reply was cut off before its answer"
MISPLACED = "the answer stands in another problem's solution"


@dataclass(frozen=True)
class Attempt:
    """One problem's share of one reply. It has either an answer or an error."""

    row: int
    answer: str | None
    error: str | None
    reasoning: str
    tokens: int
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class _Labelled:
    """A box with its label, under the header of `section`."""

    problem: int
    section: int | None
    box: Marker


def share_out(reply: Reply, rows: Sequence[int], in_think: bool) -> list[Attempt]:
    """`in_think` says that the reply starts inside a think block."""
    count, markers = len(rows), find_markers(reply.text)
    labelled = list(_labelled_boxes(markers))
    tokens = _whole_numbers(reply.segment_tokens)
    prompt_tokens = _whole_numbers([reply.prompt_length / count] * count)
    pieces = list(_pieces(reply.text, reply.reading.spans, again=True))
    attempts = []
    for position, (row, answer) in enumerate(zip(rows, reply.reading.answers, strict=True)):
        error = None if answer else MISSING
        if not reply.rollout.stopped and not (answer and _is_final(position, labelled, markers, in_think)):
            error = CUT_OFF
        elif answer and count > 1 and _is_misplaced(position, labelled, markers):
            error = MISPLACED
        reasoning = "".join(text for problem, text in pieces if problem in (position, None)).strip()
        answer = None if error else answer
        attempts.append(Attempt(row, answer, error, reasoning, tokens[position], prompt_tokens[position]))
    return attempts


def _labelled_boxes(markers: list[Marker]) -> Iterator[_Labelled]:
    section = None
    for marker, following in itertools.pairwise(markers):
        if marker.kind in ("header", "end_think"):
            section = marker.problem if marker.kind == "header" else None
        elif marker.kind == "label" and following.kind == "box":
            yield _Labelled(marker.problem, section, following)


def _is_final(position: int, labelled: list[_Labelled], markers: list[Marker], in_think: bool) -> bool:
    """In a reply that was cut off, a bare box may be a step, and one in an unfinished think block is a draft."""
    own = [each.box for each in labelled if each.problem == position]
    tags = [marker for marker in markers if marker.kind in ("think", "end_think")]
    if not own or not tags:
        return bool(own) and not in_think
    return tags[-1].kind == "end_think" or own[-1].start < tags[-1].start


def _is_misplaced(position: int, labelled: list[_Labelled], markers: list[Marker]) -> bool:
    """A label under another problem's header is a slip, unless it belongs to a closing list of the answers."""
    own = [each for each in labelled if each.problem == position]
    if not own or (last := own[-1]).section in (position, None):
        return False
    return (
        not any(each.problem == each.section == last.section for each in labelled)
        or any(each.section == position and each.box.content != last.box.content for each in own)
        or any(each.kind == "header" and each.problem == position and each.start > last.box.end for each in markers)
    )


def _pieces(text: str, spans: Sequence[Span | None], again: bool) -> Iterator[tuple[int | None, str]]:
    """The text in order, each piece with its problem, or with None if all share it.

    A model may go through the problems twice, in its think block and after it, so what is left is read again.
    """
    segments = sorted((span, position) for position, span in enumerate(spans) if span)
    done = 0
    for (start, end), position in [*segments, ((len(text), len(text)), None)]:
        if between := text[done:start]:
            spans_between = read_reply(between, len(spans)).spans if again else ()
            yield from _pieces(between, spans_between, again=False) if again else [(None, between)]
        yield position, text[start:end]
        done = end


def _whole_numbers(shares: list[float]) -> list[int]:
    """Rounded so that their sum stays the same."""
    edges = [0, *map(round, itertools.accumulate(shares))]
    return [after - before for before, after in itertools.pairwise(edges)]
