"""A folder served on loopback as a distant object store, over plain HTTP and S3's protocol.

    python benchmarks/slow_store.py FOLDER

It prints its port. Each request waits, and each connection has a top speed, so that only a client
with many requests in flight is fast. Uploads are counted and dropped. `/counts` gives the number of
requests, the most at once and the bytes moved, since it was last asked.
"""

import contextlib
import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

LATENCY = 0.05  # seconds
SPEED = 80e6  # bytes a second
STEP = 1 << 20
CHECKSUM = "x-amz-checksum-"


class Store(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = Path(folder)
        self.lock = threading.Lock()
        self.requests = self.now = self.most = self.moved = 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionResetError):  # A client may exit with connections open.
            super().handle()

    def handle_any(self):
        store, url = self.server, urlsplit(self.path)
        if url.path == "/counts":
            self.answer(200, json.dumps([store.requests, store.most, store.moved]))
            store.requests = store.most = store.moved = 0
            return
        with store.lock:
            store.requests += 1
            store.now += 1
            store.most = max(store.most, store.now)
        try:
            time.sleep(LATENCY)
            with contextlib.suppress(ConnectionError):
                self.route(unquote(url.path).strip("/"), parse_qs(url.query, True))
        finally:
            with store.lock:
                store.now -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def route(self, name, query):
        path = self.server.folder / name
        if self.command in ("PUT", "POST", "DELETE"):
            self.take_upload(query)
        elif "list-type" in query:
            self.answer(200, listing(path, query.get("prefix", [""])[0]))
        elif path.is_file():
            self.send_file(path)
        else:
            self.answer(404, "<Error><Code>NoSuchKey</Code></Error>")

    def send_file(self, path):
        size = path.stat().st_size
        start, stop, headers = 0, size, {"ETag": '"1"'}
        headers["Last-Modified"] = "Sat, 01 Jan 2000 00:00:00 GMT"
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.answer(206 if wanted else 200, "", {**headers, "Content-Length": stop - start})
        if self.command == "GET":
            with path.open("rb") as file:
                for at, count in self.paced(stop - start):
                    self.connection.sendfile(file, start + at, count)

    def take_upload(self, query):
        buffer = memoryview(bytearray(STEP))
        for _, count in self.paced(int(self.headers.get("Content-Length", 0))):
            self.rfile.readinto(buffer[:count])
        tags = "<Bucket>b</Bucket><Key>k</Key><UploadId>1</UploadId><ETag>1</ETag>"
        kind = "Initiate" if "uploads" in query else "Complete"
        body = f"<{kind}MultipartUploadResult>{tags}</{kind}MultipartUploadResult>"
        sums = {key: text for key, text in self.headers.items() if key.startswith(CHECKSUM)}
        self.answer(200, body if self.command == "POST" else "", {"ETag": '"1"', **sums})

    def paced(self, size):
        began = time.perf_counter()
        for at in range(0, size, STEP):
            count = min(STEP, size - at)
            time.sleep(max(began + (at + count) / SPEED - time.perf_counter(), 0))
            yield at, count
            with self.server.lock:
                self.server.moved += count

    def answer(self, status, text, headers=()):
        self.send_response(status)
        for pair in {"Content-Length": len(text), **dict(headers)}.items():
            self.send_header(*pair)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    def log_message(self, *message):
        pass


def listing(bucket, prefix):
    names = (path.relative_to(bucket).as_posix() for path in bucket.rglob("*") if path.is_file())
    rows = [
        f"<Contents><Key>{name}</Key><Size>{os.path.getsize(bucket / name)}</Size>"
        "<ETag>&quot;1&quot;</ETag><LastModified>2000-01-01T00:00:00.000Z</LastModified></Contents>"
        for name in sorted(names)
        if name.startswith(prefix)
    ]
    counts = f"<KeyCount>{len(rows)}</KeyCount><IsTruncated>false</IsTruncated>"
    return f"<ListBucketResult>{counts}{''.join(rows)}</ListBucketResult>"


if __name__ == "__main__":
    with Store(sys.argv[1]) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
