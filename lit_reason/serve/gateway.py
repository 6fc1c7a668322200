"""Who waits, who shares a prompt, and who is asked again. All of this state belongs to the event loop's thread."""

import asyncio
import itertools
import json
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from lit_reason.errors import CleanStop, UserError
from lit_reason.predict.attempts import Attempt
from lit_reason.predict.solver import TOO_LONG
from lit_reason.records import Problem, Prompt
from lit_reason.sampling.sampler import Sampling
from lit_reason.seeds import derive_seed
from lit_reason.serve.backend import Backend, Order, problem_of
from lit_reason.serve.metrics import Metrics
from lit_reason.serve.protocol import ChatRequest, Json, Rejected, Said, completion
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)


class _Deserted(Exception):
    """Nobody waits for this call any more."""


@dataclass(eq=False)
class _Ticket:
    request: ChatRequest
    problem: Problem
    sampling: Sampling
    is_question: bool
    forwarded: Json | None  # the body, if it goes to a server as it is
    key: Hashable  # equal for those that may share a prompt. None goes alone
    relay: Callable[[str], object] | None = None  # takes the events of a server's own stream
    result: asyncio.Future[Json | None] = field(default_factory=asyncio.Future)  # cancelled when its caller leaves
    arrived: float | None = field(default_factory=time.monotonic)  # None once it has been sent
    held: bool = True
    isolated: bool = False  # a call that it shared has failed, so it gets its own
    tokens: int = 0
    prompt_tokens: int = 0


Pack = list[_Ticket]


