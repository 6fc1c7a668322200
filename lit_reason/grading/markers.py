"""Find the headers, answer labels, think tags and boxes in a text, in time linear in its length."""

import re
from dataclasses import dataclass
from typing import Literal

# Every repeat is bounded, so no pattern can scan the same text twice.
_NUMBER = r"[ \t_~]{0,3}[#({]?(?P<number>[0-9]{1,4})(?![0-9])[)}]?"
HEADER = re.compile(
    r"(?:(?P<marked>#{1,6}[ \t]{0,3}[*_]{0,3}|^[ \t]{0,8}[*_]{2,3})|^[ \t]{0,8}|(?<=think>))"
    rf"(?:solution (?:to|for|of) )?problem{_NUMBER}(?(marked)|[ \t]?(?:[:：]|\.(?![0-9])|\r?$))",
    re.IGNORECASE | re.MULTILINE,
)
LABEL = re.compile(
    rf"(?<![a-z])answer(?: (?:to|for) problem|\}}(?=_))?{_NUMBER}[*_}} \t]{{0,4}}"
    r"(?:[:：]|=(?= ?\$?\\boxed)|(?=(?:(?:is|should be|would be) )?\$?\\boxed))",
    re.IGNORECASE,
)
THINK_TAG = re.compile(r"<(/?)think>")
BOX = r"\\(?:boxed|fbox)(?![a-zA-Z])"
# What instructions put in a box to show the format.
PLACEHOLDER = r"\{\s{0,3}(?:\.{2,4}|…|\\[lc]?dots|\?|<?(?:your )?(?:final )?answer(?: here)?>?)?\s{0,3}\}"

_BOX_OPENING = re.compile(rf"{BOX}(?!{PLACEHOLDER})\s{{0,8}}\{{")
# TeX needs no braces around one digit or letter, and people leave them off a whole number too.
_ANY_BOX = re.compile(
    rf"{_BOX_OPENING.pattern}|{BOX} ?(?P<bare>-?\d{{1,99}}(?:\.\d{{1,99}})?|[A-Z])(?= ?\$| ?\\[)\]]|\.?(?:\n|\Z))"
)
_JUST_OPENED = re.compile(rf"{BOX}\{{ ?(?:\\text[a-z]{{0,2}}\{{ ?)?\Z")
_BRACE = re.compile(rf"(?P<box>{_BOX_OPENING.pattern})|\\[\\{{}}]|[{{}}]")
_MAX_GLUE = 20  # characters before a box in which a sign or factor is looked for
# A sign, factor or operator that takes a box into a larger value. A list's bullet and a dash after a word are none.
_OPERATOR = r"(?:[/×·÷±√]|\\(?:times|cdot|div|pm|mp|pi|sqrt|[dt]?frac|log|ln|exp|sin|cos|tan)(?![a-zA-Z]))"
_GLUED_BEFORE = re.compile(
    rf"(?:(?:[-−^]|(?<=\S)(?<![a-zA-Z*]{{2}}) ?[-−] +|(?<=[\w)}}]) ?\+ ?|\d ?\* ?|{_OPERATOR} ?|\}}\{{)"
    r"(?:(?:\$|\\left|\\[,! (\[]|[({]) ?){0,3}|\d[(}]?|(?<![\w\\])[a-z])\Z"
)
_GLUED_AFTER = re.compile(
    r"\.?\d|[ixyz]\b|\)?\^\{?[-\dn]|(?: |\\[,! ])?(?:[-−+*/] ?(?:\d|\\(?![)\]]|text|math))|(?!/)" + _OPERATOR + ")"
)


@dataclass(frozen=True, slots=True)
class Marker:
    kind: Literal["header", "label", "think", "end_think", "box"]
    start: int
    end: int
    problem: int = -1  # of a header or label, from 0
    content: str = ""  # of a box


def find_markers(text: str) -> list[Marker]:
    """All markers in order. A box cannot reach across another marker, so an unclosed one swallows nothing."""
    fences = [Marker("end_think" if tag[1] else "think", *tag.span()) for tag in THINK_TAG.finditer(text)]
    if "ROBLEM" in text or re.search(r"roblem[ \t_~#({]{0,4}[0-9]", text):  # far faster than the full patterns
        fences += [Marker("header", *found.span(), int(found["number"]) - 1) for found in HEADER.finditer(text)]
    if "NSWER" in text or re.search(r"nswer(?i: to problem| for problem)?[ \t_~#({}]{0,4}[0-9]", text):
        for found in LABEL.finditer(text):
            if not _JUST_OPENED.search(text, max(found.start() - 20, 0), found.start()):  # \boxed{Answer1: 5} is a box
                fences.append(Marker("label", *found.span(), int(found["number"]) - 1))
    markers: list[Marker] = []
    position = 0
    for fence in sorted(fences, key=lambda marker: marker.start):
        if fence.start >= position:
            markers += [*find_boxes(text, position, fence.start), fence]
            position = fence.end
    return markers + find_boxes(text, position, len(text))


def find_boxes(text: str, start: int, end: int) -> list[Marker]:
    """The outermost closed boxes of text[start:end] that hold something."""
    closed: list[tuple[int, int, slice]] = []  # the box's start and end, and its content
    while opening := _ANY_BOX.search(text, start, end):
        if opening["bare"]:
            closed.append((*opening.span(), slice(*opening.span("bare"))))
            start = opening.end()
            continue
        stack: list[re.Match[str] | None] = []
        start = end
        for brace in _BRACE.finditer(text, opening.start(), end):
            if brace["box"] or brace[0] == "{":
                stack.append(brace if brace["box"] else None)
            elif brace[0] == "}":
                if box := stack.pop():
                    while closed and closed[-1][0] > box.start():
                        closed.pop()
                    closed.append((box.start(), brace.end(), slice(box.end(), brace.start())))
                if not stack:
                    start = brace.end()
                    break
    boxes = (Marker("box", first, last, content=text[inside].strip()) for first, last, inside in closed)
    return [box for box in boxes if box.content]


def is_glued(text: str, box: Marker, since: int = 0) -> bool:
    """Whether the box holds only part of a value, as in `-\\boxed{5}`."""
    before = _GLUED_BEFORE.search(text, max(since, box.start - _MAX_GLUE), box.start)
    return bool(before or _GLUED_AFTER.match(text, box.end))
