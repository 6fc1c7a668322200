"""Where a log's tokens go, counted in one pass and in bounded memory."""

import json
import math
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Self

from lit_reason.data.cells import Unusable
from lit_reason.data.logs.files import Place, Skips
from lit_reason.data.logs.formats import MISSHAPEN, UNKNOWN, Exchange
from lit_reason.data.logs.requests import NO_RESPONSE, gists_of, problem_of
from lit_reason.data.logs.responses import Reply, Usage, text_in
from lit_reason.data.logs.routes import Route, route_of
from lit_reason.records import Message, Problem
from lit_reason.tasks.gists import majority

BYTES_PER_TOKEN = 4
OTHER_ROUTES = Route("others", "", "", ())
UNREPEATABLE = "cut off, or cannot be asked again"  # beside the kinds of gist

_MOST_ROUTES = 1000
_ALL_READ = 2000  # requests. Of later ones, ever fewer are read for their kind of reply
_TAIL = 2000  # the characters at the end of a text in which a loop is looked for
_SHORTEST_LOOP = 300
_PHRASE = 40
_LOOP_PACKED = 0.15  # prose compresses to about half of its size, and a loop that counts up to less than this
_PACKING_OVERHEAD = 40


@dataclass
class Tally:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompts
    completion_tokens: int = 0
    thinking_tokens: int = 0  # of the completions
    cut: int = 0  # requests with a reply that was cut off
    cut_tokens: int = 0
    looping: int = 0
    looping_tokens: int = 0
    estimated: int = 0  # requests that the log has no counts for
    estimated_thinking: int = 0  # those that it has counts for, but not of their thinking
    lengths: Counter[int] = field(default_factory=Counter)  # requests by completion tokens, rounded to two digits
    kinds: Counter[str] = field(default_factory=Counter)  # requests by the kind of their reply, from a sample

    def __iadd__(self, other: "Tally") -> Self:
        for each in fields(self):
            setattr(self, each.name, getattr(self, each.name) + getattr(other, each.name))
        return self

    def add(self, exchange: Exchange) -> None:
        replies = exchange.replies
        usage = exchange.usage or Usage(0, 0, 0, 0)
        if not (usage.prompt and usage.completion):
            prompt, completion = _estimate(exchange)
            usage = usage._replace(prompt=usage.prompt or prompt, completion=usage.completion or completion)
        thinking = usage.thinking or _thinking_share(replies, usage.completion)
        is_looping = any(_loops(reply.thinking, reply.is_cut) or _loops(reply.text, reply.is_cut) for reply in replies)
        self.requests += 1
        self.prompt_tokens += usage.prompt
        self.cached_tokens += usage.cached
        self.completion_tokens += usage.completion
        self.thinking_tokens += thinking
        self.lengths[round(usage.completion, 2 - len(str(usage.completion)))] += 1
        if usage != exchange.usage:
            self.estimated += 1
        elif thinking != usage.thinking:
            self.estimated_thinking += 1
        if any(reply.is_cut for reply in replies):
            self.cut += 1
            self.cut_tokens += usage.completion
        if is_looping:
            self.looping += 1
            self.looping_tokens += usage.completion


@dataclass
class RouteTally:
    route: Route
    first: Place
    tally: Tally = field(default_factory=Tally)


@dataclass
class Spending:
    """Call `add` with each exchange."""

    route_column: str | None
    skips: Skips = field(default_factory=Skips)
    routes: dict[str, RouteTally] = field(default_factory=dict)
    others: RouteTally | None = None  # the smallest routes together, where there are too many
    _added: int = 0

    def add(self, place: Place, exchange: Exchange) -> None:
        if not exchange.is_billed:
            return
        if not (exchange.usage or exchange.replies):
            return self.skips.add(NO_RESPONSE, place)
        try:
            route = route_of(exchange, self.route_column)
            own = self.routes.get(route.name) or RouteTally(route, place)
            own.tally.add(exchange)
        except MISSHAPEN:
            return self.skips.add(UNKNOWN, place)
        self.routes[route.name] = own
        self._added += 1
        # By a hash and not by turns, since a log may alternate between calls and answers.
        stride = self._added // _ALL_READ + 1
        if zlib.crc32(b"%d" % self._added) % stride == 0:
            own.tally.kinds[_kind_of(exchange)] += stride
        if len(self.routes) > 2 * _MOST_ROUTES:
            self._merge_smallest()

    def _merge_smallest(self) -> None:
        by_size = sorted(self.routes.items(), key=lambda item: -item[1].tally.completion_tokens)
        self.routes = dict(by_size[:_MOST_ROUTES])
        merged = Tally()
        for _, each in by_size[_MOST_ROUTES:]:
            merged += each.tally
        self.others = self.others or RouteTally(OTHER_ROUTES, by_size[-1][1].first)
        self.others.tally += merged


def _estimate(exchange: Exchange) -> tuple[int, int]:
    """The tokens of the prompt and of the completion."""
    said = (text_in(turn.get("content") or turn.get("output")) + _written(turn) for turn in exchange.messages)
    prompt = _size("".join(said)) + (_size(json.dumps(exchange.tools, default=str)) if exchange.tools else 0)
    completion = sum(_size(reply.thinking) + _said(reply) for reply in exchange.replies)
    return math.ceil(prompt / BYTES_PER_TOKEN), math.ceil(completion / BYTES_PER_TOKEN)


def _thinking_share(replies: list[Reply], completion: int) -> int:
    """The completion's tokens, shared out by the length of the text."""
    thought = sum(_size(reply.thinking) for reply in replies)
    return round(completion * thought / (thought + sum(map(_said, replies)))) if thought else 0


def _said(reply: Reply) -> int:
    return _size(reply.text + _written({"tool_calls": reply.calls}))


def _written(turn: Message) -> str:
    """The names and the arguments of its calls."""
    calls = [turn] if turn.get("type") == "function_call" else turn.get("tool_calls") or ()
    functions = (call.get("function") or call for call in calls)
    return "".join(f"{function.get('name')}{text_in(function.get('arguments'))}" for function in functions)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _loops(text: str, is_cut: bool) -> bool:
    """Whether its end compresses far better than prose. That is slow, so it is tried only on likely texts."""
    if len(text) < _SHORTEST_LOOP:
        return False
    tail = text[-_TAIL:]
    if not is_cut and tail.count(tail[-2 * _PHRASE : -_PHRASE]) < 3:
        return False
    raw = tail.encode(errors="replace")
    return len(zlib.compress(raw)) < _PACKING_OVERHEAD + _LOOP_PACKED * len(raw)


def _kind_of(exchange: Exchange) -> str:
    with suppress(Unusable, *MISSHAPEN):
        problem = Problem("", "") if exchange.previous else problem_of(exchange)
        if gists := gists_of(exchange, problem):
            return majority(gists).kind
    return UNREPEATABLE
