"""The HTTP client: many requests over the replicas of one server, each tried until it has a result."""

import asyncio
import functools
import itertools
import json
import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx
import tenacity

from lit_reason.client.endpoints import SAMPLER, Endpoint, Refusal, Role, TryAgain, read_endpoint
from lit_reason.errors import UserError, require

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _POLL_SECONDS = 10.0, 0.1
# A machine that vanishes while it owes a reply is noticed after 50 s, and not only at the time-out.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

Job = Coroutine[Any, Any, Any]  # it has one request under way at a time
Progress = Callable[[int], None]


@dataclass(frozen=True)
class Call:
    """A request that is safe to send more than once."""

    route: str  # `completions` lies below a replica's URL, and `/health` at its server's root
    body: Any = None  # sent as JSON
    read: Callable[[Any], Any] | None = None  # from the reply's JSON to the result, which is else its text
    method: str = "POST"
    none_on: tuple[int, ...] = ()  # statuses that give the result None
    patience: float | None = None  # in place of the client's; with 0, each replica is tried once
    tries_on_500: float = math.inf  # for a route whose 500 means that the request can never work
    relay: Callable[[str], object] | None = None  # gets each event of a reply that is a stream; the result is then None
    affinity: int | None = None  # calls that share it prefer one replica, whose cache holds their common start


class BrokenStream(UserError):
    """A part of the reply has been relayed, so the request cannot be tried again."""


class Unanswered(Refusal):
    """Every replica failed in a way that may pass."""

    def __init__(self, failures: dict[str, TryAgain], patience: float) -> None:
        self.statuses, self.wait = {each.status for each in failures.values()}, min(f.wait for f in failures.values())
        self.causes = "; ".join(f"{url} ({failure})" for url, failure in failures.items())
        limited = 429 in self.statuses or self.wait
        cure = "lower --sampler.concurrency or raise --sampler.patience" if limited else "check the server and its URL"
        cause = f"no usable reply{f' within {patience:g} s' * bool(patience)} from {self.causes}"
        super().__init__(cause, f"{cure}, and run the command again")


def check_pace(concurrency: int, timeout: float, patience: float) -> None:
    require(concurrency >= 1, "--sampler.concurrency must be 1 or more")
    require(0 < timeout < math.inf, "--sampler.timeout must be a number of seconds above 0")
    require(0 <= patience < math.inf, "--sampler.patience must be a number of seconds, 0 or more")


