"""A server's address, and the key that it may be sent."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx

from lit_reason.errors import UserError, require

# No setting names a variable, or another person's config could have any secret sent to their host.
KEY_VARIABLE = "LIT_REASON_API_KEY"
_OPENAI_VARIABLE = "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com"
_SHORTEST_SECRET = 16  # a shorter key, such as EMPTY, may be in an address or a reply by chance


@dataclass(frozen=True)
class Endpoint:
    url: str  # of its OpenAI-compatible routes, as in http://localhost:8000/v1
    local: bool
    key_variable: str | None
    key: str = field(repr=False)

    def address(self, route: str) -> str:
        """`completions` lies below the URL, and `/health` at the server's root."""
        return self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def without_key(self, text: str, *, is_error: bool = True) -> str:
        """Some servers echo what they were sent."""
        if self.key and (is_error or len(self.key) >= _SHORTEST_SECRET):
            for spelling in (self.key, json.dumps(self.key)[1:-1].replace("/", "\\/"), quote(self.key, safe="")):
                text = text.replace(spelling, "[key]")
        return text

    @property
    def key_cure(self) -> str:
        if self.key:
            return f"it refused the key in {self.key_variable}: put one that it accepts in {KEY_VARIABLE}"
        withheld = f" ({_OPENAI_VARIABLE} is not sent to this host)" * bool(os.environ.get(_OPENAI_VARIABLE))
        return f"it wants a key: put one in the environment variable {KEY_VARIABLE}{withheld}"


def read_endpoint(text: str) -> Endpoint:
    """No message repeats the text, which may hold a secret."""
    text = text.strip()
    secrets = [key for name in (KEY_VARIABLE, _OPENAI_VARIABLE) if len(key := _variable(name)) >= _SHORTEST_SECRET]
    require(
        not re.search("[@?#]", text) and not any(key in text for key in secrets),
        f"--sampler.urls is saved and logged, so it takes no key, password or query: put the key in {KEY_VARIABLE}",
    )
    url = _parsed(text)
    if url is None:
        raise UserError("--sampler.urls holds something that is not an address: write it like http://localhost:8000/v1")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/")) or "/v1"
    local = _is_loopback(url.host)
    variable = _key_variable(url, local)
    key = _variable(variable) if variable else ""
    require(re.fullmatch("[!-~]*", key), f"{variable} holds spaces or other characters that no key has: set it again")
    return Endpoint(str(url.copy_with(path=path)), local, variable, key)


def _key_variable(url: httpx.URL, local: bool) -> str | None:
    """Many people have OpenAI's variable set for other programs, so it goes only where their environment says."""
    if _variable(KEY_VARIABLE):
        return KEY_VARIABLE
    homes = filter(None, map(_parsed, [_OPENAI_URL, _variable("OPENAI_BASE_URL")]))
    expected = local or any((home.scheme, home.netloc) == (url.scheme, url.netloc) for home in homes)
    return _OPENAI_VARIABLE if expected and _variable(_OPENAI_VARIABLE) else None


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
