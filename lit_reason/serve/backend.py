"""The work that blocks: sampling through `predict`'s solver, and forwarding to the server behind it."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.client.endpoints import Refusal
from lit_reason.client.replicas import BrokenStream, Call
from lit_reason.data.turns import standard_tools
from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.predict.attempts import Attempt, share_out
from lit_reason.predict.solver import Solver
from lit_reason.records import Problem, Prompt
from lit_reason.sampling.sampler import Sampling
from lit_reason.sampling.server import ServerSampler
from lit_reason.sampling.vllm import VllmSampler
from lit_reason.serve import shares
from lit_reason.serve.protocol import ChatRequest, Json, Rejected, Said
from lit_reason.step.collector import Collector
from lit_reason.step.stages import Stages
from lit_reason.tasks import Task
from lit_reason.tasks.tool_calls import with_json_calls

_CALLERS_FAULT = (400, 413, 422)
_TRIES_ON_500 = 4  # a server may answer so to a request that can never work


@dataclass(frozen=True)
class Order:
    """What all the prompts of one call to the sampler have in common."""

    sampling: Sampling
    limit: int | None  # on one prompt's reply, where its callers set one
    as_given: bool  # the chat goes to the model without the task's wording
    forces: bool


class Backend:
    """It takes `lanes` calls at once. If it `batches`, a call should hold every prompt that is ready."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        sampler = solver.llm.sampler
        self.name = str(solver.llm.settings.name)
        solver.llm.encoder.checks_switch = False  # a caller may switch the thinking, as on any server
        self.server = sampler if isinstance(sampler, ServerSampler) else None
        vllm = sampler.servers if isinstance(sampler, VllmSampler) else None
        replicas = getattr(self.server or vllm, "replicas", None)
        self.lanes: int = replicas.concurrency * len(replicas.urls) if replicas else 1
        self.batches = not replicas
        if self.server:
            self.name = self.server.served_name(self.name)

    def sample(
        self, prompts: Sequence[Prompt], order: Order, check: Callable[[], None]
    ) -> Iterator[tuple[int, list[tuple[Attempt, Said | None]]]]:
        """Each prompt's index, with each problem's cost and text, as it ends. `check` raises to cancel."""
        llm = self.solver.llm
        forcing = llm.forcing if order.forces else None
        collector = self._collector(order.as_given, check)
        encoder = collector.encoder
        task = collector.task

        def limit_for(prompt_length: int) -> int:
            return min(llm.limit_for(prompt_length), order.limit or llm.limits.tokens)

        lenient = self.solver.protocol.lenient
        for index, reply in collector.stream(enumerate(prompts), limit_for, order.sampling, lenient, forcing):
            problems = reply.prompt.problems
            stopped = reply.rollout.stopped
            text = encoder.marks.standardised(reply.text)
            in_think = encoder.starts_in_think(stopped)
            texts: list[Said | None]
            if len(problems) == 1:
                tools = problems[0].tools
                if tools and stopped:
                    text = with_json_calls(text, tools, getattr(encoder, "tokenizer", None))
                texts = [shares.whole(text, task, stopped, in_think, bool(tools))]
            else:
                # A chat server's template may have opened the thinking, which then has no tag until it ends.
                unseen = not (stopped or collector.sampler.needs_tokenizer) and encoder.thinking
                questions = [problem.question for problem in problems]
                texts = list(shares.sections(text, task, questions, reply.pieces, stopped, in_think or unseen))
            yield index, list(zip(share_out(reply, range(len(problems))), texts, strict=True))

    def check_chat(self, problem: Problem) -> None:
        """A chat that the template refuses is its caller's fault, and must not end a call that others share."""
        collector = self._collector(True, lambda: None)
        try:
            if collector.sampler.needs_tokenizer:
                collector.encoder.render(collector.chat([problem]))
        except UserError as error:
            raise Rejected(400, "invalid_request", str(error)) from None

    def forward(self, body: Json, check: Callable[[], None], relay: Callable[[str], object] | None) -> Json | None:
        """The server's own completion, or its own refusal. None once its stream has gone to `relay`."""
        call = Call(
            "chat/completions", body | {"model": self.name}, _completion, tries_on_500=_TRIES_ON_500, relay=relay
        )
        replicas = self._own_sampler().replicas
        try:
            return dict(replicas.stream([replicas.send(call)], lambda _: check()))[0]
        except BrokenStream:
            raise Rejected(502, "back_end_failed", "the model's reply broke off: send the request again") from None
        except Refusal as refusal:
            if refusal.status in _CALLERS_FAULT:
                raise _as_ours(refusal) from None
            raise

    def _collector(self, as_given: bool, check: Callable[[], None]) -> Collector:
        collector = replace(self.solver.collector, sampler=self._own_sampler(), stages=Stages(), tasks={})
        collector.stages.show = lambda _: check()
        if as_given:
            collector.task = Task()
            collector.encoder = copy.copy(collector.encoder)
            wording = collector.encoder.wording
            collector.encoder.wording = PromptFormat(wording.template, thinking=wording.thinking)
        return collector

    def _own_sampler(self) -> Any:
        """It shares the connections and their limits. Its patience is its own, or traffic would renew it for ever."""
        if self.batches:
            return self.solver.llm.sampler
        client: Any
        sampler = client = copy.copy(self.solver.llm.sampler)
        if isinstance(sampler, VllmSampler):
            client = sampler.servers = copy.copy(sampler.servers)
        client.replicas = copy.copy(client.replicas)
        return sampler


def problem_of(request: ChatRequest) -> Problem:
    """A question with no system message is a row of text to the task, which adds to it what it did in training."""
    chat = request.chat
    is_bare = request.is_question and len(chat) == 1
    return Problem(
        chat[-1]["content"].strip(), "", chat=() if is_bare else tuple(chat), tools=standard_tools(request.tools or ())
    )


def _completion(reply: Json) -> Json:
    finished = [each["message"].keys() and each["finish_reason"] != "abort" for each in reply["choices"]]
    if not (finished and all(finished)):
        raise ValueError("no finished choice")
    return reply


def _as_ours(refusal: Refusal) -> Rejected:
    rejected = Rejected(refusal.status, "invalid_request", refusal.said[:2000])
    with suppress(LookupError, TypeError, ValueError):
        rejected.body["error"] |= json.loads(refusal.said)["error"]
    return rejected
