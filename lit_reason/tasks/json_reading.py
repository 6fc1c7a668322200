"""The JSON values in a text, and which of them it commits to."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_OPENING = re.compile(r"[{\[]")
_FENCE = re.compile(r"\A```\w*|```\Z")
_CITATION = re.compile(r"\[[\d, ]*\]")
_MARK = re.compile(r"(?:```\w*|<\w+>)\Z")
_STATED = re.compile(r"(?i)\b(?:actually|instead|correct(?:ed|ion)|should be|wait|no[,:]|answer(?: is)?\W*\Z)")
_EXAMPLE = re.compile(r"(?i)\b(?:for instance|e\.g\b|(?<!this )(?<!your )(?:example|sample)\b)")
_OR = re.compile(r"(?i)\W*(?:or(?: maybe| perhaps)?|alternatively)\W*(?:json\s*)?")
_END_OF_SENTENCE = re.compile(r"\n|(?<!e\.g)[.!?] ")
_LEAD = 200  # the characters before a value that can introduce it


def decoded(value: Any) -> Any:
    """Logs may have encoded a call more than once. What is no JSON stays as it is."""
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
    return value


def json_values(text: str) -> list[Any]:
    return [value for value, _, _ in _placed(text)]


def committed_values(text: str) -> list[Any]:
    """The values that have the best claim to be the answer, in order. Of two with `or` between them, neither has."""
    ranked: list[tuple[tuple[bool, ...], Any]] = []
    done = 0
    for value, start, end in _placed(text):
        before = text[max(done, start - _LEAD) : start]
        if ranked and _OR.fullmatch(before):
            ranked.pop()
        else:
            ranked.append((_rank(before, text[start:end], text[end : end + _LEAD]), value))
        done = end
    best = max((rank for rank, _ in ranked), default=None)
    return [value for rank, value in ranked if rank == best]


def _rank(before: str, written: str, after: str) -> tuple[bool, ...]:
    """A citation such as [1] comes last, and then an example. One that is stated or set apart beats one in passing."""
    lead = _MARK.sub("", before.rstrip())
    sentence = _END_OF_SENTENCE.split(lead.rstrip())[-1]
    has_own_lines = not before.rpartition("\n")[2].strip(" ,") and not after.partition("\n")[0].strip()
    is_marked = has_own_lines or lead != before.rstrip()
    is_citation = not is_marked and _CITATION.fullmatch(written) and not re.search(r"(?:\bis|[:=])\W*\Z", sentence)
    is_call = before.rstrip().endswith("<tool_call>")
    return (
        is_call,
        not is_citation,
        is_call or not _EXAMPLE.search(sentence),
        is_marked or bool(_STATED.search(sentence)),
    )


def _placed(text: str) -> Iterator[tuple[Any, int, int]]:
    """The text if all of it is one value, and otherwise the objects and arrays in it. A broken one gives no parts."""
    with suppress(ValueError, RecursionError):
        yield json.loads(_FENCE.sub("", text.strip())), 0, len(text)
        return
    decoder, place = json.JSONDecoder(), 0
    while opening := _OPENING.search(text, place):
        try:
            value, place = decoder.raw_decode(text, opening.start())
            yield value, opening.start(), place
        except json.JSONDecodeError as error:
            place = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return
