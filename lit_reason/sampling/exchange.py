"""One HTTP request, and what its outcome means: a result, a reason to try again, or a refusal."""

import asyncio
import json
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from lit_reason.errors import UserError
from lit_reason.sampling.endpoints import Endpoint
from lit_reason.terminal import one_line

_PASSING = {408, 409, 425, 429, *range(500, 600)} - {501}
NOT_TEXT = "Failed to parse input"  # llama.cpp's 500 for a reply that is not UTF-8, which the same seed would repeat
_QUOTED = 240  # characters of a server's message
# A machine that vanishes while it owes a reply is noticed after 50 s, and not only at the time-out.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


@dataclass(frozen=True)
class Call:
    """A request that is safe to send more than once."""

    route: str  # `completions` lies below a replica's URL, and `/health` at its server's root
    body: Any = None  # sent as JSON; a function is called for it at each try
    read: Callable[[Any], Any] | None = None  # from the reply's JSON to the result; it may raise `TryAgain` or `Resend`
    method: str = "POST"
    refused: Callable[["Refusal"], Any] | None = None  # from a refusal to the result; it may raise that, or `Resend`
    last_chance: Callable[["TryAgain"], bool] | None = None  # when patience ends; True: try its new body once


class Resend(Exception):
    """The call's body has changed, and is sent at once."""


class TryAgain(Exception):
    """A failure that may pass. The message says what happened, and `wait` is the server's Retry-After."""

    def __init__(self, cause: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait


class Refusal(UserError):
    """An answer that no retry can mend. `said` is the server's whole message, without the key."""

    def __init__(self, address: str, status: int, said: str, cure: str) -> None:
        self.status, self.said = status, said
        self.cause = f"{address} answered {_summary(status, said)}"
        super().__init__(f"{self.cause}: {cure}")


async def exchange(client: httpx.AsyncClient, endpoint: Endpoint, call: Call, timeout: float) -> Any:
    """With no `read`, the result is the reply's JSON, or its text if it is not JSON."""
    while True:
        response = await _send(client, endpoint, call, timeout)
        with suppress(Resend):
            if response.is_success:
                return _result(endpoint, call, response)
            failure = _failure(endpoint, call, response)
            if call.refused and isinstance(failure, Refusal):
                return call.refused(failure)
            raise failure


def _result(endpoint: Endpoint, call: Call, response: httpx.Response) -> Any:
    text = endpoint.without_key(response.text, is_error=False)
    try:
        reply = json.loads(text)
    except ValueError:
        if not call.read:
            return text
        cause = f"a reply that is not JSON: {one_line(endpoint.without_key(text), 60)!r}"
    else:
        try:
            return call.read(reply) if call.read else reply
        except TryAgain as failure:
            cause = str(failure)
        except (LookupError, TypeError, ValueError, AttributeError):
            cause = f"an incomplete reply: {one_line(endpoint.without_key(text), _QUOTED)}"
    raise TryAgain(cause, response.status_code)


async def _send(client: httpx.AsyncClient, endpoint: Endpoint, call: Call, timeout: float) -> httpx.Response:
    body = call.body() if callable(call.body) else call.body
    content = None if body is None else json.dumps(body)  # in ASCII, so that a lone surrogate can go too
    headers = endpoint.headers | ({"Content-Type": "application/json"} if content else {})
    try:
        async with asyncio.timeout(timeout):
            address = endpoint.address(call.route)
            return await client.request(
                call.method, address, content=content, headers=headers, extensions={"trace": _keep_alive}
            )
    except TimeoutError:
        raise TryAgain(f"no reply within --sampler.timeout, {timeout:g} s") from None
    except (httpx.HTTPError, OSError) as error:
        cause = endpoint.without_key(f"{type(error).__name__}: {error}".removesuffix(": "))
        if "CERTIFICATE_VERIFY_FAILED" in cause or "WRONG_VERSION_NUMBER" in cause:
            raise UserError(
                f"no secure connection to {endpoint.url} ({cause}): use http:// if it has no TLS, or set SSL_CERT_FILE"
            ) from None
        raise TryAgain(cause) from None


async def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """Set here because a transport with its own options would turn off the environment's proxies."""
    if event == "connection.connect_tcp.complete":
        with suppress(OSError, AttributeError):
            connection = details["return_value"].get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _failure(endpoint: Endpoint, call: Call, response: httpx.Response) -> Exception:
    status, said = response.status_code, endpoint.without_key(response.text)
    if status in _PASSING and "insufficient_quota" not in said and NOT_TEXT not in said:
        return TryAgain(_summary(status, said), status, _retry_after(response.headers.get("Retry-After", "")))
    cure = "correct the server's settings or the command's"
    if status == 401:
        said, cure = "", endpoint.key_cure  # the message often quotes a part of the key
    elif status == 403:
        cure = endpoint.key_cure
    elif status in (402, 429):
        cure = "add credit to the account"
    elif status in (404, 405, 501):
        cure = "check --sampler.urls"
    elif response.is_redirect:
        said = endpoint.without_key(f"moved to {response.headers.get('Location', '?').partition('?')[0]}")
        cure = "redirects are not followed, so put the new address in --sampler.urls if you trust it"
    return Refusal(endpoint.address(call.route), status, said, cure)


def _summary(status: int, said: str) -> str:
    message: Any = said
    with suppress(ValueError):
        message = json.loads(said)
    for name in ("error", "message", "detail"):
        message = message.get(name) or message if isinstance(message, dict) else message
    return f"{status} ({one_line(str(message), _QUOTED)})" if message else str(status)


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError):
        return max(float(header), 0.0) if math.isfinite(float(header)) else 0.0
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    return 0.0
