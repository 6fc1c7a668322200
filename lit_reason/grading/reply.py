"""Read a rollout's text: each problem's answer, each problem's segment, and whether the format was kept."""

import re
from dataclasses import dataclass

from lit_reason.grading.markers import BOX, HEADER, LABEL, PLACEHOLDER, THINK_TAG, Marker, find_markers, is_glued
from lit_reason.grading.prose import lenient_answer
from lit_reason.grading.segments import Span, find_segments

_MAX_LABEL_GAP = 200  # characters between a label and its box
_DELIMITERS = " \t\r\n$*_`\\[]()"
_CONNECTIVE = re.compile(r"(?:[^\S\n]|[$*,;/\\()\[\]{}]|text|q?quad|and|or){0,24}")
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
    label: int | None  # it may name a problem that the prompt does not have
    thinking: bool
    lead: int  # where the text since the marker before it starts

    @property
    def labelled(self) -> bool:
        return self.label is not None and self.label == self.problem


def read_reply(
    text: str, problem_count: int, *, stopped: bool = True, in_think: bool = False, lenient: bool = False
) -> Reading:
    """Read the reply to a prompt of `problem_count` problems.

    Args:
        text: The reply, with `<think>` tags for the model's own marks (see `ThinkingMarks`).
        problem_count: N.
        stopped: The model ended the reply itself, so only what it said outside its thinking counts. False if the
            budget cut it: then labelled answers inside the thinking count too.
        in_think: The chat template opened `<think>`, so the text starts inside a think block.
        lenient: Also take answers from prose ("the answer is ..."). For evaluation, never for rewards.
    """
    markers = find_markers(text)
    tags = [marker for marker in markers if marker.kind in ("think", "end_think")]
    in_think = in_think or (bool(tags) and tags[0].kind == "end_think")
    abandoned = stopped and (tags[-1].kind == "think" if tags else in_think)  # it never closed its thinking
    boxes = _attribute(text, markers, problem_count, in_think)
    counted = [box for box in boxes if not box.thinking or (box.labelled and not stopped)]
    chosen = _choose([] if abandoned else counted, problem_count)
    spans: list[Span | None] = [(0, len(text))]
    if problem_count != 1:
        answered = {box.marker.start: index for index, box in enumerate(chosen) if box and box.problem is None}
        answered |= {box.marker.start: box.problem for box in boxes if box.labelled and box.problem is not None}
        markers = [marker for marker in markers if marker.kind != "label" or marker.problem in range(problem_count)]
        spans = find_segments(text, markers, answered, problem_count, in_think)
    whole = [box if box and not is_glued(text, box.marker, box.lead) else None for box in chosen]
    answers = [box.marker.content if box else None for box in whole]
    if lenient and not abandoned:
        said = _without_thinking(text, tags, in_think)
        parts = [(0, len(said))] if problem_count == 1 else read_reply(said, problem_count).spans
        for index, (box, part) in enumerate(zip(chosen, parts, strict=True)):
            if part and spans[index] and not (box and (box.labelled or problem_count > 1 or not whole[index])):
                header = HEADER.match(said, part[0])  # its number is no answer
                answers[index] = lenient_answer(said[header.end() if header else part[0] : part[1]])
    return Reading(tuple(answers), tuple(spans), _well_formed(text, whole))


def defuse(question: str) -> str:
    """The question as it is put in a prompt: it means the same, but an echo of it holds no marker and no box."""
    question = re.sub(rf"{BOX}(?!{PLACEHOLDER})", r"\\framebox", question)
    question = THINK_TAG.sub(r"[\1think]", question)
    for pattern in (LABEL, HEADER, re.compile(r"(?i)problem ?[0-9]{1,4}:")):
        question = pattern.sub(lambda found: re.sub(r"(?i)(problem|answer)(?=[^a-z]*$)", r"\1 no.", found[0]), question)
    return question


def _without_thinking(text: str, tags: list[Marker], in_think: bool) -> str:
    starts = [None if in_think else 0, *(tag.end if tag.kind == "end_think" else None for tag in tags)]
    ends = [*(tag.start for tag in tags), len(text)]
    return "\n".join(text[start:end] for start, end in zip(starts, ends, strict=True) if start is not None)


def _attribute(text: str, markers: list[Marker], problem_count: int, thinking: bool) -> list[_Box]:
    boxes: list[_Box] = []
    section: int | None = None
    around_think: int | None = None  # a section outlives a think block of its own, but not one that held sections
    previous: Marker | None = None
    for marker in markers:
        if marker.kind == "header":
            section = marker.problem
        elif marker.kind == "label":
            section = None if marker.problem != section and marker.problem in range(problem_count) else section
        elif marker.kind == "think":
            thinking, around_think = True, section
        elif marker.kind == "end_think":
            thinking, section = False, around_think if section == around_think else None
        else:
            label = _label_of(text, marker, previous, boxes[-1] if boxes else None) if previous else None
            # A label for a problem that the prompt does not have is a slip, and leaves its box to its section.
            problem = label if label is not None and 0 <= label < problem_count else section
            boxes.append(_Box(marker, problem, label, thinking, previous.end if previous else 0))
        previous = marker
    return boxes


def _label_of(text: str, box: Marker, previous: Marker, last: _Box | None) -> int | None:
    """A label reaches a box across one line of words at most, and also the next in `\\boxed{2} or \\boxed{3}`."""
    gap = text[previous.end : box.start]
    if previous.kind == "label":
        return previous.problem if len(gap) <= _MAX_LABEL_GAP and "\n" not in gap.strip(_DELIMITERS) else None
    return last.label if last and last.marker is previous and _CONNECTIVE.fullmatch(gap) else None


def _choose(boxes: list[_Box], problem_count: int) -> list[_Box | None]:
    """Each problem's box. The rules run from weakest to strongest, and a later box replaces an earlier one."""
    if problem_count == 1:  # a label decides nothing, unless it names a problem that was never asked
        own = [box for box in boxes if box.problem in (0, None)]
        return [max(own, key=lambda box: (box.label in (0, None), box.marker.start), default=None)]
    spoken = [box for box in boxes if not box.thinking]
    best: dict[int | None, _Box] = {}
    in_place = all(not box.labelled and box.problem in (None, index) for index, box in enumerate(spoken))
    if in_place and len(spoken) == problem_count:
        best |= dict(enumerate(spoken))
    best |= {box.problem: box for box in spoken}
    best |= {box.problem: box for box in boxes if box.labelled}
    return [best.get(index) for index in range(problem_count)]


def _well_formed(text: str, chosen: list[_Box | None]) -> bool:
    ends = [box.marker.end for box in chosen if box and box.labelled]
    return 0 < len(ends) == len(chosen) and ends == sorted(ends) and _CLOSING.fullmatch(text, ends[-1]) is not None
