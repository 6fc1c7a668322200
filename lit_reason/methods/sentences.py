"""A reply as sentences, of which any can be left out."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Self

from lit_reason.grading.thinking import ThinkingMarks

# A model's own longer marks of thinking stand as spaces and a tag.
_FIXED = re.compile(
    r"(?s)(?:(?<! ) +)?</?think> *|### Problem \d+|(?P<block>```.*?(?:```|\Z)|<tool_call>.*?(?:</tool_call>|\Z))"
)
# JSON, tags, a table or keys with values. A task that reads only the answer would not notice that they were broken.
_STRUCTURED = re.compile(r"(?:\s|</?think>)*(?:[{\[|]|<(?!/?think>)\w|[\w-]+: )")
# The same after some prose. There a label such as "Answer: " is no key, and a bracket may be a formula's.
_STRUCTURED_LATER = re.compile(r'(?m)[{\[]\s*"|^ *(?:\|.*\|$|<(?!think>|tool_call>)\w|[a-z][\w-]*:.*\n *[a-z][\w-]*: )')
_ITEM = r"(?:(?:Step )?\d+[.:)] +)?"  # its number would be wrong once another item has gone
_END = r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)[.!?](?=\s+[^\sa-z])|[。！？]|(?=\n)|\Z"
_FORMULA = r"\$\$(?:(?!\n\n).){1,2000}?\$\$|\\\[(?:(?!\n\n).){1,2000}?\\\]"  # its lines stay or go together
_SENTENCE = re.compile(rf"(?s){_ITEM}((?:{_FORMULA}|\S)(?:{_FORMULA}|.)*?(?:{_END})\s*)")


@dataclass(frozen=True)
class Sentences:
    """The marks of thinking, blocks of code, tool calls and the problem's header are no sentences, and stay.

    A reply with structured data outside those has no sentences at all.
    """

    reply: str
    spans: tuple[tuple[int, int], ...]
    texts: tuple[str, ...]  # each with the spacing after it, and without its number in a list
    before_last_block: int | None  # how many come before the last block of code or tool call, if there is one

    @classmethod
    def of(cls, reply: str, marks: ThinkingMarks, is_shown: bool = True) -> Self:
        """`is_shown` is false for thinking, whose form no caller reads."""
        standard = marks.standardised(reply)
        if is_shown and (_STRUCTURED.match(standard) or _STRUCTURED_LATER.search(_FIXED.sub("", standard))):
            return cls(reply, spans=(), texts=(), before_last_block=None)
        fixed = list(_FIXED.finditer(standard))
        starts = [0, *(each.end() for each in fixed)]
        ends = [*(each.start() for each in fixed), len(reply)]
        found = [
            sentence
            for start, end in zip(starts, ends, strict=True)
            for sentence in _SENTENCE.finditer(standard, start, start + len(standard[start:end].rstrip()))
        ]
        blocks = [each.start() for each in fixed if each["block"]]
        return cls(
            reply,
            spans=tuple(each.span() for each in found),
            texts=tuple(reply[slice(*each.span(1))] for each in found),
            before_last_block=sum(each.start() < blocks[-1] for each in found) if blocks else None,
        )

    def first(self, count: int) -> Self:
        """The reply up to the start of the next sentence."""
        if count >= len(self.spans):
            return self
        reply = self.reply[: self.spans[count][0]].rstrip()
        return replace(self, reply=reply, spans=self.spans[:count], texts=self.texts[:count])

    def paragraph_of(self, number: int) -> str:
        """A sentence alone might be one item of a list."""
        start = self.spans[number][0]
        return self.reply[:start].rpartition("\n\n")[2] + self.reply[start:].partition("\n\n")[0]

    def only(self, kept: Container[int]) -> str:
        text, run, place = "", "", 0
        for number, (start, end) in enumerate(self.spans):
            if start > place:
                text += run.rstrip() + self.reply[place:start]
                run = ""
            run += self.texts[number] if number in kept else ""
            place = end
        return text + run.rstrip() + self.reply[place:]


@dataclass(frozen=True)
class ThinkingReply:
    thinking: Sentences  # with its opening mark, unless the prompt has that
    closing: str  # the mark, with the spacing around it
    said: Sentences

    @property
    def opening(self) -> str:
        """What comes before the first sentence of thinking."""
        return self.thinking.reply[: self.thinking.spans[0][0]]

    @classmethod
    def of(cls, reply: str, marks: ThinkingMarks) -> Self | None:
        """None if there is no sentence of thinking."""
        before, _, after = marks.standardised(reply).rpartition("</think>")
        start = len(before.rstrip())
        end = len(reply) - len(after.lstrip())
        thinking = Sentences.of(reply[:start], marks, is_shown=False)
        return cls(thinking, reply[start:end], Sentences.of(reply[end:], marks)) if thinking.texts else None
