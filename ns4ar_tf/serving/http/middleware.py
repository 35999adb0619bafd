"""What applies to every request: the log and the metrics, the bearer token, and the body limit."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Collection
from datetime import UTC, datetime
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ns4ar_tf.serving.http.metrics import ServiceMetrics
from ns4ar_tf.serving.http.reloader import RunReloader

MAX_BODY_BYTES = 1_000_000
HEALTH_PATH = "/health"
request_logger = logging.getLogger("ns4ar_tf.requests")


class MonitoringMiddleware:
    """Sets `scope["run"]` for a whole request, names its version, and counts and logs it.

    Neither the log nor the metrics hold any text that the client chose.

    Args:
        app: The wrapped application.
        reloader: Has the current run.
        metrics: Receives the counts.
        paths: The service's paths. Any other is recorded as "other".
    """

    def __init__(
        self, app: ASGIApp, reloader: RunReloader, metrics: ServiceMetrics, paths: Collection[str]
    ) -> None:
        self._app, self._reloader, self._metrics, self._paths = app, reloader, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500
        scope["run"] = run = self._reloader.run

        async def send_with_version(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"model-version", b"%d" % run.version)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_version)
        finally:
            self._record_request(scope, status, time.perf_counter() - start)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"] if scope["path"] in self._paths else "other"
        self._metrics.requests.labels(path, status).inc()
        self._metrics.durations.labels(path).observe(seconds)
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else "other",
            "path": path,
            "status": status,
            "duration_ms": round(1000 * seconds, 2),
            "version": scope["run"].version,
        }
        request_logger.info(json.dumps(entry))


class BearerTokenMiddleware:
    """Sets `scope["is_authorized"]`, and refuses a request without `token` except at /health."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["is_authorized"] = self._is_authorized(scope)
        if scope["is_authorized"] or scope["path"] == HEALTH_PATH:
            await self._app(scope, receive, send)
            return
        content = {"detail": "The Authorization header should be 'Bearer' and the service's token."}
        await JSONResponse(content, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _is_authorized(self, scope: Scope) -> bool:
        if self._token is None:
            return True
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        is_equal = hmac.compare_digest(token.strip(" ").encode(), self._token.encode())
        return is_equal and scheme.lower() == "bearer"


class BodyLimitMiddleware:
    """Counts a body's bytes as they arrive, since a request need not have a Content-Length."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        byte_count = 0

        async def receive_within_limit() -> Message:
            nonlocal byte_count
            try:
                message = await receive()
            except asyncio.CancelledError:  # the shutdown timeout ended a stalled upload
                raise HTTPException(503, "The service is shutting down.") from None
            byte_count += len(message.get("body", b""))
            if byte_count > MAX_BODY_BYTES:
                raise HTTPException(413, f"A request's body may have {MAX_BODY_BYTES:,} bytes.")
            return message

        await self._app(scope, receive_within_limit, send)
