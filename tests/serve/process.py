"""`lit-reason serve` in a process of its own, and a caller that is light enough to time it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


@contextmanager
def serving(*flags: str) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    command = [sys.executable, "-m", "lit_reason", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (word for line in process.stdout or () for word in line.split() if word.startswith("http://"))
            yield next(urls, None) or sys.exit("the gateway did not start"), process.pid
        finally:
            process.terminate()


def ask(url: str, question: str, **fields: Any) -> tuple[dict[str, Any], float]:
    """The completion, and its seconds."""
    body = json.dumps({"messages": [{"role": "user", "content": question}], "user": "me", **fields})
    started = time.perf_counter()
    text = _fetch(url, "/v1/chat/completions", body)
    return json.loads(text), time.perf_counter() - started


def total(url: str, metric: str) -> float:
    """A metric's sum over its labels."""
    families = text_string_to_metric_families(_fetch(url, "/metrics", None))
    return sum(each.value for family in families for each in family.samples if each.name == f"lit_reason_{metric}")


def _fetch(url: str, path: str, body: str | None) -> str:
    connection = HTTPConnection(urlsplit(url).netloc, timeout=3600)
    try:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    if response.status != 200:
        sys.exit(f"{path} answered {response.status}: {text}")
    return text
