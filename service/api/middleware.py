"""Request ids, access logs, request metrics and security headers."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hsgdet.service.monitoring.logs import request_id
from hsgdet.service.monitoring.process_metrics import ProcessMetrics

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,64}")
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob:{}; frame-ancestors 'none'; form-action 'none'; "
    "base-uri 'none'"
)
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
log = logging.getLogger(__name__)


class ObservabilityMiddleware:
    def __init__(
        self, app: ASGIApp, process_metrics: ProcessMetrics, base_map_origin: str | None
    ) -> None:
        self._app = app
        self._process_metrics = process_metrics
        # Leaflet cancels a tile's request by setting its source to a data URL.
        policy = _CONTENT_SECURITY_POLICY.format(
            f" data: {base_map_origin}" if base_map_origin else ""
        )
        self._headers = _SECURITY_HEADERS | {"Content-Security-Policy": policy}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_id = Headers(scope=scope).get("x-request-id", "")
        current_id = client_id if _REQUEST_ID_PATTERN.fullmatch(client_id) else uuid.uuid4().hex
        request_id.set(current_id)
        status, start = 500, time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({"X-Request-ID": current_id} | self._headers)
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            seconds = time.perf_counter() - start
            # Label by route template, since raw paths have unbounded cardinality.
            route = getattr(scope.get("route"), "path", "other")
            self._process_metrics.observe_request(scope["method"], route, status, seconds)
            # Successful GETs are not logged, because dashboards poll continuously.
            if scope["method"] != "GET" or status >= 400:
                fields = {"method": scope["method"], "path": scope["path"], "status": status}
                log.info("request", extra=fields | {"seconds": round(seconds, 4)})
