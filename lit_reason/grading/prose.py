"""Lenient reading: the answer of a reply that was not written for our format."""

import re
from itertools import pairwise

from lit_reason.grading.markers import Marker, find_boxes
from lit_reason.grading.units import LONG_NAMES, SCALES

_TAIL = 5000  # characters at the end of a reply in which prose is searched for an answer
_LINE = 400  # characters after "the answer is"
_RECENT = 300  # characters at the end of a cut reply in which a passing "the answer is" still counts
_MAX_WORDS = 30
# "The answer is correct" names no answer.
_VERDICTS = {"correct", "right", "wrong", "incorrect", "consistent", "reasonable", "indeed", "that", "the", "in", "as"}
_SPECIAL_TOKENS = re.compile(r"(?:\s{0,4}(?:<[|｜][^<>]{1,30}[|｜]>(?:user|assistant)?|</s>|</answer>)){1,4}\s*\Z")
_STATEMENT = re.compile(
    r"(?=[aAcCfF#<])(?:"  # rules out most places far faster than the alternatives do
    r"(?i:(?P<final>final )?(?:answer(?: ?\d{1,4}(?=\*{0,2}:))?|correct (?:option|choice))"
    r"(?:\*{0,2}:|(?:\*\*|(?<=# answer)|(?<=# final answer))(?=\r?\n)| (?P<verb>is|should be|would be|must be)\b:?))"
    r"|^A:|(?<!\S)####(?= ?[-$\d])|<answer>)",
    re.MULTILINE,
)
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q|Problem):")
_CONCLUSION = re.compile(r"(?:####|\\boxed|[Tt]he (?:final )?answer is).*+\s*\Z")
_NUMBER = r"(?:\d{1,3}(?:(?:,|,\\!|\{,\}| )\d{3}){1,9}(?!\d)|\d{1,99}(?:,\d\d(?![\d,]))?)(?:\.\d{1,99})?|\.\d{1,99}"
_VALUE = re.compile(
    r"\$\$[^$]{1,400}\$\$|\\\[(?s:.{1,400}?)\\\]|(?:[-−](?<![\w)}$-].))?(?:\\\(.{1,400}?\\\)"
    r"|(?<![\\\d])\$(?!\d[\d,.]{0,20}(?: [a-z]{2}|[.,] | [-+*=/x] \$))(?:\\\$|[^$\n]){1,400}\$(?!\d))"
    r"|(?<!\w)[(\[][-\d./ ]{1,20}(?:,[-\d./ ]{1,20}){1,5}[)\]]"
    r"|-?\\[dt]?frac\{[^{}]{1,40}\}\{[^{}]{1,40}\}"
    rf"|(?<![\w.^/])(?:-(?<![)}}]-))?(?:\\?\$)?(?:{_NUMBER})"
    r"(?:[eE][+-]?\d{1,3}| ?(?:[x×*]|\\times) ?10\^\{?-?\d{1,3}\}?"
    r"|(?:[/:^]| \d{1,3}/)\d{1,9}|[√π]\d{0,9}|_\{\d\d?\}|_\d\d?)?(?![A-Z]\w|\d)"
)
_UNIT_AFTER = re.compile(
    rf"(?: ?\\?%|(?: ?(?:square |cubic |per )?(?:{'|'.join([*LONG_NAMES, *SCALES, 'pct'])})s?\b(?: squared)?){{1,3}}"
    r"(?![/²³^]))"
)
_MATHS_WORDS = re.compile(
    r"\\(?:text[a-z]*|mathrm|mbox|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+|\b(?:and|or|sqrt|sin|cos|log)\b"
)
_JOINER = re.compile(r" ?(?:,|,? ?(?:and|or)) ?")
_OPERATOR = re.compile(r" ?[-+*/×^] ?")
_BETWEEN_BOXES = re.compile(r"(?i)\.\s|\n\n|\b(?:wait|actually|but|so|thus|then|therefore|hence|gives?)\b")


def own_turn(text: str) -> str:
    """A base model answers, and then makes up the next question or the next turn."""
    ends = (found.start() for found in _NEXT_QUESTION.finditer(text))
    text = text[: next((end for end in ends if _CONCLUSION.search(text, max(end - _LINE, 0), end)), None)]
    return text[:-200] + _SPECIAL_TOKENS.sub("", text[-200:]).rstrip()


