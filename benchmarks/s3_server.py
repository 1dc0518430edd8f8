"""Just enough of S3 to time clients against, on loopback. It does no work on the bytes, as moto's server would.

Each request waits 30 ms. POST /?rate=N limits each connection to N bytes a second, and returns the counts so far.
"""

import itertools
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

DELAY = 0.03
objects, uploads, numbers = {}, {}, itertools.count()
counts = {"requests": 0, "rate": 0}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def pace(self, nbytes):
        if counts["rate"]:
            time.sleep(max(0, self.began + DELAY + nbytes / counts["rate"] - time.perf_counter()))

    def reply(self, status, parts=(), **headers):
        parts = [parts.encode()] if isinstance(parts, str) else parts
        self.send_response_only(status)
        for name, value in {"Content_Length": sum(map(len, parts)), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        sent = 0
        for part in parts if self.command != "HEAD" else ():
            for at in range(0, len(part), 1 << 20):
                piece = memoryview(part)[at : at + (1 << 20)]
                self.pace(sent := sent + len(piece))
                self.wfile.write(piece)

    def answer(self):
        self.began, url = time.perf_counter(), urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), dict(parse_qsl(url.query, True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "rate" in query:
            counts["rate"] = float(query["rate"])
            return self.reply(200, json.dumps({**counts, "cpu": time.process_time()}))
        counts["requests"] += 1
        time.sleep(DELAY)
        self.pace(len(body))
        if self.command in ("GET", "HEAD"):
            return self.list(query) if "list-type" in query else self.get(key)
        tag = f'"{next(numbers)}"'
        if "delete" in query or self.command == "DELETE":
            keys = re.findall("<Key>(.*?)</Key>", body.decode()) or [key]
            for each in keys:
                objects.pop(each, None)
            deleted = "".join(f"<Deleted><Key>{each}</Key></Deleted>" for each in keys)
            return self.reply(200, f"<DeleteResult>{deleted}</DeleteResult>")
        if "uploads" in query:
            uploads[tag.strip('"')] = {}
            return self.reply(200, f"<Result><UploadId>{tag[1:-1]}</UploadId></Result>")
        if "partNumber" in query:
            uploads[query["uploadId"]][int(query["partNumber"])] = body
            return self.reply(200, ETag=tag)
        parts = [part for _, part in sorted(uploads.pop(query["uploadId"]).items())] if "uploadId" in query else [body]
        objects[key] = tag, parts
        return self.reply(200, f"<Result><ETag>{tag}</ETag></Result>" if "uploadId" in query else "", ETag=tag)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def get(self, key):
        if key not in objects:
            return self.reply(404)
        tag, parts = objects[key]
        size, headers = sum(map(len, parts)), {"ETag": tag, "Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if "Range" not in self.headers:
            return self.reply(200, parts, **headers)
        start, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(start), min(size, int(last or size) + 1)
        offsets = itertools.accumulate(map(len, parts), initial=0)
        cut = [memoryview(part)[max(0, start - at) : end - at] for at, part in zip(offsets, parts) if at < end]
        return self.reply(206, cut, Content_Range=f"bytes {start}-{end - 1}/{size}", **headers)

    def list(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for key, (tag, parts) in list(objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and query.get("delimiter"):
                entries.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                about = f"<Size>{sum(map(len, parts))}</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
                entries.add(f"<Contents><Key>{key}</Key><ETag>{tag}</ETag>{about}</Contents>")
        self.reply(200, f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>")


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()  # until the benchmark ends
