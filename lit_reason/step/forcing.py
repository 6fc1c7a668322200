"""Budget forcing: a reply that met its limit is made to answer in a few more tokens, which count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lit_reason.records import Prompt, Rollout
from lit_reason.sampling.sampler import Request
from lit_reason.seeds import derive_seed
from lit_reason.step.replies import Reply, ReplyReader, length_of
from lit_reason.tasks import Task
from lit_reason.tasks.fences import closing_fence
from lit_reason.tasks.packing import CUT_OFF, Piece

NEEDS_TOKENS = "a chat server cannot go on from a reply that was cut"
NOT_IN_EPISODES = "an episode with tools cannot be made to answer"
_LEAD = "Final answer:"  # where neither the task nor the end of the thinking asks for one
_WRITTEN = 48  # tokens, ample for what is written for the model before one answer


@dataclass(frozen=True)
class Forcing:
    """`answer_tokens` is the limit on one forced answer; None is the task's own."""

    context_window: int
    answer_tokens: int | None = None

    def allowed(self, task: Task) -> int:
        return self.answer_tokens or task.answer_tokens

    def room(self, task: Task, problems: int) -> int:
        """The most tokens that forcing adds to a reply."""
        return problems * (_WRITTEN + self.allowed(task))

    def leaving_room(self, request: Request, prompt: Prompt, task: Task) -> Request:
        """A reply that would fill the context window is cut a little sooner."""
        most = self.context_window - len(request.prompt_tokens) - self.room(task, len(prompt.problems))
        return replace(request, limit=min(request.limit, most)) if most > 0 else request


class Draft:
    """One reply, whose missing answers are forced one after the other."""

    def __init__(self, forcing: Forcing, reader: ReplyReader, task: Task, reply: Reply, seed: int) -> None:
        self.forcing, self.reader, self.task, self.reply, self.seed = forcing, reader, task, reply, seed
        self._waiting = [] if reply.rollout.stopped else list(range(len(reply.pieces)))
        self._tokens = reader.tokens_of(reply.rollout) if self._waiting else reply.rollout.tokens

    def next_request(self) -> Request | None:
        reply, reader = self.reply, self.reader
        self._waiting = [position for position in self._waiting if _is_open(reply.pieces[position])]
        if not self._waiting:
            return None
        number = self._waiting.pop(0) + 1
        closing = reader.end_of_thinking(reply.prompt_tokens, reply.text)
        header = f"### Problem {number}\n" * (len(reply.pieces) > 1)
        opening = opening_of(self.task, number)
        gap = closing or (closing_fence(reply.text.rpartition("</think>")[2]) * self.task.fenced + "\n\n")
        self._written = gap + header + (opening or _LEAD * (not closing))
        self._header, self._opening, self._number = header, opening, number
        context = np.concatenate([reply.prompt_tokens, self._tokens, reader.encode(self._written)])
        limit = min(self.forcing.allowed(self.task), self.forcing.context_window - len(context))
        return Request(context, (derive_seed(self.seed, "forced", number),), limit) if limit > 0 else None

    def add(self, endings: list[Rollout]) -> None:
        """Only the forced part is read, so that nothing in the unfinished working passes for the answer."""
        if not endings:  # a server may refuse one prompt of a prediction
            return
        [ending] = endings
        reply, reader, said, finished = self.reply, self.reader, self.reader.text_of(ending), ending.stopped
        if self._opening and (whole := self.task.answer_extent.match(said)):
            said, finished = whole[0], True
        forced = reader.encoder.marks.standardised(self._header + self._opening + said)
        questions = [problem.question for problem in reply.prompt.problems]
        found, _ = self.task.read(
            forced, len(reply.pieces), stopped=finished, lenient=reader.lenient, questions=questions
        )
        text, pieces = reply.text + self._written + said, list(reply.pieces)
        self._tokens = np.concatenate([self._tokens, reader.encode(self._written + said)])
        sampled = length_of(ending)
        length, spans, rollout = reply.length + len(reader.encode(self._written)) + sampled, reply.spans, reply.rollout
        for position in (self._number - 1, *self._waiting):
            if found[position].answer is not None:
                pieces[position] = replace(found[position], span=pieces[position].span)
        if len(pieces) == 1:
            pieces = [replace(pieces[0], span=(0, len(text)), text=reader.encoder.marks.standardised(text))]
            spans, rollout = [(0, length)], replace(rollout, tokens=self._tokens)
        self.reply = replace(reply, rollout=rollout, text=text, pieces=pieces, spans=spans, length=length)


def joint_request(drafts: Sequence[Draft]) -> Request | None:
    """For drafts of the same reply, so that it is read only once."""
    requests = [request for draft in drafts if (request := draft.next_request())]
    return replace(requests[0], seeds=tuple(each.seeds[0] for each in requests)) if requests else None


def opening_of(task: Task, number: int) -> str:
    return task.answer_opening.replace("{number}", str(number))


def _is_open(piece: Piece) -> bool:
    """A reward function takes any unfinished text for an answer."""
    return piece.answer is None or piece.error == CUT_OFF
