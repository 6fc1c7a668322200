"""Sampling from any OpenAI-compatible server, which holds the weights."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lit_reason.errors import UserError, require
from lit_reason.model.policy import Policy
from lit_reason.records import Rollout
from lit_reason.sampling.exchange import NOT_TEXT, Call, Refusal, Resend, TryAgain
from lit_reason.sampling.openai_api import Dialect, explained, is_overflow, read_rollout
from lit_reason.sampling.replicas import Replicas
from lit_reason.sampling.sampler import Request, Sampler, Sampling, TextRollout
from lit_reason.seeds import derive_seed
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_EMPTY_TRIES = 3  # a model may really stop at once
_OTHER_SEEDS = 3  # for a reply that the server cannot send
_SLACK = 2  # tokens by which servers differ in where a full context ends
# What one prompt may cause, as when it is too long or meets a content filter: a refusal, and a failure at every try.
_REFUSED_PROMPT, _FAILED_PROMPT = (400, 403, 413, 422, 451), (200, 500)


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
        self.replicas, self.model = Replicas(urls or [], concurrency, timeout, patience), model
        self.needs_tokenizer = route == "completions"
        self._server: _Server | None = None

    def connect(self, name: str) -> None:
        model = self.served_name(name)
        if model != name and not self.model:
            log.warning(f"The server's only model, {model!r}, is taken to be {name}.")
        self._server = _Server(Dialect(model))

    def served_name(self, name: str) -> str:
        """What the server calls the model that --policy.name calls `name`."""
        call = Call("models", method="GET", refused=_no_list)
        replies = self.replicas.survey(call) or {"the server": self.replicas.ask(call)}
        listed = {url: names for url, reply in replies.items() if (names := _model_names(reply))}
        first = next(iter(listed.values()), [])
        model = self.model or (first[0] if len(first) == 1 else name)
        for url, names in listed.items():
            # A host of many models knows aliases, and refuses a wrong name. A server of one may answer to any.
            require(
                model in names or (self.model and len(names) > 1),
                f"{url} does not serve {model!r} but {one_line(', '.join(names), 200)}: "
                "set --sampler.model to the right one, which every replica must serve",
            )
        return model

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
        server = self._server
        assert server, "sampling comes after connect()"
        places: dict[int, tuple[int, range]] = {}  # by call: its request, and all of that request's calls
        results: dict[int, Rollout | None] = {}

        def calls() -> Iterator[Call]:
            own = range(0)
            for index, request in enumerate(requests):
                own = range(own.stop, own.stop + len(request.seeds))
                for number, seed in zip(own, request.seeds, strict=True):
                    places[number] = index, own
                    yield _Order(server, request, seed, sampling).call()

        with closing(self.replicas.stream(calls(), progress)) as replies:
            for number, rollout in replies:
                results[number], (index, own) = rollout, places.pop(number)
                if all(each in results for each in own):
                    yield index, list(filter(None, map(results.pop, own)))


@dataclass
class _Server:
    """What has been learned of it."""

    dialect: Dialect
    answered: bool = False  # from then on, the dialect is settled and the limit on tokens is known to fit
    warnings: set[str] = field(default_factory=set)

    def warn_once(self, warning: str, kind: str | None = None) -> None:
        if (kind or warning) not in self.warnings:
            self.warnings.add(kind or warning)
            log.warning(warning)


@dataclass
class _Order:
    """One rollout, over all its tries. A doubtful reply is asked for again: a fault passes, and the truth repeats.

    With no control the request is part of a measurement, which a missing or shortened reply would falsify.
    """

    server: _Server
    request: Request
    seed: int
    sampling: Sampling
    _sent: dict[str, Any] = field(default_factory=dict)
    _suspected: tuple[int, str, dict[str, Any]] | None = None  # while the control is sent: status, cause and body
    _empty: int = 0
    _reseeded: int = 0
    _cut_at: set[int] = field(default_factory=set)

    def call(self) -> Call:
        route = "chat/completions" if self.request.chat else "completions"
        return Call(route, self._body, self._read, refused=self._refused, last_chance=self._last_chance)

    def _body(self) -> dict[str, Any]:
        request = self.request
        if self._suspected and request.control:
            request = replace(request.control, limit=request.limit)
        self._sent = self.server.dialect.body(request, self.seed, self.sampling)
        return self._sent

    def _refused(self, refusal: Refusal) -> None:
        server, sent = self.server, self._sent
        if NOT_TEXT in refusal.said:
            return self._sample_anew(refusal)
        if self.request.control and server.answered and is_overflow(refusal) and not self._suspected:
            return self._skip(refusal.status, refusal.cause)
        if (
            self._body() != sent
            or (refusal.status in _REFUSED_PROMPT and self._suspect(refusal.status, refusal.cause))
            or (not server.answered and server.dialect.adapt(refusal, sent))
        ):
            raise Resend
        raise explained(refusal, bool(self.request.chat))

    def _last_chance(self, failure: TryAgain) -> bool:
        return failure.status in _FAILED_PROMPT and self._suspect(failure.status, f"every try ended in {failure}")

    def _suspect(self, status: int, cause: str) -> bool:
        """Send the control next: if that fails too, the fault is not this prompt's. False if it cannot be asked."""
        if self._suspected or not self.request.control:
            return False
        self._suspected = status, cause, self._sent
        return True

    def _read(self, reply: Any) -> TextRollout | None:
        request, server = self.request, self.server
        rollout, cut = read_rollout(reply, bool(request.chat))
        if self._suspected:
            (status, cause, failed), self._suspected, server.answered = self._suspected, None, True
            if self._body() != failed:  # the control has taught us the dialect
                raise Resend
            self._skip(status, cause)
            return None
        if rollout.stopped and not rollout.text.strip():
            self._empty += 1
            if self._empty < _EMPTY_TRIES:
                raise TryAgain("an empty reply")
        if cut and rollout.length < request.limit - _SLACK:
            self._doubt_cut(rollout)
        server.answered = True
        if left_out := ", ".join(sorted(server.dialect.left_out)):
            server.warn_once(f"The server does not take {left_out}, so its own defaults hold for them.")
        if rollout.length > request.limit:
            server.warn_once("The server does not keep to the limit on tokens. Longer replies count in full.")
        if not request.chat and rollout.prompt_length != len(request.prompt_tokens):
            server.warn_once("The server counts other prompt tokens than it was sent: it may have changed them.")
        return rollout

    def _sample_anew(self, refusal: Refusal) -> None:
        if self.sampling.temperature and self._reseeded < _OTHER_SEEDS:
            self.server.warn_once("The server cannot send replies that are not valid text, so they are sampled anew.")
            self.seed, self._reseeded = derive_seed(self.seed, "anew"), self._reseeded + 1
            raise Resend
        if not self.request.control:
            raise UserError(f"{refusal.cause}: it cannot send bytes that are not text, so use the built-in sampler")
        self._skip(refusal.status, refusal.cause)

    def _skip(self, status: int, cause: str) -> None:
        self.server.warn_once(f"Some prompts get no reply, because {cause}", kind=str(status))

    def _doubt_cut(self, rollout: TextRollout) -> None:
        """llama.cpp ends a reply without a word when its context is full, which would pass for the budget's cut."""
        cause = f"cut after {rollout.length} of its {self.request.limit} tokens"
        if rollout.length not in self._cut_at:
            self._cut_at.add(rollout.length)
            raise TryAgain(f"a reply that was {cause}")
        cure = "lower --budget.eval_tokens, or start the server with a longer context"
        require(self.request.control, f"the server has no room, and a reply was {cause}: {cure}")
        self.server.warn_once(f"The server cuts replies before their limit: {cure}.")


def _no_list(refusal: Refusal) -> None:
    """A server need not list its models, and a key need not be allowed to ask."""
    if refusal.status not in (400, 403, 404, 405, 501):
        raise refusal


def _model_names(reply: Any) -> list[str]:
    entries = reply.get("data") if isinstance(reply, dict) else reply
    entries = entries if isinstance(entries, list) else []
    return [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]
