"""A real HTTP server on loopback, which logs what it is asked and misbehaves on demand."""

import re
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


@dataclass
class Request:
    target: str
    headers: Message
    client_port: int = 0
    """Tells connections apart."""
    body_bytes: int = 0
    """The length of the answer's body, whether or not the client took all of it."""

    @property
    def name(self):
        return unquote(urlsplit(self.target).path)[1:]

    @property
    def range(self):
        """The start and the end."""
        first, last = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
        return int(first), int(last) + 1


@dataclass
class Answer:
    status: int
    headers: dict = field(default_factory=dict)
    body: object = b""
    """Bytes, or pieces of them to be sent one by one before the connection is closed."""


class Server:
    """Serves `files` by name. Replace `answer` to misbehave; it returns None to hang up."""

    def __init__(self, tls=None):
        self.files = {}
        self.requests = []
        self.answer = self.ranged
        self.stopping = threading.Event()
        self._tags = {}
        self._server = _Listener(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self._scheme = "https" if tls else "http"
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()

    def url(self, name):
        return f"{self._scheme}://{self.address}/{quote(name)}"

    def add(self, name, data):
        self.files[name] = data
        self._tags[name] = f'"{zlib.crc32(data):x}"'
        return self.url(name)

    @property
    def body_bytes(self):
        return sum(request.body_bytes for request in self.requests)

    def whole(self, request):
        """As a server that ignores Range."""
        if request.name not in self.files:
            return Answer(404, {"Content-Type": "text/html"}, b"<html>Not here</html>")
        return Answer(200, {"ETag": self._tags[request.name]}, self.files[request.name])

    def ranged(self, request, span=None):
        answer = self.whole(request)
        if answer.status != 200:
            return answer
        (start, end), size = span or request.range, len(answer.body)
        if start >= size:
            return Answer(416, {"Content-Range": f"bytes */{size}"})
        answer.headers["Content-Range"] = f"bytes {start}-{min(end, size) - 1}/{size}"
        return Answer(206, answer.headers, answer.body[start:end])

    def broken_off(self, answer, sent, *, stall=False):
        """The same answer, with only so many bytes of its body. Then it hangs up, or stalls."""

        def pieces():
            yield answer.body[:sent]
            if stall:
                self.stopping.wait()

        return Answer(
            answer.status, answer.headers | {"Content-Length": len(answer.body)}, pieces()
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # a client may hang up at any time
            super().handle()

    def do_GET(self):
        server = self.server.owner
        request = Request(self.path, self.headers, self.client_address[1])
        server.requests.append(request)
        answer = None if server.stopping.is_set() else server.answer(request)
        if answer is None:
            self.close_connection = True
            return
        pieces, headers = answer.body, {"Connection": "close"}
        if isinstance(answer.body, bytes):
            request.body_bytes = len(answer.body)
            pieces, headers = [answer.body], {"Content-Length": len(answer.body)}
        self.send_response(answer.status)
        for name, value in (headers | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)

    def log_message(self, *_):
        pass
