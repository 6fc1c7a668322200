"""A reply as sentences, of which any can be left out."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Self

from lit_reason.grading.thinking import ThinkingMarks

# A model's own longer marks of thinking stand as spaces and a tag.
_FIXED = re.compile(r"(?s)(?:(?<! ) +)?</?think> *|```.*?(?:```|\Z)|<tool_call>.*?(?:</tool_call>|\Z)|### Problem \d+")
_ITEM = r"(?:(?:Step )?\d+[.:)] +)?"  # its number would be wrong once another item has gone
_END = r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)[.!?](?=\s+[^\sa-z])|[。！？]|(?=\n)|\Z"
_SENTENCE = re.compile(rf"(?s){_ITEM}(\S.*?(?:{_END})\s*)")


@dataclass(frozen=True)
class Sentences:
    """The marks of thinking, blocks of code, tool calls and the problem's header are no sentences, and stay."""

    reply: str
    spans: tuple[tuple[int, int], ...]
    texts: tuple[str, ...]  # each with the spacing after it, and without its number in a list

    @classmethod
    def of(cls, reply: str, marks: ThinkingMarks) -> Self:
        standard = marks.standardised(reply)
        fixed = [found.span() for found in _FIXED.finditer(standard)]
        starts = [0, *(end for _, end in fixed)]
        ends = [*(start for start, _ in fixed), len(reply)]
        found = [
            sentence
            for start, end in zip(starts, ends, strict=True)
            for sentence in _SENTENCE.finditer(standard, start, start + len(standard[start:end].rstrip()))
        ]
        return cls(reply, tuple(each.span() for each in found), tuple(reply[slice(*each.span(1))] for each in found))

    def only(self, kept: Container[int]) -> str:
        text, run, place = "", "", 0
        for number, (start, end) in enumerate(self.spans):
            if start > place:
                text += run.rstrip() + self.reply[place:start]
                run = ""
            run += self.texts[number] if number in kept else ""
            place = end
        return text + run.rstrip() + self.reply[place:]
