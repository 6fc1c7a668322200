"""One server: its address, the key that it may be sent, and what its responses mean, told without that key."""

import ipaddress
import json
import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx

from lit_reason.errors import UserError, require
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

# No setting names a variable, or another person's config could have any secret sent to their host.
KEY_VARIABLE = "LIT_REASON_API_KEY"
_JUDGE_VARIABLE, _OPENAI_VARIABLE = "LIT_REASON_JUDGE_API_KEY", "OPENAI_API_KEY"
_SHORTEST_SECRET = 16  # a shorter key, such as EMPTY, may be in an address or a reply by chance
_TRANSIENT = {408, 409, 425, 429, *range(500, 600)} - {501}
NOT_TEXT = "Failed to parse input"  # llama.cpp's 500 for a reply that is not UTF-8, which the same seed would repeat


@dataclass(frozen=True)
class Role:
    """What a server is for. Each role has its own key, so that neither server is sent the other's."""

    url_flag: str
    timeout_flag: str
    key_variable: str


SAMPLER = Role("--sampler.urls", "--sampler.timeout", KEY_VARIABLE)
JUDGE = Role("--task.url", "--task.timeout", _JUDGE_VARIABLE)


class TryAgain(Exception):
    """A failure that may pass. `wait` is the server's Retry-After."""

    def __init__(self, cause: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(cause + f"; it asks for a wait of {wait:.0f} s" * (wait >= 1))
        self.status, self.wait = status, wait


class Refusal(UserError):
    """A failure that no further try can mend. `said` is the server's whole message."""

    def __init__(self, cause: str, cure: str, status: int = 0, said: str = "") -> None:
        super().__init__(f"{cause}: {cure}")
        self.cause, self.status, self.said = cause, status, said


@dataclass(frozen=True)
class Endpoint:
    url: str  # of its OpenAI-compatible routes, as in http://localhost:8000/v1
    local: bool
    key_variable: str
    key: str = field(repr=False)
    role: Role = SAMPLER

    def address(self, route: str) -> str:
        """`completions` lies below the URL, and `/health` at the server's root."""
        return self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def result(self, response: httpx.Response, read: Callable[[Any], Any] | None) -> Any:
        """What `read` makes of the response's JSON, or with no `read` its text."""
        if not response.is_success:
            raise self._failure(response)
        text = self.without_secret(response.text)
        try:
            return read(json.loads(text)) if read else text
        except TryAgain as failure:
            cause = str(failure)
        except (LookupError, TypeError, ValueError, AttributeError):
            cause = f"a reply that is not JSON, or is incomplete: {one_line(self._without_key(text), 240)}"
        raise TryAgain(cause, response.status_code)

    def without_secret(self, reply: str) -> str:
        return self._without_key(reply) if len(self.key) >= _SHORTEST_SECRET else reply

    def connection_failure(self, error: Exception) -> Exception:
        cause = self._without_key(f"{type(error).__name__}: {error}".removesuffix(": "))
        if "CERTIFICATE_VERIFY_FAILED" in cause or "WRONG_VERSION_NUMBER" in cause:
            return UserError(f"no secure connection to {self.url} ({cause}): use http://, or set SSL_CERT_FILE")
        return TryAgain(cause)

    def _failure(self, response: httpx.Response) -> Exception:
        status, said = response.status_code, self._without_key(response.text)
        if status in _TRANSIENT and "insufficient_quota" not in said and NOT_TEXT not in said:
            return TryAgain(_summary(status, said), status, _retry_after(response.headers.get("Retry-After", "")))
        cure = "correct the server's settings or the command's"
        if status in (401, 403):
            said *= status == 403  # a 401 often quotes a part of the key
            withheld = f" ({_OPENAI_VARIABLE} is not sent to this host)" * bool(_variable(_OPENAI_VARIABLE))
            cause = f"it refused the key in {self.key_variable}" if self.key else f"it wants a key{withheld}"
            cure = f"{cause}: put one that it accepts in the environment variable {self.role.key_variable}"
        elif status in (402, 429):
            cure = "add credit to the account"
        elif status in (404, 405, 501):
            cure = f"check {self.role.url_flag}"
        elif response.is_redirect:
            said = self._without_key(f"moved to {response.headers.get('Location', '?').partition('?')[0]}")
            cure = f"redirects are not followed, so put the new address in {self.role.url_flag} if you trust it"
        return Refusal(f"{response.url} answered {_summary(status, said)}", cure, status, said)

    def _without_key(self, text: str) -> str:
        """Some servers echo what they were sent."""
        spellings = self.key, json.dumps(self.key)[1:-1].replace("/", "\\/"), quote(self.key, safe="")
        return re.sub("|".join(map(re.escape, spellings)), "[key]", text) if self.key else text


def read_url(text: str, role: Role) -> httpx.URL:
    """No message repeats the text, which may hold a secret."""
    text, keys = text.strip(), map(_variable, (KEY_VARIABLE, _JUDGE_VARIABLE, _OPENAI_VARIABLE))
    secrets = [key for key in keys if len(key) >= _SHORTEST_SECRET]
    require(
        not re.search("[@?#]", text) and not any(key in text for key in secrets),
        f"{role.url_flag} is saved and logged, so it takes no key, password or query: "
        f"put the key in {role.key_variable}",
    )
    url = _parsed(text)
    if url is None:
        raise UserError(
            f"{role.url_flag} holds something that is not an address: write it like http://localhost:8000/v1"
        )
    return url


def read_endpoint(text: str, role: Role = SAMPLER) -> Endpoint:
    url = read_url(text, role)
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/")) or "/v1"
    local = _is_loopback(url.host)
    # Many people have OpenAI's variable set for other programs, so it goes only where their environment says.
    homes = filter(None, map(_parsed, ["https://api.openai.com", _variable("OPENAI_BASE_URL")]))
    expected = local or any((home.scheme, home.netloc) == (url.scheme, url.netloc) for home in homes)
    variable = _OPENAI_VARIABLE if role == SAMPLER and expected and not _variable(KEY_VARIABLE) else role.key_variable
    key, address = _variable(variable), str(url.copy_with(path=path))
    require(re.fullmatch("[!-~]*", key), f"{variable} holds spaces or other characters that no key has: set it again")
    if key:
        log.warning(f"The key in {variable} goes to {address}{', unencrypted' * (url.scheme == 'http' and not local)}.")
    return Endpoint(address, local, variable, key, role)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _parsed(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", url.host) and 0 < (url.port or 1) < 2**16
    except (httpx.InvalidURL, ValueError):
        return None
    return url if usable else None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def _summary(status: int, said: str) -> str:
    message: Any = said
    with suppress(ValueError):
        message = json.loads(said)
    for name in ("error", "message", "detail"):
        message = message.get(name) or message if isinstance(message, dict) else message
    return f"{status} ({one_line(str(message), 240)})" if message else str(status)


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(header).timestamp() - time.time() if ":" in header else float(header)
        return seconds if 0 < seconds < math.inf else 0.0
    return 0.0
