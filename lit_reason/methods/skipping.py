"""Whether the policy needs to think at all.

It is decided for all problems together. A model that is taught to skip on the easy ones skips on the hard ones too.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from lit_reason.methods.sentences import ThinkingReply
from lit_reason.methods.step import Step
from lit_reason.records import Group
from lit_reason.step.replies import ReplyReader

log = logging.getLogger(__name__)

_LUCK = 0.01  # the share of the replies that skipping may lose, rounded up


class Skipped(NamedTuple):
    opening: str  # of a reply, up to the mark that ends its empty thinking
    groups: list[Group]


def skip_if_needless(groups: Sequence[Group], step: Step, reader: ReplyReader) -> Skipped | None:
    """The same prompts' rollouts with no thinking, if those are as often right."""
    texts = (reader.text_of(rollout) for group in groups for rollout in group.rollouts)
    thought = next(filter(None, (ThinkingReply.of(text, reader.encoder.marks) for text in texts)), None)
    if not thought:
        return None
    start = reader.encode(thought.opening + thought.closing.lstrip())
    skipped = step.sample([group.prompt for group in groups], stored=True, start=start)
    # Thinking that was cut off is left out, or its failures would hide a loss on other problems.
    compared = [
        (before.correct[member, 0], rollout_after.stopped and after.correct[member, 0])
        for before, after in zip(groups, skipped, strict=True)
        for member, rollout_after in enumerate(after.rollouts)
        if before.rollouts[member].stopped
    ]
    thinking, skipping = (sum(bool(pair[side]) for pair in compared) for side in (0, 1))
    is_needless = skipping > 0 and thinking - skipping <= math.ceil(_LUCK * len(compared))
    log.info(
        f"Of {len(compared)} replies, {thinking} are right with thinking and {skipping} without. "
        f"So the model learns {'not to think' if is_needless else 'to end its thinking sooner'}."
    )
    return Skipped(thought.opening, skipped) if is_needless else None
