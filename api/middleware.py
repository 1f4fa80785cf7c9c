"""ASGI middleware for authentication, limits and metrics. It runs before a body is read."""

import asyncio
import base64
import hmac
import time
from collections.abc import Collection
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pruner.api.jobs.records import JOBS_PATH
from pruner.api.replies import error_reply

HEALTH_PATH = "/healthz"

_LATENCY_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_IDLE_SECONDS = 2


class DiscardUnreadBody:
    """Discards the rest of a refused body before its connection closes.

    Closing on unread bytes resets the connection, so a client that sends everything before it
    reads, as urllib does, would never see the refusal.
    """

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self.app = app
        self.seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Headers(scope=scope).get("connection", "").lower()
        if "close" not in connection and scope["http_version"] != "1.0":
            await self.app(scope, receive, send)  # Here uvicorn discards the rest itself.
            return
        unread, withheld = True, False

        async def tracked_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def send_without_closing(message: Message) -> None:
            nonlocal withheld
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                withheld, message = True, {**message, "more_body": True}
            await send(message)

        await self.app(scope, tracked_receive, send_without_closing)
        if withheld:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.seconds):
                    while unread:
                        await asyncio.wait_for(tracked_receive(), _IDLE_SECONDS)
            await send({"type": "http.response.body"})


class RecordMetrics:
    """Counts and times requests. Unknown paths share a label, so clients cannot add series."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, paths: Collection[str]) -> None:
        self.app = app
        self.patterns = {path: compile_path(path)[0] for path in paths}
        self.requests = Counter(
            "pruner_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "pruner_request_seconds",
            "Time from a request's headers to the end of its reply.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = next((k for k, v in self.patterns.items() if v.match(scope["path"])), "other")
        start, status = time.perf_counter(), 500

        async def tracked_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, tracked_send)
        finally:
            self.requests.labels(route, status).inc()
            self.seconds.labels(route).observe(time.perf_counter() - start)


class RequireToken:
    """Answers 401 to any request without the bearer token, except for the health check.

    A browser cannot send such a token, so for GET it may give it as the password of basic
    authentication. Other methods do not take that, as any web page could make a browser resend it.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app = app
        self.token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_get = Headers(scope=scope), scope["method"] == "GET"
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        given = credentials.strip().encode() if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic" and is_get:
            with suppress(ValueError):
                given = base64.b64decode(credentials).partition(b":")[2]
        answer = self.app
        if not (hmac.compare_digest(given, self.token) or scope["path"] == HEALTH_PATH):
            is_browser = is_get and "text/html" in headers.get("accept", "")
            challenge = 'Basic realm="pruner"' if is_browser else "Bearer"
            cause = "the token is missing or wrong; send Authorization: Bearer TOKEN"
            answer = error_reply(401, cause, {"WWW-Authenticate": challenge})
        await answer(scope, receive, send)


class LimitRequests:
    """Bounds the POST requests in progress, each of which holds memory until its reply is sent."""

    def __init__(self, app: ASGIApp, limit: int, registry: CollectorRegistry) -> None:
        self.app = app
        self.limit = limit
        self.in_progress = 0
        gauge = Gauge("pruner_requests_in_progress", "POST requests admitted.", registry=registry)
        gauge.set_function(lambda: self.in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
        elif self.in_progress >= self.limit:
            cause = f"the server is busy with {self.limit} requests (--max-requests); try again"
            await error_reply(503, cause, {"Retry-After": "1"})(scope, receive, send)
        else:
            self.in_progress += 1
            try:
                await self.app(scope, receive, send)
            finally:
                self.in_progress -= 1


class LimitTransfers:
    """Limits the time for sending a body and for reading a reply. Computing is not timed.

    A job's files can be of any size, so on the job routes the time starts again with each chunk.
    """

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self.app = app
        self.seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying, per_chunk = False, scope["path"].startswith(JOBS_PATH)

        def restart_clock() -> None:
            if not clock.expired():
                clock.reschedule(asyncio.get_running_loop().time() + self.seconds)

        async def timed_receive() -> Message:
            message = await receive()
            if not (replying or message.get("more_body") or clock.expired()):
                clock.reschedule(None)
            elif per_chunk:
                restart_clock()
            return message

        async def timed_send(message: Message) -> None:
            nonlocal replying
            if per_chunk or not replying:
                restart_clock()
            replying = True
            await send(message)

        try:
            async with asyncio.timeout(
                self.seconds if scope["method"] == "POST" else None
            ) as clock:
                await self.app(scope, timed_receive, timed_send)
        except TimeoutError:
            if not replying:
                fault = "stalled for {:g} s" if per_chunk else "took over {:g} s to arrive"
                cause = f"the body {fault.format(self.seconds)} (--transfer-timeout)"
                await error_reply(408, cause, {"Connection": "close"})(scope, receive, send)
