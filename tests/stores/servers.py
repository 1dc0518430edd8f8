"""Servers on loopback: a proxy that misbehaves on request, and a web server."""

import copy
import http.client
import re
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.line = f"{self.command} {self.path}"
        self.server.log.append(copy.copy(self))  # a handler serves a whole connection
        self.server.requests.append(self.line)
        self.server.answer(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def reply(self, status, body=b"", headers=(), cut=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body[:cut])
            self.wfile.write(body[:cut])

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests, self.log, self.sent = [], [], 0

    def handle_error(self, *_):
        """Clients hang up too."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@dataclass
class Fault:
    pattern: str
    #: A status, the name of a way to fail, or a function to call before the request is passed on.
    what: object
    left: float


class Proxy(Server):
    def __init__(self, upstream):
        self.upstream, self.faults, self.held = urlsplit(upstream).netloc, [], []
        self.delay = self.active = self.most_active = 0
        self.lock = threading.Lock()
        super().__init__()

    def fail(self, pattern, what, times=1):
        self.faults.append(fault := Fault(pattern, what, times))
        return fault

    def forward(self, method, path, body, headers):
        connection = http.client.HTTPConnection(self.upstream)
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            kept = {name.title(): value for name, value in reply.getheaders() if name.lower() != "connection"}
            kept.pop("Transfer-Encoding", None)
            return reply.status, reply.read(), kept
        finally:
            connection.close()

    def answer(self, request):
        with self.lock:
            fault = next((each for each in self.faults if each.left and re.search(each.pattern, request.line)), None)
            what = fault and fault.what
            if fault:
                fault.left -= 1
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        time.sleep(self.delay)
        with self.lock:
            self.active -= 1
        message = request.command, request.path, request.body, dict(request.headers)
        if callable(what):
            what = what()
        if isinstance(what, int):  # as S3 does, quote the request back
            return request.reply(what, f"<Error><Code>Injected</Code>{request.path}{request.headers}</Error>".encode())
        if what == "hold":  # the client gives up, and the request is still on its way
            self.held.append(lambda: self.forward(*message)[0])
        if what in ("drop", "hold"):
            return request.hang_up()
        status, body, headers = self.forward(*message)
        if what == "short" and status == 206:  # a well-formed reply with too few bytes
            return request.reply(status, body[: len(body) // 2], {**headers, "Content-Length": len(body) // 2})
        if what != "lose reply":
            request.reply(status, body, headers, len(body) // 2 if what == "cut" else None)
        if what in ("lose reply", "cut"):
            request.hang_up()


class Website(Server):
    """Serves a folder by ranges. `gate(request)` may answer in its place, and then returns True."""

    def __init__(self, folder):
        self.folder, self.gate = folder, lambda request: False
        super().__init__()

    def answer(self, request):
        if self.gate(request):
            return None
        path = self.folder / unquote(urlsplit(request.path).path).lstrip("/")
        if not path.is_file():
            return request.reply(404)
        found = path.stat()
        headers = {"ETag": f'"{found.st_ino}-{found.st_mtime_ns}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if wanted is None:
            return request.reply(200, path.read_bytes(), headers)
        start, end = int(wanted[1]), min(int(wanted[2]) + 1, found.st_size)
        if start >= end:
            return request.reply(416)
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        return request.reply(206, data, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{found.st_size}"})
