"""Sampling from any OpenAI-compatible server, which holds the weights."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lit_reason.client.endpoints import NOT_TEXT, Refusal, TryAgain
from lit_reason.client.replicas import Call, Replicas, Unanswered
from lit_reason.errors import require
from lit_reason.model.policy import Policy
from lit_reason.records import Rollout
from lit_reason.sampling.jobs import Jobs
from lit_reason.sampling.loops import until_loop
from lit_reason.sampling.openai_api import (
    NO_SWITCH,
    NO_TOOLS,
    Dialect,
    effort_for,
    explained,
    has_thought,
    is_overflow,
    ollama_context,
    read_rollout,
    refused_cut,
)
from lit_reason.sampling.sampler import Request, Sampler, Sampling, TextRollout
from lit_reason.seeds import derive_seed
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_EMPTY_TRIES = 3  # a model may really stop at once
_OTHER_SEEDS = 3  # for a reply that the server cannot send
_SLACK = 2  # tokens by which servers differ in where a full context ends
_OLLAMA_LEAST_CONTEXT = 2048  # the shortest that any version has by default
# What one prompt may cause, as when it is too long or meets a content filter: a refusal, and a failure at every try.
_REFUSED_PROMPT = (400, 403, 413, 422, 451)
_FAILED_PROMPT = {200, 500}
# What vLLM, SGLang and llama.cpp list of a model's weights. Other fields, such as `created`, change at each start.
_WEIGHTS_FACTS = ("root", "parent", "n_params", "size")


class ServerSampler(Sampler):
    """Samples from an OpenAI-compatible server. Its key is read from the environment variable LIT_REASON_API_KEY.

    Args:
        urls: The server's address, as in http://localhost:8000/v1, or a list of its replicas.
        model: The server's name for the model; null is --policy.name, or the only model that it serves.
        route: `completions` sends training's exact tokens, and reads the tokenizer of --policy.name. `chat` sends
            messages, and reads no file.
        concurrency: The most requests that each replica has at once.
        timeout: Seconds for one try of one request.
        patience: Seconds for which a failing request is tried again while no other succeeds.
    """

    needs_weights = False

    def __init__(
        self,
        urls: list[str] | str | None = None,
        model: str | None = None,
        route: Literal["completions", "chat"] = "completions",
        concurrency: int = 16,
        timeout: float = 1800.0,
        patience: float = 120.0,
    ) -> None:
        require(route in ("completions", "chat"), "--sampler.route must be completions or chat")
        self.replicas = Replicas(urls or [], concurrency, timeout, patience)
        self.model = model
        self.needs_tokenizer = route == "completions"
        self._warnings: set[str] = set()

    def connect(self, name: str) -> None:
        model, self._cards = self._find(name)
        if model != name and not self.model:
            log.warning(f"The server's only model, {model!r}, is taken to be {name}: check that it is.")
        self._dialect = Dialect(model, effort_for(" ".join([model, *self._cards])))
        self._ollama_contexts: dict[str, int] = {}  # by replica

    def identity(self) -> str:
        return " ".join([self._dialect.model, *sorted(self._cards)])

    def served_name(self, name: str) -> str:
        """What the server calls the model that --policy.name calls `name`."""
        return self._find(name)[0]

    def _find(self, name: str) -> tuple[str, set[str]]:
        """That name, and what the replicas say of the weights behind it."""
        # A server need not list its models, and a key need not be allowed to ask.
        call = Call("models", method="GET", none_on=(400, 403, 404, 405, 501))
        replies = self.replicas.survey(call) or {"the server": self.replicas.ask(call)}
        listed = {url: names for url, reply in replies.items() if (names := _models(reply))}
        first = list(next(iter(listed.values()), ()))
        model = self.model or (first[0] if len(first) == 1 else name)
        for url, names in listed.items():
            # A host of many models knows aliases, and refuses a wrong name. A server of one may answer to any.
            # Ollama lists a name with its tag.
            require(
                model in names or f"{model}:latest" in names or (self.model and len(names) > 1),
                f"{url} does not serve {model!r} but {one_line(', '.join(names), 200)}: "
                "set --sampler.model to the right one, which every replica must serve",
            )
        return model, {card for models in listed.values() if (card := models.get(model))}

    def serving(self, policy: Policy | None) -> AbstractContextManager[None]:
        return nullcontext()

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        groups = dict(self.stream(requests, sampling, progress))
        return [groups[index] for index in range(len(requests))]

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """A call for each rollout, since few servers take `n` and none takes a seed for each."""

        async def job(index: int, request: Request, seed: int) -> tuple[int, int, Rollout | None]:
            try:
                return index, len(request.seeds), await _Order(self, request, seed, sampling).rollout()
            except Refusal as refusal:
                raise explained(refusal, bool(request.chat)) from None

        jobs = Jobs(requests, lambda index, request: (job(index, request, seed) for seed in request.seeds))
        groups: dict[int, dict[int, Rollout | None]] = defaultdict(dict)
        with closing(self.replicas.stream(jobs, progress)) as results:
            for number, (index, size, rollout) in results:
                groups[index][number] = rollout
                if len(groups[index]) == size:
                    yield index, [each for _, each in sorted(groups.pop(index).items()) if each]

    async def _ollama_context(self) -> int | None:
        """The shortest of the replicas'. Ollama tells it only while the model is loaded."""
        call = Call(
            "/api/ps", read=lambda loaded: ollama_context(loaded, self._dialect.model), method="GET", patience=0
        )
        for url in self.replicas.urls:
            with suppress(Refusal):
                if url not in self._ollama_contexts and (context := await self.replicas.send(call, url)):
                    self._ollama_contexts[url] = context
        return min(self._ollama_contexts.values(), default=None)

    def _warn_once(self, warning: str, kind: str | None = None) -> None:
        if (kind or warning) not in self._warnings:
            self._warnings.add(kind or warning)
            log.warning(warning)


