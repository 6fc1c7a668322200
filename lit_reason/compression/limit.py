"""The limit on a reply's tokens, from the replies that the starting model gives."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lit_reason.errors import UserError
from lit_reason.evaluation.replay import Replay
from lit_reason.evaluation.suite import Suite
from lit_reason.llm import LLM
from lit_reason.progress import Progress
from lit_reason.records import EvalPrompt
from lit_reason.sampling.loops import is_looping

log = logging.getLogger(__name__)

FIRST_LIMIT = 512
HIGHEST_LIMIT = 32768
_GROWTH = 4  # only the replies that were cut are sampled again, so this wastes at most a third
_HEADROOM = 2  # times the longest reply: the test set is larger, and will hold longer ones
_FEW = 0.03  # of the replies may be cut without raising the limit
_TOO_MANY = 0.25
_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Lengths:
    limit: int
    longest: int  # of the replies that ended
    cut: float  # the share that needed more room. One that loops would fill any limit, and does not count


def measured_limit(llm: LLM, suite: Suite, replay: Replay) -> int:
    """Raise the limit until few replies are cut. The replay keeps them, so evaluating them next costs nothing."""
    highest = min(HIGHEST_LIMIT, llm.source.context_window)
    found = measure(llm.limited(tokens=min(FIRST_LIMIT, highest)), suite, replay)
    while found.cut > _FEW and found.limit < highest:
        limit = min(_GROWTH * found.limit, highest)
        log.info(f"{found.cut:.0%} of the replies were cut off at {found.limit:,} tokens, so they get {limit:,}.")
        found = measure(llm.limited(tokens=limit), suite, replay)
    ample = FIRST_LIMIT * max(math.ceil(_HEADROOM * found.longest / FIRST_LIMIT), 1)
    return min(max(ample, found.limit if found.cut else 0), highest)


def require_few_cut(llm: LLM, suite: Suite, replay: Replay) -> None:
    """Against a starting model that is cut off, any shorter model would seem to keep its accuracy."""
    found = measure(llm, suite, replay)
    said = f"{found.cut:.0%} of the starting model's replies were cut off at {found.limit:,} tokens"
    room = found.limit < llm.source.context_window
    cure = "raise --budget.eval_tokens" if room else "use a model with a longer context window"
    if found.cut > _TOO_MANY:
        raise UserError(f"{said}, so a verdict would flatter any shorter model: {cure}")
    if found.cut > _FEW:
        log.warning(f"warning: {said}, and count as wrong. To judge against their answers too, {cure}.")


def measure(llm: LLM, suite: Suite, replay: Replay) -> Lengths:
    protocol, ranks = suite.protocol, llm.ranks

    def work(share: Sequence[EvalPrompt]) -> list[list[tuple[int, bool]]]:
        shown = llm.stages.shown and ranks.rank == 0
        progress = Progress("measuring", len(share), 0, shown, _SECONDS_BETWEEN_LINES)

        def tick(_: int) -> None:
            ranks.cancel_if_signalled()
            progress.show(f"up to {llm.limits.tokens:,} tokens")

        prompts = enumerate(each.prompt for each in share)
        how = llm.limit_for, llm.sampling(protocol), protocol.lenient, None
        found: list[list[tuple[int, bool]]] = [[] for _ in share]
        with progress.bar:
            for index, replies in suite.collector(llm).replies(prompts, protocol.samples, *how, tick, replay.record):
                for rollout in (reply.rollout for reply in replies):
                    needs_room = not (rollout.stopped or rollout.unsampled or is_looping(rollout.tokens))
                    needs_room &= not rollout.episode or len(rollout.tokens) >= llm.limits.tokens  # not its turns
                    found[index].append((len(rollout.tokens) if rollout.stopped else 0, needs_room))
                progress.advance(f"up to {llm.limits.tokens:,} tokens")
        return found

    with llm.serving():
        replies = [each for own in ranks.map(work, suite.prompts()) for each in own] or [(0, False)]
    lengths, needs_room = zip(*replies, strict=True)
    return Lengths(llm.limits.tokens, max(lengths), sum(needs_room) / len(needs_room))