def lenient_answer(text: str) -> str | None:
    """A stated answer, else the last value of a finished reply. The text holds no thinking."""
    text = own_turn(text)
    finished = re.search(r"[.!。][*\"')$]{0,3}\Z", text[-4:]) is not None
    # A reply that was cut off had moved on from what it said much earlier.
    since = 0 if finished or text.endswith(("$", r"\]", r"\)")) else len(text) - _RECENT
    if answer := stated_answer(text, since):
        return answer
    tail = text[-_TAIL:].strip()
    if not tail or re.search(r"\\boxed\s*\{[^}]*\Z", tail[-_LINE:]):
        return None
    if "\n" not in tail and len(tail) <= _LINE and _is_bare(tail):
        return tail
    short = len(tail) <= 80 and "\n" not in tail
    if not (finished or short or tail[-1] in "$)]"):
        return None
    for paragraph in reversed(tail.split("\n\n")):
        if values := _values(paragraph):
            start, end = values[-1]
            rest = tail[tail.rindex(paragraph) + end :]
            return paragraph[start:end] if finished or not rest or (short and re.fullmatch(r"\S{1,4}", rest)) else None
    return None


def stated_answer(text: str, since: int = 0) -> str | None:
    """The last box, or boxes in a row. Else, or if a "final answer" comes later, what the answer is said to be."""
    boxes = find_boxes(text, 0, len(text))
    statements = list(_STATEMENT.finditer(text, max(boxes[-1].end if boxes else 0, len(text) - _TAIL)))
    for statement in reversed(statements[-8:]):
        in_passing = statement["verb"] and statement.start() < since
        if (boxes or in_passing) and not statement["final"]:
            continue
        if answer := _said(text[statement.end() : statement.end() + _LINE], values_only=bool(boxes)):
            return answer
    return last_boxes(text, boxes)


def last_boxes(text: str, boxes: list[Marker]) -> str | None:
    """Boxes in one sentence are one list: the parts of an answer, or a hedge that matches no single gold."""
    contents = [box.content for box in boxes[-1:]]
    for later, earlier in pairwise(reversed(boxes[-50:])):
        gap = text[earlier.end : later.start]
        joined = re.search(r"\b(?:and|or)\b|[,;]", gap) or not re.search(r"[\w=]", re.sub(r"\\[a-z]+", "", gap))
        if len(gap) > 70 or not joined or _BETWEEN_BOXES.search(gap):
            break
        if earlier.content not in contents:
            contents.insert(0, earlier.content)
    return ", ".join(contents) or None


def _said(text: str, *, values_only: bool) -> str | None:
    """The answer in the sentence that follows "the answer is"."""
    text = text.lstrip(" \t\r\n*:")
    if "\\boxed" in text:  # it never closed
        return None
    display = _VALUE.match(text) if text.startswith(("$$", "\\[")) else None
    sentence = display[0] if display else re.split(r"(?<![ap]\.m)\.(?:\s|\Z)|\n|</answer>", text)[0].strip(" *\r")
    if _is_bare(sentence) and not values_only:
        return sentence or None
    if reasoned := re.match(r"(\([A-Z]\)|[A-Z]),? (?:because|since|as|which)\b", sentence):
        return reasoned[1]
    if choice := re.match(r"(?:\([A-Z]\)|[A-Z][).:] |(?:[Yy]es|[Nn]o)(?=,))", sentence):
        return sentence if choice[0][-1] in ") " else choice[0]
    if re.search(r"\bnot\b|n't\b|\?", sentence):
        return None
    if values := _values(sentence):
        # "is 5 because 2 + 3 ..." puts the value first; "The sum of 2 and 3 is 5" puts it last.
        start, end = values[0] if values[0][0] <= len("approximately ") else values[-1]
        verb = [span for span in values if sentence[: span[0]].endswith((" is ", "= "))]
        if verb and values[0][0] > 0:
            start, end = verb[-1]
        return sentence[start:end]
    words = sentence.split()
    return sentence if 0 < len(words) <= _MAX_WORDS and not (values_only or _VERDICTS & set(words)) else None


def _is_bare(text: str) -> bool:
    """Whether the text is an answer and nothing else: maths without words, or a single word."""
    if re.fullmatch(r"[^\W\d]+\.?", text):
        return text.rstrip(".") not in _VERDICTS
    text = _MATHS_WORDS.sub("", re.sub(r"(?<=\d)(?:and|or)", " ", text))
    return not re.search(r"[^\W\d]{3}|\b(?:is|so|we|of|it)\b", text)


def _values(text: str) -> list[tuple[int, int]]:
    """Where the numbers and formulas are. `3 or 4` and `3 + 4` are one value, so neither passes for 4."""
    spans: list[tuple[int, int]] = []
    for found in _VALUE.finditer(text):
        start, end = found.span()
        if unit := _UNIT_AFTER.match(text, end):
            end = unit.end()
        if spans and any(pattern.fullmatch(text, spans[-1][1], start) for pattern in (_JOINER, _OPERATOR)):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans
