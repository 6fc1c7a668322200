"""Where the thinking of a right reply can end, as the model shows when it is made to answer there."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lit_reason.methods.sentences import Sentences
from lit_reason.methods.waste import arrivals
from lit_reason.records import Prompt

_ARRIVALS_TRIED = (0, 1, 3, 7)  # each try reads the thinking again, so they spread out
_SHARES_TRIED = (1 / 2, 1 / 4, 1 / 8)  # of thinking that arrives at no number

ForcedRight = Callable[[Sequence[tuple[Prompt, str]]], list[bool]]  # for each prompt and the start of a reply


class Thought(NamedTuple):
    prompt: Prompt
    thinking: Sentences


def find_cuts(thoughts: Mapping[int, Thought], forced_right: ForcedRight) -> dict[int, int]:
    """How many sentences come before the earliest place that holds. Thinking in which none does stays whole."""

    def holding(places: dict[int, int]) -> list[int]:
        begun = {key: (thoughts[key].prompt, thoughts[key].thinking.first(n).reply) for key, n in places.items()}
        distinct = list(dict.fromkeys(begun.values()))
        right = dict(zip(distinct, forced_right(distinct), strict=True))
        return [key for key in begun if right[begun[key]]]

    searches = {key: _Search.of(thought) for key, thought in thoughts.items()}
    cuts = {key: len(thought.thinking.texts) for key, thought in thoughts.items()}
    while tried := {key: search.places.pop(0) for key, search in searches.items() if search.places}:
        held = {key: tried[key] for key in holding(tried)}
        cuts |= held
        for key in tried:
            if (key in held) != searches[key].halves:
                del searches[key]
    return cuts


class _Search(NamedTuple):
    """It ends at the first arrival that holds. Elsewhere a guess may be right, so it halves until a place fails."""

    places: list[int]  # as numbers of sentences
    halves: bool

    @classmethod
    def of(cls, thought: Thought) -> "_Search":
        count = len(thought.thinking.texts)
        if found := arrivals(thought.thinking.texts, thought.prompt.problems[0]):
            places = [found[rank] + 1 for rank in _ARRIVALS_TRIED if rank < len(found)]
        else:
            places = [math.ceil(share * count) for share in _SHARES_TRIED]
        return cls([place for place in dict.fromkeys(places) if place < count], halves=not found)
