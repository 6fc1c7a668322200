"""The socket, the keys and the server's life."""

import asyncio
import ipaddress
import logging
import os
import re
import signal
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from lit_reason.errors import UserError, require

log = logging.getLogger(__name__)

KEYS_VARIABLE = "LIT_REASON_SERVE_KEYS"  # a flag would show in the list of processes
_HEADER_SECONDS = 30.0


class TimedConnection(H11Protocol):
    """Closes when a request's headers stall. uvicorn would keep it for ever, until no file descriptor is left."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(error)

    def _await_headers(self) -> None:
        def close_if_stalled() -> None:
            if self.cycle is None or self.cycle.response_complete:  # no new request has begun
                self.transport.close()

        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(_HEADER_SECONDS, close_if_stalled)


def read_keys() -> list[str]:
    text = os.environ.get(KEYS_VARIABLE)
    keys = [] if text is None else [key.strip() for key in text.split(",")]
    # A script that meant to set a key, and failed, must not open the gateway to all.
    require(
        all(re.fullmatch("[!-~]+", key) for key in keys),
        f"{KEYS_VARIABLE} holds an empty key, or one with spaces or letters outside ASCII: correct it, or unset it",
    )
    return keys


def listen(host: str, port: int, has_keys: bool) -> socket.socket:
    listener = None
    try:
        # With the protocol named, asyncio turns off Nagle's algorithm, which would delay each reply by 40 ms.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise UserError(f"cannot listen on {host}, port {port} ({error}): choose another --host or --port") from error
    if not (has_keys or ipaddress.ip_address(address[0]).is_loopback):
        log.warning(f"Anyone who can reach {host} can use the model: set {KEYS_VARIABLE} to require a key.")
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def run_until_signalled(app: FastAPI, listener: socket.socket, greeting: str) -> None:
    """After SIGTERM it takes no more connections, finishes what it has accepted, and returns."""
    config = uvicorn.Config(app, http=TimedConnection, lifespan="off", ws="none", log_level="warning", access_log=False)
    server = uvicorn.Server(config)
    # uvicorn raises the signal again at its end, which would skip the freeing of the sampler.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        print(greeting, flush=True)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
