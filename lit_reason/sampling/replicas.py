"""The HTTP client: many requests over the replicas of one server, each tried until it has a result."""

import asyncio
import functools
import itertools
import logging
import math
import random
import ssl
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from lit_reason.errors import UserError, require
from lit_reason.sampling.endpoints import Endpoint, read_endpoint
from lit_reason.sampling.exchange import Call, TryAgain, exchange

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1 / 256, 1 / 8  # as shares of the patience
_POLL_SECONDS = 0.1

Progress = Callable[[int], None]
_Job = tuple[Call, Sequence[Endpoint]]  # a call, and the replicas that may answer it


class Replicas:
    """Servers that can stand in for each other. It holds no connection between two of its methods.

    Args:
        urls: One address, several with commas between them, or a list.
        concurrency: The most requests that each replica has at once.
        timeout: Seconds for one try of one request.
        patience: Seconds for which a failing request is tried again while no other succeeds.
    """

    def __init__(
        self, urls: str | Sequence[str], concurrency: int = 16, timeout: float = 1800.0, patience: float = 120.0
    ) -> None:
        texts = [text for url in ([urls] if isinstance(urls, str) else urls) for text in url.split(",") if text.strip()]
        require(texts, "no server was named: set --sampler.urls, as in http://localhost:8000/v1")
        require(concurrency >= 1, "--sampler.concurrency must be 1 or more")
        require(0 < timeout < math.inf, "--sampler.timeout must be a number of seconds above 0")
        require(0 <= patience < math.inf, "--sampler.patience must be a number of seconds, 0 or more")
        self._endpoints = {endpoint.url: endpoint for endpoint in map(read_endpoint, texts)}
        self.urls = list(self._endpoints)
        self.concurrency, self.timeout, self.patience = concurrency, timeout, patience
        self._announced = False

    def stream(self, calls: Iterable[Call], progress: Progress | None = None) -> Generator[tuple[int, Any], None, None]:
        """Each call's index and result as it comes, from any replica. Calls are drawn only when there is room.

        `progress` gets the number finished, and raises to cancel. So does closing the generator.
        """
        anywhere = list(self._endpoints.values())
        return self._stream(((call, anywhere) for call in calls), progress, self.patience)

    def ask_many(self, calls: Iterable[Call], progress: Progress | None = None) -> list[Any]:
        """As `stream`, but all the results, in order."""
        return _in_order(self.stream(calls, progress))

    def ask(self, call: Call, url: str | None = None) -> Any:
        """One call's result, from the replica at one of `urls`, or from any."""
        allowed = [self._endpoints[url]] if url else list(self._endpoints.values())
        return _in_order(self._stream([(call, allowed)], None, self.patience))[0]

    def survey(self, call: Call) -> dict[str, Any]:
        """The results, by URL, of the replicas that answer promptly at the first try."""
        results = _in_order(self._stream([(call, [each]) for each in self._endpoints.values()], None, None))
        return {url: result for url, result in zip(self.urls, results, strict=True) if not isinstance(result, TryAgain)}

    def _stream(
        self, jobs: Iterable[_Job], progress: Progress | None, patience: float | None
    ) -> Generator[tuple[int, Any], None, None]:
        self._announce_keys()
        timeout = min(self.timeout, _CONNECT_SECONDS) if patience is None else self.timeout
        session = _Session(list(self._endpoints.values()), self.concurrency, timeout, patience)
        waiting, window, finished = enumerate(jobs), self.concurrency * len(self.urls), 0
        running: dict[futures.Future[Any], int] = {}
        with _event_loop() as loop:
            while True:
                for index, job in itertools.islice(waiting, window - len(running)):
                    running[asyncio.run_coroutine_threadsafe(session.until_answered(*job), loop)] = index
                if progress:
                    progress(finished)
                if not running:
                    return
                ended = futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED).done
                for future in sorted(ended, key=lambda future: future.exception() is not None):
                    finished += 1
                    yield running.pop(future), future.result()

    def _announce_keys(self) -> None:
        for endpoint in () if self._announced else self._endpoints.values():
            if endpoint.key:
                exposed = not endpoint.local and endpoint.url.startswith("http:")
                log.warning(f"The key in {endpoint.key_variable} goes to {endpoint.url}{', unencrypted' * exposed}.")
        self._announced = True


