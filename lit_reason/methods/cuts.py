"""Where the thinking of a right reply can end, as the model shows when it is made to answer there."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lit_reason.methods.sentences import Sentences
from lit_reason.methods.waste import arrivals
from lit_reason.records import Prompt

_ARRIVALS_TRIED = (0, 1, 3, 7)  # each try reads the thinking again, so they spread out
_SHARES_TRIED = (1 / 8, 1 / 4, 1 / 2)  # of thinking that never states the answer, as before code

ForcedRight = Callable[[Sequence[tuple[Prompt, str]]], list[bool]]  # for each prompt and the start of a reply


class Thought(NamedTuple):
    prompt: Prompt
    thinking: Sentences
    solved: bool  # every rollout of the prompt was right


class Cut(NamedTuple):
    sentences: int  # that come before it
    is_easy: bool  # the model is right with no thinking at all, so it depends on none of them


def find_cuts(thoughts: Mapping[int, Thought], forced_right: ForcedRight) -> dict[int, Cut]:
    """The earliest place that holds. Thinking in which none does stays whole."""

    def holding(places: dict[int, int]) -> list[int]:
        begun = {key: (thoughts[key].prompt, thoughts[key].thinking.first(n).reply) for key, n in places.items()}
        distinct = list(dict.fromkeys(begun.values()))
        right = dict(zip(distinct, forced_right(distinct), strict=True)) if distinct else {}
        return [key for key in begun if right[begun[key]]]

    places = {key: _places(thought) for key, thought in thoughts.items()}
    easy = holding({key: 0 for key, thought in thoughts.items() if thought.solved})
    cuts = {key: Cut(places[key][0], is_easy=True) for key in easy}
    while tried := {key: own.pop(0) for key, own in places.items() if len(own) > 1 and key not in cuts}:
        cuts |= {key: Cut(tried[key], is_easy=False) for key in holding(tried)}
    return {key: cuts.get(key) or Cut(own[-1], is_easy=False) for key, own in places.items()}


def _places(thought: Thought) -> list[int]:
    """As numbers of sentences, in order. The last is the whole."""
    texts = thought.thinking.texts
    if found := arrivals(texts, thought.prompt.problems[0]):
        ends = {found[rank] + 1 for rank in _ARRIVALS_TRIED if rank < len(found)}
    else:
        ends = {max(round(share * len(texts)), 1) for share in _SHARES_TRIED}
    return sorted({*ends, len(texts)})
