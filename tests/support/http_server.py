"""An HTTP server on loopback that logs what it sends, and can be made to misbehave."""

import contextlib
import re
import threading
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes


def ranged(data, start, stop):
    stop = min(stop, len(data))
    extent = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return Answer(206, {**extent, "Content-Length": stop - start}, data[start:stop])


def whole(data, start=None, stop=None):
    return Answer(200, {"Content-Length": len(data)}, data)


def etag(data):
    return {"ETag": f'"{zlib.crc32(data)}"'}


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme = "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self.reset()

    def reset(self):
        self.files = {}
        self.log = []  # (name, bytes of body) for each request
        self.answer = ranged  # for a request with a range
        self.validators = etag
        self.redirects = {}
        self.token = None  # what a request must have, as a header or as its query
        self.credentials = set()  # the Authorization headers that were sent
        self.targets = []  # the path and query of each request, as they were sent
        self.mishaps = []  # for the next requests: an Answer, or a function of the handler
        self.hook = None  # is given each handler, and may return a mishap
        self.keeps_alive = False

    def url(self, name="model.pt", data=None):
        if data is not None:
            self.files[name] = data
        return f"{self.scheme}://127.0.0.1:{self.server_port}/{name}"

    def drain(self):
        """The requests since the last call, and the bytes sent for them."""
        log, self.log = self.log, []
        return len(log), sum(size for _, size in log)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        name = unquote(urlsplit(self.path).path[1:])
        self.server.targets.append(self.path)
        answer = self.server.hook and self.server.hook(self)
        if answer is None:
            answer = self.server.mishaps.pop(0) if self.server.mishaps else self._answer(name)
        if callable(answer):
            self.close_connection = True
            answer(self)
            return
        self.server.log.append((name, len(answer.body)))
        self.send_response(answer.status)
        closing = {} if self.server.keeps_alive else {"Connection": "close"}
        for key, value in {**answer.headers, **closing}.items():
            self.send_header(key, str(value))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(answer.body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def _answer(self, name):
        server = self.server
        server.credentials.add(self.headers["Authorization"])
        if server.token not in (None, self.headers["Authorization"], urlsplit(self.path).query):
            return Answer(401, {}, b"")
        if name in server.redirects:
            return Answer(302, {"Location": server.redirects[name]}, b"")
        if name not in server.files:
            return Answer(404, {}, b"")
        data = server.files[name]
        if "Range" not in self.headers:
            return whole(data)
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        if int(start) >= len(data):
            answer = Answer(416, {"Content-Range": f"bytes */{len(data)}"}, b"")
        else:
            answer = server.answer(data, int(start), int(last or len(data)) + 1)
        answer.headers.update(server.validators(data))
        return answer

    def log_message(self, *message):
        pass
