"""Whether the policy needs to think at all.

It is decided for all problems together. A model that is taught to skip on the easy ones skips on the hard ones too.
"""

import logging
import math
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

import numpy as np

from lit_reason.methods.sentences import ThinkingReply
from lit_reason.methods.step import Step
from lit_reason.records import Group, Rollout
from lit_reason.step.replies import ReplyReader

log = logging.getLogger(__name__)

_LUCK = 0.01  # the share of the replies, and of the problems, that skipping may lose, rounded up
_MOST_TOKENS = 0.5  # of those with thinking. Some models only move their thinking behind the mark


class Skipped(NamedTuple):
    opening: str  # of a reply, up to the mark that ends its empty thinking
    groups: list[Group]


def skip_if_needless(groups: Sequence[Group], step: Step, reader: ReplyReader) -> Skipped | None:
    """The same prompts' rollouts with no thinking, if those are much shorter and as often right."""
    if not (marks := _usual_marks(groups, reader)):
        return None
    opening, closing = marks
    start = reader.encode(opening + closing.lstrip())
    skipped = step.sample([group.prompt for group in groups], stored=True, start=start)
    # Thinking that was cut off is left out, or its failures would hide a loss on other problems.
    finished = np.array([[rollout.stopped for rollout in group.rollouts] for group in groups])
    unthought = np.array([[_is_unthought(rollout, reader) for rollout in group.rollouts] for group in skipped])
    before = finished & np.array([group.correct[:, 0] for group in groups])
    after = unthought & np.array([group.correct[:, 0] for group in skipped])
    lost_replies = before.sum() - after[finished].sum()
    lost_problems = (before.all(axis=1) & ~after.any(axis=1)).sum()  # which gains on others do not make up for
    is_needless = (
        before.any()
        and after.any()
        and lost_replies <= math.ceil(_LUCK * finished.sum())
        and lost_problems <= math.ceil(_LUCK * len(groups))
        and _tokens(skipped) <= _MOST_TOKENS * _tokens(groups)
    )
    log.info(
        f"Of {finished.sum()} replies, {before.sum()} are right with thinking and {after[finished].sum()} without. "
        f"The model will learn {'not to think' if is_needless else 'to end its thinking sooner'}."
    )
    return Skipped(opening, skipped) if is_needless else None


def _usual_marks(groups: Sequence[Group], reader: ReplyReader) -> tuple[str, str] | None:
    """How thinking opens and closes, with its spacing. None unless most finished replies think."""
    texts = [reader.text_of(rollout) for group in groups for rollout in group.rollouts if rollout.stopped]
    replies = [reply for text in texts if (reply := ThinkingReply.of(text, reader.encoder.marks))]
    return mode((each.opening, each.closing) for each in replies) if len(replies) > len(texts) / 2 else None


def _is_unthought(rollout: Rollout, reader: ReplyReader) -> bool:
    """It is finished, and has not closed its thinking a second time."""
    return rollout.stopped and not ThinkingReply.of(reader.text_of(rollout), reader.encoder.marks)


def _tokens(groups: Sequence[Group]) -> int:
    return sum(int(group.lengths.sum()) for group in groups)
