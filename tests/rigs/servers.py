"""Servers on loopback: files with planned faults."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class Loopback:
    def __init__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    answer(self)

            do_HEAD = do_POST = do_PUT = do_GET

            def log_message(self, *_):
                pass

            def reply(self, status, body=b"", headers=(), cut=False):
                self.send_response(status)
                for name, value in [("Content-Length", len(body)), *headers]:
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body[: len(body) // 2] if cut else body)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(128)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class FileServer(Loopback):
    """Ignores Range. `faults[name]` lists what its next GETs meet: a status, "cut" or "stall"."""

    def __init__(self, folder, token=None):
        self.folder, self.token = Path(folder), token
        self.faults = defaultdict(list)
        self.downloads = []
        self.delay = 0
        super().__init__()

    def answer(self, request):
        url = urlsplit(request.path)
        name = url.path.lstrip("/")
        path = self.folder / name
        if self.token and url.query != f"token={self.token}":
            return request.reply(403)
        if not path.is_file():
            return request.reply(404)
        is_get = request.command == "GET"
        fault = self.faults[name].pop(0) if is_get and self.faults[name] else None
        if isinstance(fault, int):
            return request.reply(fault)
        if is_get and not name.endswith(".json"):
            time.sleep(self.delay)
            self.downloads += [] if fault else [name]
        version = [("ETag", path.stat().st_mtime_ns)]
        request.reply(200, path.read_bytes(), version, cut=bool(fault))
        return time.sleep(5 if fault == "stall" else 0)