class Replicas:
    """Servers that can stand in for each other. The arguments are those of `ServerSampler`."""

    def __init__(
        self, urls: str | Sequence[str], concurrency: int, timeout: float, patience: float, role: Role = SAMPLER
    ) -> None:
        texts = [text for url in ([urls] if isinstance(urls, str) else urls) for text in url.split(",") if text.strip()]
        require(texts, f"no server was named: set {role.url_flag}, as in http://localhost:8000/v1")
        check_pace(concurrency, timeout, patience)
        self._endpoints = {endpoint.url: endpoint for endpoint in (read_endpoint(text, role) for text in texts)}
        self.urls, self._local = list(self._endpoints), all(each.local for each in self._endpoints.values())
        self.concurrency, self.timeout, self.patience = concurrency, timeout, patience
        self._slots = {url: asyncio.Semaphore(concurrency) for url in self.urls}
        self._in_flight = dict.fromkeys(self.urls, 0)
        self._open_at = dict.fromkeys(self.urls, 0.0)  # Retry-After holds for all of a replica's requests
        self._succeeded_at, self._warned = -math.inf, False
        self.watch: Callable[[], None] = lambda: None  # called while requests are under way; it raises to end them

    def stream(self, jobs: Iterable[Job], progress: Progress | None = None) -> Generator[tuple[int, Any], None, None]:
        """Each job's index and result as it ends. Jobs are drawn only when there is room.

        `progress` gets the number finished, and raises to cancel. So does closing the generator.
        """
        loop, self._warned = _pool(os.getpid(), self._local)[0], False
        waiting, window, finished = enumerate(jobs), self.concurrency * len(self.urls), 0
        running: dict[futures.Future[Any], int] = {}
        try:
            while True:
                for index, job in itertools.islice(waiting, window - len(running)):
                    running[asyncio.run_coroutine_threadsafe(job, loop)] = index
                if progress:
                    progress(finished)
                if not running:
                    return
                self.watch()
                ended = futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED).done
                for future in sorted(ended, key=lambda future: future.exception() is not None):
                    finished += 1
                    yield running.pop(future), future.result()
        finally:
            for future in running:
                future.cancel()  # this closes its connection, which tells the server to stop generating

    def ask(self, call: Call, url: str | None = None) -> Any:
        """`send`, for a caller that waits."""
        return dict(self.stream([self.send(call, url)]))[0]

    def survey(self, call: Call) -> dict[str, Any]:
        """The results, by URL, of the replicas that answer promptly at the first try."""

        async def once(url: str) -> Any:
            with suppress(Unanswered, TimeoutError):
                return url, await asyncio.wait_for(self.send(replace(call, patience=0), url), _CONNECT_SECONDS)

        return dict(pair for _, pair in sorted(self.stream(map(once, self.urls))) if pair)

    async def send(self, call: Call, url: str | None = None) -> Any:
        """The call's result, from the replica at one of `urls` or from any. Pauses between rounds of tries double."""
        patience, failed_at = self.patience if call.patience is None else call.patience, math.inf
        pause = tenacity.wait_random_exponential(patience / 256, min=patience / 512, max=patience / 8)

        def time_left(state: Any) -> float:
            nonlocal failed_at
            failed_at = min(failed_at, time.monotonic())
            statuses = state.outcome.exception().statuses
            if 500 in statuses and state.attempt_number >= call.tries_on_500:
                return 0
            if 429 in statuses and any(self._in_flight.values()):
                return patience  # a server that is full of our own requests has room when they end
            return max(failed_at, self._succeeded_at) + patience - time.monotonic()

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Unanswered),
            wait=lambda state: min(pause(state), time_left(state)),
            stop=lambda state: time_left(state) <= state.outcome.exception().wait,  # type: ignore[union-attr]
            reraise=True,
        )(self._try_each, call, [url] if url else self.urls, patience)

    async def _try_each(self, call: Call, urls: list[str], patience: float) -> Any:
        """Of the open replicas, the call's own comes first, and then the least busy."""
        failures, now = {}, time.monotonic()
        own = None if call.affinity is None else urls[call.affinity % len(urls)]
        for url in sorted(urls, key=lambda url: (max(self._open_at[url], now), url != own, self._in_flight[url])):
            try:
                async with self._slots[url]:
                    while (wait := self._open_at[url] - time.monotonic()) > 0:
                        if wait > patience:
                            raise TryAgain("it is closed to requests", wait=wait)
                        await asyncio.sleep(wait)
                    result = await self._try(call, self._endpoints[url])
            except TryAgain as failure:
                failures[url], self._open_at[url] = failure, max(self._open_at[url], time.monotonic() + failure.wait)
                if patience and not self._warned:
                    log.warning(f"A request to {url} failed ({failure}), and is tried again.")
                    self._warned = True
            else:
                self._succeeded_at = time.monotonic()
                return result
        raise Unanswered(failures, patience)

    async def _try(self, call: Call, endpoint: Endpoint) -> Any:
        content = None if call.body is None else json.dumps(call.body, default=str)  # ASCII can carry a lone surrogate
        client = _pool(os.getpid(), self._local)[1]
        options: Any = {"content": content, "headers": endpoint.headers, "extensions": {"trace": _keep_alive}}
        has_relayed = False
        self._in_flight[endpoint.url] += 1
        try:
            async with (
                asyncio.timeout(self.timeout),
                client.stream(call.method, endpoint.address(call.route), **options) as response,
            ):
                is_stream = response.headers.get("Content-Type", "").startswith("text/event-stream")
                if call.relay and response.is_success and is_stream:
                    async for event in _events(response):
                        has_relayed = True
                        call.relay(endpoint.without_secret(event))
                    return None
                await response.aread()
        except (TimeoutError, httpx.HTTPError, OSError) as error:
            if has_relayed:
                raise BrokenStream(f"a stream from {endpoint.url} broke off") from None
            if isinstance(error, TimeoutError):
                raise TryAgain(f"no reply within {endpoint.role.timeout_flag}, {self.timeout:g} s") from None
            raise endpoint.connection_failure(error) from None
        finally:
            self._in_flight[endpoint.url] -= 1
        return None if response.status_code in call.none_on else endpoint.result(response, call.read)


async def _events(response: httpx.Response) -> AsyncIterator[str]:
    """Whole server-sent events. `aiter_lines` would also break at the Unicode separators that a reply may hold."""
    unfinished = ""
    async for text in response.aiter_text():
        *events, unfinished = re.split(r"\r?\n\r?\n", unfinished + text)
        for event in events:
            yield f"{event}\n\n"
    if unfinished.strip():
        yield f"{unfinished}\n\n"


@functools.cache
def _pool(process: int, local: bool) -> tuple[asyncio.AbstractEventLoop, httpx.AsyncClient]:
    """A process's one client. Its loop has a thread of its own, since a notebook's thread already runs a loop."""
    try:
        client = httpx.AsyncClient(
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Servers drop an idle connection after 5 s, and the pool is slow with hundreds of them.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
            verify=httpx.create_ssl_context(),
            trust_env=not local,  # a proxy cannot reach our loopback
        )
    except OSError as error:
        raise UserError("the certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: correct it") from error
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lit-reason-http", daemon=True).start()
    return loop, client


async def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """Set here because a transport with its own options would turn off the environment's proxies."""
    if event == "connection.connect_tcp.complete":
        with suppress(OSError, AttributeError):
            connection = details["return_value"].get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
