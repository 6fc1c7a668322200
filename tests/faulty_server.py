"""An OpenAI-compatible server on loopback that fails as it is told to."""

import json
import re
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("429", "500", "drop", "torn", "html", "empty", "no tokens", "no choices", "aborted", "short", "restart")
RETRY_AFTER = 0.05


def solve_sums(prompt):
    """A right reply, in the format, to the problems `a + b` of a prompt."""
    sums = re.findall(r"Problem (\d+): (\d+) \+ (\d+)", prompt)
    return "\n\n".join(f"### Problem {i}\n{a} + {b}\nAnswer{i}: \\boxed{{{int(a) + int(b)}}}" for i, a, b in sums)


class FaultyServer:
    """`answer` gets a prompt's text (a chat's last message) and gives the reply's.

    Each request for a reply takes the next of `faults`: None, one of FAULTS, "hang", or (status, body, headers).
    `refuse` may give such a tuple for a request's body. With no tokenizer it has only the chat route, and a token is a
    character. The stop is one more token. With `reasoning`, a think block comes back in a field of that name.
    """

    def __init__(
        self, answer=solve_sums, tokenizer=None, faults=(), *, refuse=None, reasoning=None, models=("m",),
        keep_alive=False, pages=None,
    ):  # fmt: skip
        self.keep_alive, self.accepted = keep_alive, 0  # whether a connection outlives a reply, and how many came
        self.pages = pages or {}  # what other GET routes give
        self.answer, self.tokenizer, self.faults = answer, tokenizer, deque(faults)
        self.refuse, self.reasoning, self.models = refuse or (lambda body: None), reasoning, models
        self.requests, self.keys, self.times = [], [], []  # of each request for a reply: body, Authorization, time
        self.most_at_once = self._at_once = self.port = 0
        self._lock, self._closed, self._connections, self._http = threading.RLock(), threading.Event(), set(), None
        self._start()
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self.stop()

    def stop(self):
        """Close the port and cut every connection, as a crash does."""
        with self._lock:
            http, self._http = self._http, None
        if http:
            http.shutdown()
            http.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def restart(self, after=0.1):
        self.stop()
        self._closed.wait(after)
        self._start()

    def _start(self):
        with self._lock:
            if not (self._http or self._closed.is_set()):
                self._http = _Http(("127.0.0.1", self.port), _Handler)
                self._http.owner, self.port = self, self._http.server_port
                threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def _handle(self, handler, body):
        with self._lock:
            self.requests.append(body)
            self.keys.append(handler.headers["Authorization"])
            self.times.append(time.monotonic())
            fault = self.refuse(body) or (self.faults.popleft() if self.faults else None)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            reply = None if isinstance(fault, tuple) else self._reply(body, fault)
        finally:
            with self._lock:
                self._at_once -= 1
        match fault:
            case tuple():
                handler.send(*fault)
            case "429":
                handler.send(429, {"error": {"message": "slow down"}}, {"Retry-After": RETRY_AFTER})
            case "500":
                handler.send(500, {"error": {"message": "out of order"}})
            case "html":
                handler.send(200, "<html>Welcome</html>")
            case "restart":
                self.restart()
            case "hang":
                handler.rfile.read(1)  # until the client hangs up
            case "drop":
                pass
            case _:
                handler.send(200, reply, torn=fault == "torn")

    def _reply(self, body, fault):
        chat, limit = "messages" in body, body.get("max_tokens") or body["max_completion_tokens"]
        encode, decode = (self.tokenizer.encode, self.tokenizer.decode) if self.tokenizer else (list, "".join)
        prompt = encode("".join(message.get("content", "") for message in body["messages"])) if chat else body["prompt"]
        tokens = encode(self.answer(body["messages"][-1]["content"] if chat else decode(prompt)))
        if fault in ("short", "aborted"):
            limit = min(limit, len(tokens)) // 2
        tokens = [] if fault in ("empty", "no tokens") else tokens
        text, count = decode(tokens[:limit]), 0 if fault == "no tokens" else min(len(tokens) + 1, limit)
        choice = {"finish_reason": "abort" if fault == "aborted" else "stop" if len(tokens) < limit else "length"}
        message = {"role": "assistant", "content": text}
        if self.reasoning and text.startswith("<think>"):
            thought, _, said = text.removeprefix("<think>").partition("</think>")
            message |= {self.reasoning: thought, "content": said or None}
        choices = [] if fault == "no choices" else [choice | ({"message": message} if chat else {"text": text})]
        return {"choices": choices, "usage": {"prompt_tokens": len(prompt), "completion_tokens": count}}


class _Http(ThreadingHTTPServer):
    block_on_close, request_queue_size = False, 256

    def handle_error(self, request, client_address):
        with suppress(OSError, json.JSONDecodeError):  # a connection that was cut is no error
            raise


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.owner._connections.add(self.connection)
        self.server.owner.accepted += 1
        self.protocol_version = "HTTP/1.1" if self.server.owner.keep_alive else "HTTP/1.0"
        try:
            super().handle()
        finally:
            self.server.owner._connections.discard(self.connection)

    def do_GET(self):
        models = self.server.owner.models
        if self.path == "/v1/models" and models:
            self.send(200, {"data": [card if isinstance(card, dict) else {"id": card} for card in models]})
        elif self.path in self.server.owner.pages:
            self.send(200, self.server.owner.pages[self.path])
        else:
            self.send(404, {"detail": "Not Found"})

    def do_POST(self):
        owner, body = self.server.owner, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/chat/completions" or (self.path == "/v1/completions" and owner.tokenizer):
            owner._handle(self, body)
        else:
            self.send(404, {"detail": "Not Found"})

    def send(self, status, body, headers=None, torn=False):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if torn else content)

    def log_message(self, *_):
        pass
