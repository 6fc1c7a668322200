"""Read a rollout's text: each problem's answer, each problem's segment, and whether the format was kept."""

import re
from dataclasses import dataclass
from itertools import pairwise

from lit_reason.grading.markers import BOX, HEADER, LABEL, PLACEHOLDER, THINK_TAG, Marker, find_markers
from lit_reason.grading.prose import lenient_answer
from lit_reason.grading.segments import Span, find_segments

_MAX_LABEL_GAP = 200  # characters between a label and its box
_DELIMITERS = " \t\r\n$*_`\\[]()"
_CONNECTIVE = re.compile(r"(?:[\s$*,;/\\()\[\]{}]|text|q?quad|and|or){0,24}")
_CLOSING = re.compile(r"(?:[\s$*_`.!。)\]}]|\\[)\]])*+")


@dataclass(frozen=True)
class Reading:
    """What a reply says, with one entry for each problem."""

    answers: tuple[str | None, ...]
    spans: tuple[Span | None, ...]  # non-overlapping character ranges; None for a problem that was never reached
    well_formed: bool  # every problem has a labelled answer, in order, and only closing punctuation follows


@dataclass(frozen=True, slots=True)
class _Box:
    marker: Marker
    problem: int | None  # by its label, else by its section
    labelled: bool
    thinking: bool


def read_reply(text: str, problem_count: int, *, in_think: bool = False, lenient: bool = False) -> Reading:
    """Read the reply to a prompt of `problem_count` problems.

    Args:
        text: The reply.
        problem_count: N.
        in_think: The chat template opened `<think>`, so the text starts inside a think block.
        lenient: Also take answers from prose ("the answer is ..."). For evaluation, never for rewards.
    """
    # A label for a problem that the prompt does not have is a slip, and leaves its box to the section that it is in.
    markers = [m for m in find_markers(text) if m.kind != "label" or m.problem in range(problem_count)]
    first_tag = next((marker.kind for marker in markers if marker.kind in ("think", "end_think")), None)
    in_think = in_think or first_tag == "end_think"
    boxes = _attribute(text, markers, in_think)
    chosen = _choose(boxes, problem_count)
    spans: list[Span | None] = [(0, len(text))]
    if problem_count != 1:
        answered = {box.marker.start: index for index, box in enumerate(chosen) if box and box.problem is None}
        answered |= {box.marker.start: box.problem for box in boxes if box.labelled and box.problem is not None}
        spans = find_segments(text, markers, answered, problem_count, in_think)
    answers = [box.marker.content if box else None for box in chosen]
    if lenient:
        tags = [marker for marker in markers if marker.kind in ("think", "end_think")]
        thinking = tags[-1].kind == "think" if tags else in_think
        for index, (box, span) in enumerate(zip(chosen, spans, strict=True)):
            if span and not (box and (box.labelled or problem_count > 1)):
                answers[index] = lenient_answer(text[span[0] : span[1]], thinking=thinking)
    return Reading(tuple(answers), tuple(spans), _well_formed(text, chosen))


def defuse(question: str) -> str:
    """The question as it is put in a prompt: it means the same, but an echo of it holds no marker and no box."""
    question = re.sub(rf"{BOX}(?!{PLACEHOLDER})", r"\\framebox", question)
    question = THINK_TAG.sub(r"[\1think]", question)
    for pattern in (LABEL, HEADER, re.compile(r"(?i)problem ?[0-9]{1,4}:")):
        question = pattern.sub(lambda found: re.sub(r"(?i)(problem|answer)(?=[^a-z]*$)", r"\1 no.", found[0]), question)
    return question


def _attribute(text: str, markers: list[Marker], thinking: bool) -> list[_Box]:
    boxes: list[_Box] = []
    section: int | None = None
    around_think: int | None = None  # a section outlives a think block of its own, but not one that held sections
    previous: Marker | None = None
    for marker in markers:
        if marker.kind == "header":
            section = marker.problem
        elif marker.kind == "label":
            section = section if section == marker.problem else None
        elif marker.kind == "think":
            thinking, around_think = True, section
        elif marker.kind == "end_think":
            thinking, section = False, around_think if section == around_think else None
        elif previous and previous.kind == "label" and _introduces(text[previous.end : marker.start]):
            boxes.append(_Box(marker, previous.problem, True, thinking))
        elif _continues_label(text, boxes, previous, marker):
            boxes.append(_Box(marker, boxes[-1].problem, True, thinking))
        else:
            boxes.append(_Box(marker, section, False, thinking))
        previous = marker
    return boxes


def _introduces(gap: str) -> bool:
    """Whether a label reaches the next box: at most one line of words may stand between them."""
    return len(gap) <= _MAX_LABEL_GAP and "\n" not in gap.strip(_DELIMITERS)


def _continues_label(text: str, boxes: list[_Box], previous: Marker | None, box: Marker) -> bool:
    """Whether this is the second box of `Answer 1: \\boxed{2} or \\boxed{3}`."""
    if not (boxes and boxes[-1].labelled and boxes[-1].marker is previous):
        return False
    gap = text[boxes[-1].marker.end : box.start]
    return "\n" not in gap and _CONNECTIVE.fullmatch(gap) is not None


def _choose(boxes: list[_Box], problem_count: int) -> list[_Box | None]:
    """Each problem's box. The rules run from weakest to strongest, and a later box replaces an earlier one."""
    spoken = [box for box in boxes if not box.thinking]
    best = {box.problem: box for box in boxes if box.thinking}
    if problem_count == 1:
        best |= {box.problem or 0: box for box in spoken}
    else:
        in_place = all(not box.labelled and box.problem in (None, index) for index, box in enumerate(spoken))
        if in_place and len(spoken) == problem_count:
            best |= dict(enumerate(spoken))
        best |= {box.problem: box for box in spoken}
    best |= {box.problem: box for box in boxes if box.labelled}
    return [best.get(index) for index in range(problem_count)]


def _well_formed(text: str, chosen: list[_Box | None]) -> bool:
    ends = [box.marker.end for box in chosen if box and box.labelled]
    if not ends or len(ends) < len(chosen) or any(first > second for first, second in pairwise(ends)):
        return False
    return _CLOSING.fullmatch(text, ends[-1]) is not None