class Gateway:
    """A pack is closed only when the back end has room for it, so packs fill up under load."""

    def __init__(self, backend: Backend, hold: float, pack_without_user: bool = False) -> None:
        self.backend = backend
        self.hold = hold
        self.pack_without_user = pack_without_user
        self.metrics = Metrics()
        self._solver = backend.solver
        self._numbers = itertools.count()
        self._waiting: list[_Ticket] = []
        self._free = backend.lanes
        self._threads = ThreadPoolExecutor(backend.lanes, "lit-reason-serve")

    def close(self) -> None:
        self._threads.shutdown()

    async def answer(
        self, request: ChatRequest, body: bytes, api_key: str, relay: Callable[[str], None] | None = None
    ) -> Json | None:
        """The request's completion, or None if a server's stream went to `relay`. Cancel it when its caller leaves."""
        loop = asyncio.get_running_loop()
        ticket = self._ticket(request, body, api_key)
        if relay:
            ticket.relay = lambda event: loop.call_soon_threadsafe(relay, event)
        timer = loop.call_later(self.hold, self._release, ticket)
        self._waiting.append(ticket)
        self._dispatch()
        try:
            return await ticket.result
        finally:
            timer.cancel()
            if ticket in self._waiting:
                self._waiting.remove(ticket)

    def _ticket(self, request: ChatRequest, body: bytes, api_key: str) -> _Ticket:
        protocol = self._solver.protocol
        is_question = request.is_question
        if not self.backend.server and (wanted := request.needs_server):
            message = f"this gateway cannot take {one_line(', '.join(wanted), 200)}: leave it out, or put the gateway"
            raise Rejected(400, "unsupported_parameter", f"{message} in front of a server with --config server")
        temperature = protocol.temperature if request.temperature is None else request.temperature
        stop_ids = self._solver.llm.source.stop_ids
        sampling = Sampling(temperature, request.top_p or protocol.top_p, stop_ids, ends_loops=False)
        forwarded = json.loads(body) if self.backend.server and not is_question else None
        problem = Problem("", "") if forwarded else problem_of(request)
        if not (forwarded or is_question):
            self.backend.check_chat(problem)
        key = api_key, request.user, request.safety_identifier, problem.context, sampling, request.limit
        has_owner = request.user or request.safety_identifier or self.pack_without_user
        shares = is_question and has_owner and request.seed is None  # a seed asks for a reply that can be repeated
        return _Ticket(request, problem, sampling, is_question, forwarded, key if shares else None)

    def _release(self, ticket: _Ticket) -> None:
        ticket.held = False
        self._dispatch()

    def _ready(self) -> Iterator[Pack]:
        """The packs that are full or have been held long enough, the oldest first."""
        size = self._solver.protocol.problems_per_prompt
        packs: list[Pack] = []
        filling: dict[Hashable, Pack] = {}
        for ticket in (each for each in self._waiting if not each.result.done()):
            if ticket.key is None or ticket.key not in filling or len(filling[ticket.key]) == size:
                packs.append([])
                filling[ticket.key] = packs[-1]
            filling[ticket.key].append(ticket)
        return (pack for pack in packs if len(pack) == size or pack[0].key is None or not pack[0].held)

    def _order(self, pack: Pack) -> Order:
        first = pack[0]
        limit = first.request.limit
        forces = self._solver.llm.limits.force_answer and len(pack) == 1 and first.is_question and not limit
        return Order(first.sampling, limit and limit * len(pack), not first.is_question, forces)

    def _dispatch(self) -> None:
        while self._free and (first := next(ready := self._ready(), None)):
            packs = [first]
            order = self._order(first)
            if self.backend.batches and not first[0].isolated:
                packs += [pack for pack in ready if self._order(pack) == order and not pack[0].isolated]
            sent = set(itertools.chain(*packs))
            self._waiting = [each for each in self._waiting if each not in sent]
            self._free -= 1
            for ticket in sent:
                if ticket.arrived is not None:
                    self.metrics.waiting.observe(time.monotonic() - ticket.arrived)
                ticket.arrived = None
            self._start(packs, order)

    def _start(self, packs: list[Pack], order: Order) -> None:
        loop = asyncio.get_running_loop()
        unanswered = dict(enumerate(packs))
        first = packs[0][0]
        prompts = [] if first.forwarded else list(map(self._prompt, packs))

        def check() -> None:
            if all(ticket.result.done() for pack in list(unanswered.values()) for ticket in pack):
                raise _Deserted

        def work() -> None:
            if first.forwarded:
                reply = self.backend.forward(first.forwarded, check, first.relay)
                loop.call_soon_threadsafe(lambda: _settle(unanswered.pop(0)[0], reply))
                return
            for index, shares in self.backend.sample(prompts, order, check):
                loop.call_soon_threadsafe(self._share, unanswered, index, shares)

        def ended(call: asyncio.Future[None]) -> None:
            self._free += 1
            self._recover(list(unanswered.values()), call.exception(), alone=len(packs) == len(packs[0]) == 1)
            self._dispatch()

        loop.run_in_executor(self._threads, work).add_done_callback(ended)

    def _prompt(self, pack: Pack) -> Prompt:
        self.metrics.pack_size.observe(len(pack))
        seed = pack[0].request.seed
        place = ("serve", next(self._numbers)) if seed is None else ("caller", seed)
        return Prompt(tuple(ticket.problem for ticket in pack), derive_seed(self._solver.seed, *place))

    def _share(self, unanswered: dict[int, Pack], index: int, shares: list[tuple[Attempt, Said | None]]) -> None:
        for ticket, (cost, said) in zip(unanswered.pop(index), shares, strict=True):
            ticket.tokens += cost.tokens
            ticket.prompt_tokens += cost.prompt_tokens
            self.metrics.count_tokens(cost.prompt_tokens, cost.tokens)
            # A pack has the limits of all its callers, so one of them may have taken more than their own.
            if not said or (len(shares) > 1 and cost.tokens > (ticket.request.limit or cost.tokens)):
                self._retry(ticket, "no_answer")
            elif not ticket.result.done():
                self.metrics.request_tokens.observe(ticket.tokens)
                _settle(ticket, completion(self.backend.name, said, ticket.prompt_tokens, ticket.tokens))
        self._dispatch()

    def _recover(self, packs: list[Pack], error: BaseException | None, alone: bool) -> None:
        """A request fails only on its own, so that nobody pays for another's fault."""
        if isinstance(error, UserError | CleanStop):
            log.warning(f"The back end failed: {one_line(str(error))}")
        elif error and not isinstance(error, Rejected | _Deserted):
            log.warning(f"A request could not be answered: {one_line(repr(error), 300)}")
        for ticket, shared in [(ticket, len(pack) > 1) for pack in packs for ticket in pack]:
            if shared or (error and not alone):
                ticket.isolated = bool(error)
                self._retry(ticket, "failure" if error else "no_reply")
            elif isinstance(error, Rejected):
                _settle(ticket, error)
            elif error:  # its message may name the back end's address, which callers need not know
                _settle(ticket, Rejected(502, "back_end_failed", "the model gave no reply: the gateway's log says why"))
            else:
                _settle(ticket, Rejected(400, "context_length_exceeded", f"the request has no answer: {TOO_LONG}"))

    def _retry(self, ticket: _Ticket, cause: str) -> None:
        if not ticket.result.done():
            self.metrics.retries.labels(cause).inc()
            ticket.key = None
            self._waiting.insert(0, ticket)  # it has waited longest


def _settle(ticket: _Ticket, outcome: Json | Rejected | None) -> None:
    if ticket.result.done():
        return
    if isinstance(outcome, Rejected):
        ticket.result.set_exception(outcome)
    else:
        ticket.result.set_result(outcome)