class _Session:
    """The requests of one method call. With a patience of None each is tried once, and a failure is its result."""

    def __init__(self, endpoints: list[Endpoint], concurrency: int, timeout: float, patience: float | None) -> None:
        self.timeout, self.patience = timeout, patience
        # It keeps no connection, so it needs no closing: an idle one goes stale, and a large pool is slow.
        self._client = httpx.AsyncClient(
            verify=_certificates(),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not all(endpoint.local for endpoint in endpoints),  # a proxy cannot reach our loopback
        )
        self._slots = {endpoint: asyncio.Semaphore(concurrency) for endpoint in endpoints}
        self._load = dict.fromkeys(endpoints, 0)
        self._open_at = dict.fromkeys(endpoints, 0.0)  # Retry-After holds for all of a replica's requests
        self._sent_at: list[float] = []  # of the requests in flight
        self._succeeded_at, self._warned = -math.inf, False

    async def until_answered(self, call: Call, endpoints: Sequence[Endpoint]) -> Any:
        """A round tries each replica once, the least busy first. Pauses between rounds double."""
        first_failure, share = math.inf, _FIRST_PAUSE
        while True:
            failures: dict[Endpoint, TryAgain] = {}
            while untried := [endpoint for endpoint in endpoints if endpoint not in failures]:
                endpoint = min(untried, key=lambda each: (max(self._wait_for(each), 0), self._load[each]))
                try:
                    return await self._try(endpoint, call)
                except TryAgain as failure:
                    if self.patience is None:
                        return failure
                    failures[endpoint], first_failure = failure, min(first_failure, time.monotonic())
                    if not self._warned:
                        log.warning(f"A request to {endpoint.url} failed ({failure}), and is tried again.")
                    self._warned = True
            assert self.patience is not None
            left = max(first_failure, self._succeeded_at) + self.patience - time.monotonic()
            if self._is_queueing(failures, self.patience):
                left = self.patience
            if left <= max(min(map(self._wait_for, endpoints)), 0):
                if call.last_chance and any(map(call.last_chance, failures.values())):
                    continue
                raise _given_up(failures, self.patience)
            await asyncio.sleep(min(share * self.patience * random.uniform(0.5, 1), left))
            share = min(2 * share, _LONGEST_PAUSE)

    async def _try(self, endpoint: Endpoint, call: Call) -> Any:
        self._load[endpoint] += 1
        try:
            async with self._slots[endpoint]:
                while (wait := self._wait_for(endpoint)) > 0:
                    if wait > (self.patience or 0):
                        raise TryAgain("it is closed to requests", wait=wait)
                    await asyncio.sleep(wait)
                self._sent_at.append(sent := time.monotonic())
                try:
                    result = await exchange(self._client, endpoint, call, self.timeout)
                except TryAgain as failure:
                    self._open_at[endpoint] = max(self._open_at[endpoint], time.monotonic() + failure.wait)
                    raise
                finally:
                    self._sent_at.remove(sent)
        finally:
            self._load[endpoint] -= 1
        self._succeeded_at = time.monotonic()
        return result

    def _wait_for(self, endpoint: Endpoint) -> float:
        return self._open_at[endpoint] - time.monotonic()

    def _is_queueing(self, failures: dict[Endpoint, TryAgain], patience: float) -> bool:
        """A server that is only full, of our own long requests, will have room when they end."""
        working = min(self._sent_at, default=math.inf) < time.monotonic() - patience / 2
        return working and any(failure.status == 429 for failure in failures.values())


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """In a thread of its own, so that the caller may be inside another, as in a notebook."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        if not sys.is_finalizing():  # or the thread is gone
            asyncio.run_coroutine_threadsafe(_cancel_all(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


async def _cancel_all() -> None:
    """This closes the connections, which tells a server to stop generating."""
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_POLL_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _in_order(results: Iterable[tuple[int, Any]]) -> list[Any]:
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


def _given_up(failures: dict[Endpoint, TryAgain], patience: float) -> UserError:
    causes = "; ".join(
        f"{endpoint.url} ({failure}{f'; it asks for a wait of {math.ceil(failure.wait)} s' * bool(failure.wait)})"
        for endpoint, failure in failures.items()
    )
    limited = any(failure.status == 429 or failure.wait for failure in failures.values())
    cure = "lower --sampler.concurrency or raise --sampler.patience" if limited else "check the server and its address"
    return UserError(f"no usable reply within {patience:g} s from {causes}: {cure}, and run the command again")


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes longer than a short request does."""
    with suppress(OSError):
        return httpx.create_ssl_context()
    raise UserError("the certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: correct that variable")
