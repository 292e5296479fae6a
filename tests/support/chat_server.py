"""An OpenAI-protocol server on loopback, whose replies a test scripts."""

import base64
import io
import json
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    content: bytes

    @property
    def body(self):
        return json.loads(self.content)

    def _parts(self, kind):
        return [part for part in self.body["messages"][-1]["content"] if part["type"] == kind]

    @property
    def text(self):
        return "".join(part["text"] for part in self._parts("text"))

    @property
    def images(self):
        urls = [part["image_url"]["url"] for part in self._parts("image_url")]
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def completion(*contents, finish_reason="stop", model="served", usage=(100, 20), **message):
    choices = [
        {
            "index": index,
            "finish_reason": finish_reason,
            "message": {"role": "assistant", "content": text, **message},
        }
        for index, text in enumerate(contents)
    ]
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return Response({"id": "c", "object": "chat.completion", "model": model, "choices": choices, "usage": counts})


def failure(status, message="no", code=None, type="error", **headers):
    error = {"message": message, "code": code, "type": type, "param": None}
    return Response({"error": error}, status, {name.replace("_", "-"): value for name, value in headers.items()})


def vllm_card(name, root):
    """As vLLM's, it is never the same twice."""
    return lambda: {"id": name, "owned_by": "vllm", "root": root, "permission": [{"id": f"modelperm-{uuid.uuid4()}"}]}


def judgement(cause="perception", **changes):
    record = {
        "visual_facts": [{"question": "How many rows are there?", "answer": "2"}],
        "solution": "There are two rows. The answer is 2.",
        "wrong_passage": None,
        "evidence": "It miscounted.",
        "cause": cause,
        "subtype": "logic" if cause == "reasoning" else None,
    }
    return json.dumps(record | changes)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client that a test kills leaves broken connections behind."""


class ChatServer:
    """`respond` takes a Request and returns a Response, or None to drop the connection.

    It lists no models, unless `card` returns the entry of one. Requests for that list are kept apart, in `listings`.
    """

    def __init__(self, respond, port=0, card=None):
        self.respond, self.card, self.requests, self.listings = respond, card, [], []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                length = int(self.headers.get("Content-Length", 0))
                content = self.rfile.read(length)
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.command, self.path, headers, content)
                if len(content) < length or outer.closed or (response := outer.handle(request)) is None:
                    self.close_connection = True
                    return
                body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
                self.send_response(response.status)
                sent = {"Content-Type": "application/json", "Content-Length": len(body), **response.headers}
                for name, value in sent.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_DELETE = do_POST

            def log_message(self, *arguments):
                pass

        self.closed = False
        self._server = _Server(("127.0.0.1", port), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def handle(self, request):
        if (request.method, request.path) == ("GET", "/v1/models"):
            self.listings.append(request)
            return Response({"object": "list", "data": [self.card()]}) if self.card else failure(404)
        self.requests.append(request)
        return self.respond(request)

    def close(self):
        self.closed = True
        self._server.shutdown()
        self._server.server_close()
