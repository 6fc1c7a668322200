"""A reply as passages that can be deleted one at a time: its sentences, or in a long reply runs of them."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lit_reason.grading.thinking import ThinkingMarks

MOST_PASSAGES = 16  # each costs a forward pass of the whole reply
_FIXED = re.compile(r"(?s) *</?think> *|```.*?(?:```|\Z)")  # a model's own longer marks stand as spaces and a tag
# The number of a list's item ends no sentence.
_SENTENCE = re.compile(r"(?s)(?:\d+\.\s+)?\S.*?(?:[.!?](?=\s)|[。！？]|(?=\n)|\Z)\s*")


@dataclass(frozen=True)
class Passages:
    """The marks of thinking and blocks of code belong to no passage, and always stay."""

    whole: str
    spans: tuple[tuple[int, int], ...]  # each ends after the spacing that follows it
    deleted: frozenset[int] = frozenset()

    @classmethod
    def of(cls, text: str, marks: ThinkingMarks) -> Self:
        standard = marks.standardised(text)
        fixed = [found.span() for found in _FIXED.finditer(standard)]
        starts = [0, *(end for _, end in fixed)]
        ends = [*(start for start, _ in fixed), len(text)]
        spans = []
        for start, end in zip(starts, ends, strict=True):
            end = start + len(standard[start:end].rstrip())
            sentences = [found.span() for found in _SENTENCE.finditer(standard, start, end)]
            if sentences:
                runs = np.array_split(np.array(sentences), min(len(sentences), MOST_PASSAGES))
                spans += [(int(run[0, 0]), int(run[-1, 1])) for run in runs]
        return cls(text, tuple(spans))

    def passage(self, number: int) -> str:
        return self.whole[slice(*self.spans[number])]

    def without(self, number: int) -> Self:
        return replace(self, deleted=self.deleted | {number})

    @property
    def text(self) -> str:
        text, kept, place = "", "", 0
        for number, (start, end) in enumerate(self.spans):
            if start > place:
                text += kept.rstrip() + self.whole[place:start]
                kept = ""
            kept += "" if number in self.deleted else self.whole[start:end]
            place = end
        return text + kept.rstrip() + self.whole[place:]
