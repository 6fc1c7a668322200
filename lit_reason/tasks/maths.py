"""The `math` task: our own prompt, and answers in labelled boxes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lit_reason.grading.markers import Marker, find_markers
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.grading.reply import defuse, read_reply
from lit_reason.records import Message, Problem
from lit_reason.tasks.packing import CUT_OFF, MISSING, Piece, mask_thinking
from lit_reason.tasks.short_answers import GradedTask

MISPLACED = "the answer stands in another problem's solution"


class MathTask(GradedTask):
    """Right if the problem's box holds maths that equals the gold."""

    name = "math"
    answer_opening, answer_tokens = "Answer{number}: \\boxed{", 32

    def prompt(self, problems: Sequence[Problem], wording: PromptFormat) -> list[Message]:
        """A chat's system message comes before our instruction, and its earlier turns before the problems."""
        *ours, asking = wording.messages([defuse(problem.question) for problem in problems])
        chat = problems[0].messages
        last = max(index for index, turn in enumerate(chat) if turn["role"] == "user")
        theirs = chat[:last]
        if ours and theirs and ours[0]["role"] == theirs[0]["role"] == "system":
            ours[0] = {"role": "system", "content": f"{theirs.pop(0)['content']}\n\n{ours[0]['content']}"}
        return [*ours, *theirs, asking, *chat[last + 1 :]]

    def read(
        self,
        text: str,
        count: int,
        *,
        stopped: bool = True,
        in_think: bool = False,
        lenient: bool = False,
        questions: Sequence[str] = (),
    ) -> tuple[list[Piece], bool]:
        reading = read_reply(text, count, stopped=stopped, in_think=in_think, lenient=lenient)
        markers = find_markers(text)
        labelled = list(_labelled_boxes(markers))
        pieces = []
        for position, (answer, span) in enumerate(zip(reading.answers, reading.spans, strict=True)):
            error = None if answer else MISSING
            if not stopped and not (answer and _is_final(position, answer, labelled, mask_thinking(text, in_think))):
                error = CUT_OFF
            elif answer and count > 1 and _is_misplaced(position, labelled, markers):
                error = MISPLACED
            pieces.append(Piece(None if error else answer, error, span, text[slice(*span)] if span else "", answer))
        return pieces, reading.well_formed

    def gradable(self, problem: Problem) -> bool:
        fits_a_box = read_reply(f"\\boxed{{{problem.gold}}}", 1).answers[0] is not None
        return fits_a_box and super().gradable(problem)


class _Labelled(NamedTuple):
    """A box with its label, under the header of `section`."""

    problem: int
    section: int | None
    box: Marker


def _labelled_boxes(markers: list[Marker]) -> Iterator[_Labelled]:
    section = None
    for marker, following in itertools.pairwise(markers):
        if marker.kind in ("header", "end_think"):
            section = marker.problem if marker.kind == "header" else None
        elif marker.kind == "label" and following.kind == "box":
            yield _Labelled(marker.problem, section, following)


def _is_final(position: int, answer: str, labelled: list[_Labelled], masked: str) -> bool:
    """In a reply that was cut off, a bare box may be a step, and one in the thinking is a draft."""
    own = [each.box for each in labelled if each.problem == position]
    return bool(own) and own[-1].content == answer and masked[own[-1].start] != "\0"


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
