"""Cut a reply into one segment for each problem."""

from dataclasses import dataclass

from lit_reason.grading.markers import Marker

Span = tuple[int, int]

_MAX_LIST_GAP = 12  # characters between the entries of a list of final answers


@dataclass(slots=True)
class _Run:
    """A stretch of text about one problem."""

    problem: int
    start: int
    end: int
    thinking: bool


def find_segments(
    text: str, markers: list[Marker], answered: dict[int, int], problem_count: int, in_think: bool
) -> list[Span | None]:
    """Each problem's segment, where `answered` maps the start of an answer's box to its problem.

    A model may go through the problems twice, inside its think block and after it. The segments are those of the pass
    that reaches more problems, else of the longer one: that is where the work was done.
    """
    passes: tuple[dict[int, Span], dict[int, Span]] = ({}, {})
    for run in _runs(markers, answered, in_think, len(text)):
        start, end = passes[run.thinking].get(run.problem, (0, 0))
        if 0 <= run.problem < problem_count and run.end - run.start > end - start:
            passes[run.thinking][run.problem] = (run.start, run.end)
    other, main = sorted(passes, key=lambda spans: (len(spans), sum(end - start for start, end in spans.values())))
    return [main.get(index) or other.get(index) for index in range(problem_count)]


def _runs(markers: list[Marker], answered: dict[int, int], thinking: bool, length: int) -> list[_Run]:
    runs: list[_Run] = []
    current: _Run | None = None  # it lasts until something ends it
    free = 0  # where the text after the last answer or think tag starts
    for index, marker in enumerate(markers):
        if marker.kind in ("think", "end_think"):
            thinking = marker.kind == "think"
            if current and not current.thinking and free <= current.start:
                continue  # this problem's own think block
            if current:
                current.end = marker.start
            current, free = None, marker.end
            continue
        problem = answered.get(marker.start) if marker.kind == "box" else marker.problem
        if problem is not None and (current is None or current.problem != problem):
            # With no header, the work since the last answer is this problem's, unless it serves a list of answers.
            claims_work = marker.kind != "header" and not _in_list(markers, index)
            start = free if claims_work and (current is None or free > current.start) else marker.start
            if current:
                current.end = start
            current = _Run(problem, start, length, thinking)
            runs.append(current)
        if marker.kind == "box" and problem is not None:
            free = marker.end
    return runs


def _in_list(markers: list[Marker], index: int) -> bool:
    """Whether the next answer follows this one at once."""
    box = index + (markers[index].kind == "label")
    if box + 1 >= len(markers) or markers[box + 1].kind not in ("label", "box"):
        return False
    return markers[box + 1].start - markers[box].end <= _MAX_LIST_GAP