@dataclass
class _Order:
    """One rollout, over all its tries. A doubtful reply is asked for again: a fault passes, and the truth repeats.

    With no control the request is part of a measurement, which a missing or shortened reply would falsify.
    """

    server: ServerSampler
    request: Request
    seed: int
    sampling: Sampling
    _empty: int = 0
    _reseeded: int = 0
    _from_ollama: bool = False
    _cut_at: set[int] = field(default_factory=set)

    async def rollout(self) -> TextRollout | None:
        """None if the fault is this prompt's: the server answers the control, and not it."""
        request, server = self.request, self.server
        sent = self._body(request)
        try:
            rollout = await self._ask(request, self._read)
            shifted = self._from_ollama and await self._was_shifted(rollout)
            return None if shifted else until_loop(rollout, request, self.sampling)
        except Refusal as refusal:
            failed = isinstance(refusal, Unanswered) and bool(refusal.statuses & _FAILED_PROMPT)
            not_text = NOT_TEXT in refusal.said
            if not (request.control and (failed or not_text or refusal.status in _REFUSED_PROMPT)):
                raise
            if NO_TOOLS.search(refusal.cause):  # the control has none, and would put the blame on each prompt
                raise
            if not (not_text or (server._dialect.settled and is_overflow(refusal))):
                control = replace(request.control, limit=request.limit)
                await self._ask(control, lambda reply: read_rollout(reply, bool(request.chat)), 0 if failed else None)
                server._dialect.settled = True
                if self._body(request) != sent:  # the control has taught us the dialect
                    return await self.rollout()
            server._warn_once(f"Some prompts get no reply, because {refusal.cause}", kind=str(refusal.status))
            return None

    def _body(self, request: Request) -> dict[str, Any]:
        return self.server._dialect.body(request, self.seed, self.sampling)

    async def _ask(self, request: Request, read: Callable[[Any], Any], patience: float | None = None) -> Any:
        """The dialect is learned only from a request with no control, whose own text is not in doubt."""
        server, route = self.server, "chat/completions" if request.chat else "completions"
        while True:
            try:
                sent = self._body(request)
                return await server.replicas.send(Call(route, sent, read, patience=patience, affinity=request.episode))
            except Refusal as refusal:
                if cut := refused_cut(refusal, request):
                    server._warn_once(
                        "The server sends no reply that meets the limit, so its prompt tokens are a guess."
                    )
                    return cut
                if NOT_TEXT in refusal.said and self.sampling.temperature and self._reseeded < _OTHER_SEEDS:
                    server._warn_once("The server cannot send replies that are not text, so they are sampled anew.")
                    self.seed, self._reseeded = derive_seed(self.seed, "anew"), self._reseeded + 1
                elif self._body(request) == sent and (request.control or not server._dialect.adapt(refusal, sent)):
                    raise

    def _read(self, reply: Any) -> TextRollout:
        request, server = self.request, self.server
        rollout, cut = read_rollout(reply, bool(request.chat))
        self._from_ollama = reply.get("system_fingerprint") == "fp_ollama"
        if request.chat and not request.chat.thinking:
            require(
                not has_thought(rollout, is_first=not server._dialect.settled),
                f"the server's replies still hold reasoning, so it {NO_SWITCH}: set --prompt.thinking=true",
            )
        if rollout.stopped and not rollout.text.strip():
            self._empty += 1
            if self._empty < _EMPTY_TRIES:
                raise TryAgain("an empty reply")
        if cut and rollout.length < request.limit - _SLACK:
            self._doubt_cut(rollout)
        server._dialect.settled = True
        if left_out := ", ".join(sorted(server._dialect.left_out)):
            server._warn_once(f"The server does not take {left_out}, so its own defaults hold for them.")
        if rollout.length != reply["usage"]["completion_tokens"]:
            server._warn_once("The server's `completion_tokens` leaves out tokens that it reports, so they are added.")
        if rollout.length > request.limit:
            server._warn_once("The server does not keep to the limit on tokens. Longer replies count in full.")
        if not request.chat and rollout.prompt_length != len(request.prompt_tokens):
            server._warn_once(
                "The server's prompt token count is not what was sent, so it may have changed the prompt."
            )
        return rollout

    async def _was_shifted(self, rollout: TextRollout) -> bool:
        """When its context is full, Ollama forgets the start of the chat and goes on, which hurts long replies only."""
        server = self.server
        server._warn_once("Ollama ignores top_k and the repetition penalty, so those in the model's Modelfile hold.")
        context = await server._ollama_context()
        length = rollout.prompt_length + rollout.length
        if context is None and length <= _OLLAMA_LEAST_CONTEXT:
            return False
        if context is None:
            cause = f"Ollama does not tell its context, so it may have dropped the start of a chat of {length:,} tokens"
            cure = "use a newer Ollama, and let its route /api/ps through any proxy"
        elif length > context:
            cause = f"Ollama's context is {context:,} tokens, so it dropped the start of a chat of {length:,}"
            cure = "start it with a larger OLLAMA_CONTEXT_LENGTH, or lower --budget.eval_tokens"
        else:
            return False
        require(self.request.control, f"{cause}: {cure}")
        server._warn_once(f"Some prompts get no reply, because {cause}: {cure}.", kind="shifted")
        return True

    def _doubt_cut(self, rollout: TextRollout) -> None:
        """llama.cpp ends a reply without a word when its context is full, which would pass for the budget's cut."""
        cause = f"cut after {rollout.length} of its {self.request.limit} tokens"
        if rollout.length not in self._cut_at:
            self._cut_at.add(rollout.length)
            raise TryAgain(f"a reply that was {cause}")
        cure = "lower --budget.eval_tokens, or start the server with a longer context"
        require(self.request.control, f"the server's context is too short, so a reply was {cause}: {cure}")
        self.server._warn_once(f"The server cuts replies before their limit: {cure}.")


def _models(text: str | None) -> dict[str, str]:
    """Each listed model's card, by name."""
    with suppress(ValueError, LookupError, TypeError):
        reply = json.loads(text or "")
        return {str(entry["id"]): _card(entry) for entry in (reply["data"] if isinstance(reply, dict) else reply)}
    return {}


def _card(entry: dict[str, Any]) -> str:
    facts = entry | (entry.get("meta") or {})
    return " ".join(f"{name}={facts[name]}" for name in _WEIGHTS_FACTS if facts.get(name))
