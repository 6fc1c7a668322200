"""Markdown's fenced code blocks."""

import re
from dataclasses import dataclass

# With a language, a block may open at the end of a line, as after a header, and any may close after its code.
_OPENING = re.compile(r"(?m)(?P<indent>^[ \t]*+)?(?<![`~])(?P<fence>`{3,}+|~{3,}+)(?(indent)[^`\n]*+|\w++[ \t\r]*+)\n")
_AFTER_CLOSING = r"(?=(?:[ \t]*+</\w+>)*+[ \t\r]*+$)"  # a tag such as </answer> may touch the fence


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    code: str
    language: str
    lacks: str  # the fence that would close it, if it runs to the end of the text


def blocks(text: str) -> list[Block]:
    found, place = [], 0
    while opening := _OPENING.search(text, place):
        fence = opening["fence"]
        closing = re.compile(rf"(?m)(?<!{fence[0]}){fence}{fence[0]}*+{_AFTER_CLOSING}").search(text, opening.end())
        end, place = closing.span() if closing else (len(text), len(text))
        code = re.sub(rf"(?m)^[ \t]{{,{len(opening['indent'] or '')}}}", "", text[opening.end() : end])
        language = text[opening.end("fence") : opening.end()].strip().partition(" ")[0]
        found.append(Block(opening.start(), place, code.rstrip(), language, "" if closing else fence))
    return found


def closing_fence(text: str) -> str:
    """What ends a block that the text leaves open."""
    return "".join(f"\n{block.lacks}" for block in blocks(text)[-1:] if block.lacks)
