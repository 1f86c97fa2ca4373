"""Servers on loopback: files with planned faults, and a stand-in for W&B's service."""

import gzip
import json
import re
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


class WandbServer(Loopback):
    """Enough for the real client. While `down`, it answers 503."""

    def __init__(self):
        self.down = False
        self.refused = 0
        self.history = defaultdict(dict)  # run id -> line number -> row
        self.runs = {}
        self.received = []
        super().__init__()

    def answer(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if self.down:
            self.refused += 1
            return request.reply(503)
        body = gzip.decompress(body) if request.headers.get("Content-Encoding") == "gzip" else body
        self.received.append(body)
        result = {}
        if request.path.endswith("/graphql"):
            result = {"data": self._graphql(**json.loads(body))}
        elif request.path.endswith("/file_stream"):
            part = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            for number, line in enumerate(part.get("content", []), part.get("offset", 0)):
                self.history[request.path.split("/")[-2]][number] = json.loads(line)
        return request.reply(
            200, json.dumps(result).encode(), [("Content-Type", "application/json")]
        )

    def _graphql(self, query, variables=None, **_):
        name = (variables or {}).get("name")
        project = {"name": "dist-ssl", "entity": {"name": "team"}}
        match re.search(r"(?:query|mutation)\s+(\w*)", query)[1]:
            case "UpsertBucket":
                if name:
                    self.runs.setdefault(name, {}).update({k: v for k, v in variables.items() if v})
                bucket = {"id": name or variables["id"], "name": name, "project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                return {"model": {**project, "bucket": self._resume_status(name)}}
            case "CreateRunFiles":
                files = [
                    {"name": it, "uploadUrl": f"{self.url}/up/{it}"} for it in variables["files"]
                ]
                return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        lines = [json.dumps(row) for row in self.history[name].values()]
        return {
            "id": name,
            "name": name,
            "config": self.runs[name].get("config", "{}"),
            "summaryMetrics": "{}",
            "historyLineCount": len(lines),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps(lines[-1:]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }
