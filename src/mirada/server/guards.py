"""Any web page that the user has open can send requests to loopback. These checks leave it nothing to send."""

import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.machine import size

LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)  # any port, for tunnels


class Guards:
    def __init__(self, app: ASGIApp, largest_body: int) -> None:
        self._app, self._largest_body = app, largest_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> tuple[int, str] | None:
        host, length = headers.get("host", ""), headers.get("content-length", "")
        if not LOOPBACK.fullmatch(host):  # another site's name, made to resolve to this machine
            return 403, "This server answers only at localhost"
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return 403, "This server answers only its own pages"
        if method in ("GET", "HEAD"):
            return None
        # A form can post to another site, but it can't post JSON.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return 415, "The request must be application/json"
        if "transfer-encoding" in headers or not length.isdecimal():
            return 411, "The request must state its length"
        if int(length) > self._largest_body:
            return 413, f"A request may have at most {size(self._largest_body)}"
        return None
