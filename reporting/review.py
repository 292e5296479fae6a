"""`review`: a page on this machine for inspecting labels and overruling them.

Other sites in the same browser, and other users of the machine, can reach the port. So data moves only for
a request that names this very host and carries the secret in the printed address.
"""

import json
import secrets
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from urllib.parse import parse_qsl, urlsplit

from ..core.errors import GproError, RowError
from ..core.layout import Layout, PathLike
from ..store.database import Store
from ..store.runs import mined_run
from .review_items import ReviewItems

_FILES = {
    "/": ("review.html", "text/html; charset=utf-8"),
    "/review.js": ("review.js", "text/javascript; charset=utf-8"),
    "/review.css": ("review.css", "text/css; charset=utf-8"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MAX_BODY_BYTES = 4096


class ReviewServer(ThreadingHTTPServer):
    def __init__(self, items: ReviewItems, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.items, self.token = items, secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}"


def review_server(*, model: PathLike | None = None, port: int = 0, workspace: PathLike | None = None) -> ReviewServer:
    """Bound, but not yet serving: call `serve_forever`. Port 0 takes a free one."""
    store = Store(Layout.at(workspace))
    items = ReviewItems(store, mined_run(store, model))
    try:
        return ReviewServer(items, port)
    except OSError as error:
        raise GproError(f"Cannot listen on port {port} ({error.strerror}). Choose another with --port.") from error


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer

    def do_GET(self) -> None:
        self._handle()

    def do_POST(self) -> None:
        self._handle()

    def log_message(self, format: str, *arguments: object) -> None:
        """Request lines hold the secret."""

    def _handle(self) -> None:
        url = urlsplit(self.path)
        query, host = dict(parse_qsl(url.query)), self.headers.get("Host", "")
        # Any port, since an SSH tunnel may use another. A name that merely resolves here is a rebinding attack.
        is_ours = host.rpartition(":")[0] in ("127.0.0.1", "localhost")
        is_ours &= self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if is_ours and self.command == "GET" and url.path in _FILES:
            name, media_type = _FILES[url.path]
            self._send(HTTPStatus.OK, media_type, files(__package__).joinpath(name).read_bytes())
        elif not is_ours or not secrets.compare_digest(query.get("token", "").encode(), self.server.token.encode()):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Open the address that `gpro-data review` printed.")
        else:
            try:
                self._send(HTTPStatus.OK, *self._answer(url.path, query))
            except (LookupError, ValueError, TypeError):
                self._send(HTTPStatus.BAD_REQUEST, "text/plain", b"No such row or request. Reload the page.")
            except (GproError, RowError, OSError) as error:
                self._send(HTTPStatus.SERVICE_UNAVAILABLE, "text/plain; charset=utf-8", str(error).encode())

    def _answer(self, path: str, query: dict[str, str]) -> tuple[str, bytes]:
        items = self.server.items
        match self.command, path:
            case "GET", "/items":
                return "application/json", json.dumps(items.page(query)).encode()
            case "GET", "/image":
                return items.image(query["sample_id"], int(query["number"]))
            case "POST", "/label" if 0 < (length := int(self.headers.get("Content-Length", 0))) <= _MAX_BODY_BYTES:
                items.relabel(json.loads(self.rfile.read(length)))
                return "application/json", b"{}"
        raise LookupError(path)

    def _send(self, status: HTTPStatus, media_type: str, content: bytes) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": media_type, "Content-Length": str(len(content)), **_HEADERS}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # The page has moved on to another row.
            self.end_headers()
            self.wfile.write(content)
