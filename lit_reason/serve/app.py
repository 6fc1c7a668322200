"""The routes, and the limits on who may call them and with how much."""

import asyncio
import hmac
import json
import time
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lit_reason.serve.gateway import Gateway
from lit_reason.serve.protocol import ChatRequest, Json, Rejected, events

Result = TypeVar("Result")

_BODY_SECONDS = 30  # or a caller who stalls would keep a place in the queue
_LEFT = 499  # nginx's status for a caller who hung up
_SILENT_SECONDS = 15.0  # proxies drop a stream after about 60, and clients then send the request again
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]  # nginx would hold it back


def make_app(gateway: Gateway, keys: Sequence[str], max_requests: int, max_body_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    chat: Any = _ChatRoute(gateway, keys, max_requests, max_body_bytes)
    app.router.add_route("/v1/chat/completions", chat, ["POST"])

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        _key_of(request, keys)
        card = {"id": gateway.backend.name, "object": "model", "created": started, "owned_by": "lit-reason"}
        return _json({"object": "list", "data": [card]})

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(gateway.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(_: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            routes = "POST /v1/chat/completions, or GET /v1/models, /health or /metrics"
            error = Rejected(error.status_code, "unknown_url", f"there is no such route: use {routes}")
        elif not isinstance(error, Rejected):
            error = Rejected(500, "internal_error", "the gateway failed: its log says why")
        return _json(error.body, error.status)

    for kind in (HTTPException, Rejected, Exception):
        app.add_exception_handler(kind, refuse)
    return app


class _ChatRoute:
    """Plain ASGI, so that a request keeps its place in the queue from its first byte to the last of its stream."""

    def __init__(self, gateway: Gateway, keys: Sequence[str], max_requests: int, max_body_bytes: int) -> None:
        self.gateway = gateway
        self.keys = keys
        self.max_requests = max_requests
        self.max_body_bytes = max_body_bytes
        self._open = 0
        gateway.metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        self._open += 1
        try:
            status = await self._respond(Request(scope, receive), send)
        except Rejected as rejected:
            await _json(rejected.body, status := rejected.status)(scope, receive, send)
        except ClientDisconnect:
            status = _LEFT
        finally:
            self._open -= 1
            self.gateway.metrics.requests.labels(status).inc()

    async def _respond(self, http: Request, send: Send) -> int:
        key = _key_of(http, self.keys)
        if self._open > self.max_requests:
            raise Rejected(429, "queue_full", f"{self.max_requests} requests are under way already: try again shortly")
        body = await self._body(http)
        request = ChatRequest.read(body)
        if not request.is_question:
            self.gateway.metrics.passed.inc()
        if request.stream:
            status = await _unless_gone(http, self._stream(request, body, key, send))
            await send({"type": "http.response.body"})
            return status
        whole = await _unless_gone(http, self.gateway.answer(request, body, key))
        await _json(whole)(http.scope, http.receive, send)
        return 200

    async def _stream(self, request: ChatRequest, body: bytes, key: str, send: Send) -> int:
        """Comments fill each silence. The status goes out with the first bytes, so a prompt failure keeps its own."""
        has_started = False

        async def write(text: str) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        relayed = asyncio.Queue[str | None]()
        answering = asyncio.ensure_future(self.gateway.answer(request, body, key, relayed.put_nowait))
        answering.add_done_callback(lambda _: relayed.put_nowait(None))
        try:
            while event := await _next_event(relayed):
                await write(event)
            whole = answering.result()
            await write("".join(events(whole, request.stream_options)) if whole else "")
        except Rejected as rejected:
            if not has_started:
                raise
            await write(f"data: {json.dumps(rejected.body)}\n\n")
            return rejected.status
        finally:
            answering.cancel()
        return 200

    async def _body(self, http: Request) -> bytes:
        body = bytearray()
        declared = int(http.headers.get("Content-Length", 0))
        too_large = f"the body has more than {self.max_body_bytes:,} bytes: send less"
        if declared > self.max_body_bytes:
            raise Rejected(413, "body_too_large", too_large)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in http.stream():
                    body += chunk
                    if len(body) > self.max_body_bytes:
                        raise Rejected(413, "body_too_large", too_large)
        except TimeoutError:
            raise Rejected(408, "timeout", f"the body did not arrive in {_BODY_SECONDS} s: send it again") from None
        # A browser lets any web page send the other types to the loopback address.
        if not http.headers.get("Content-Type", "").lower().startswith("application/json"):
            raise Rejected(400, "invalid_request", "the body must be JSON: send Content-Type: application/json")
        return bytes(body)


async def _next_event(relayed: asyncio.Queue[str | None]) -> str | None:
    try:
        async with asyncio.timeout(_SILENT_SECONDS):
            return await relayed.get()
    except TimeoutError:
        return ": waiting\n\n"


async def _unless_gone(http: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """The work's result. If the caller hangs up first, the work is cancelled."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(http.receive())  # after the body, the only message is that they have gone
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _key_of(http: Request, keys: Sequence[str]) -> str:
    """With no keys set, any is taken, and still tells owners apart."""
    header = http.headers.get("Authorization", "")
    key = header[7:].strip() if header.lower().startswith("bearer ") else header
    if keys and not any(hmac.compare_digest(key.encode(), known.encode()) for known in keys):
        raise Rejected(401, "invalid_api_key", "the API key is missing or wrong: send Authorization: Bearer KEY")
    return key


def _json(body: Json | None, status: int = 200) -> Response:
    """In ASCII, which can carry any text that a model makes."""
    return Response(json.dumps(body), status, {"Retry-After": "1"} if status == 429 else None, "application/json")
