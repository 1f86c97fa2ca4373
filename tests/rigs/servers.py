"""Servers on loopback: files with planned faults, and stand-ins for S3, Google and the hub."""

import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from dist_ssl.files import write_atomically
from dist_ssl.storage.remote import Storage
from tests.rigs.jobs import run_cli


def without_pauses(*arguments):
    """The command line, which tries a failed request again at once."""
    Storage._pause = lambda *_: None
    run_cli(*arguments)


class Loopback:
    def __init__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    answer(self)

            do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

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


class Scripted(Loopback):
    """Answers each request by calling a function."""

    def __init__(self, answer):
        self.answer = answer
        super().__init__()


def trickle(request, body=b"x" * 400):
    request.send_response(200)
    request.send_header("Content-Length", len(body))
    request.end_headers()
    for at in range(len(body) * (request.command == "GET")):
        request.wfile.write(body[at : at + 1])
        time.sleep(0.05)


class _StandIn(Loopback):
    """`faults[words]` lists what the next requests with those words in their address meet.

    A fault is "stall", "trickle", the status, body and headers of a reply, or None.
    """

    def __init__(self, folder):
        self.folder, self.faults, self.requests = Path(folder), {}, []
        super().__init__()

    def answer(self, request):
        self.requests.append(request)
        for words, faults in self.faults.items():
            if faults and words in unquote(request.path) and (fault := faults.pop(0)):
                if fault == "stall":
                    return time.sleep(3)
                return trickle(request) if fault == "trickle" else request.reply(*fault)
        url = urlsplit(request.path)
        return self.serve(request, unquote(url.path), dict(parse_qsl(url.query)))

    def listing(self, prefix, deep):
        """The sizes of the files under a prefix by their names, and its sub-folders."""
        names = sorted(
            str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()
        )
        rests = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        files = [prefix + rest for rest in rests if deep or "/" not in rest]
        folders = {prefix + rest.partition("/")[0] for rest in rests if "/" in rest and not deep}
        return {name: (self.folder / name).stat().st_size for name in files}, sorted(folders)

    def send(self, request, name):
        if not (self.folder / name).is_file():
            return request.reply(404)
        return request.reply(200, (self.folder / name).read_bytes(), [("ETag", '"1"')])


class S3Server(_StandIn):
    """The folder is the bucket `b`."""

    def serve(self, request, path, query):
        if "list-type" not in query:
            return self.send(request, path.removeprefix("/b/"))
        files, folders = self.listing(query.get("prefix", ""), "delimiter" not in query)
        items = [
            f'<Contents><Key>{name}</Key><Size>{size}</Size><ETag>"1"</ETag></Contents>'
            for name, size in files.items()
        ] + [f"<CommonPrefixes><Prefix>{folder}/</Prefix></CommonPrefixes>" for folder in folders]
        return request.reply(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())


class GoogleServer(_StandIn):
    """The folder is the bucket `b`. `on_download` is called as each answer with content begins."""

    def __init__(self, folder):
        self.on_download, self._uploads = lambda: None, {}
        super().__init__(folder)

    def serve(self, request, path, query):
        name = path.partition("/b/b/o")[2].lstrip("/")
        if request.command == "POST":
            body = request.rfile.read(int(request.headers["Content-Length"]))
            return self.take(request, query, body)
        if request.command == "DELETE":
            (self.folder / name).unlink(missing_ok=True)
            return request.reply(204)
        if query.get("alt") == "media":
            return self.download(request, self.folder / name)
        files, folders = self.listing(name or query.get("prefix", ""), not query.get("delimiter"))
        items = {
            name: {"name": name, "size": size, "generation": "1"} for name, size in files.items()
        }
        if name and name not in items:
            return request.reply(404)
        page = {"items": list(items.values()), "prefixes": [f"{folder}/" for folder in folders]}
        return request.reply(200, json.dumps(items[name] if name else page).encode())

    def download(self, request, path):
        if not path.is_file():
            return request.reply(404)
        content = path.read_bytes()
        self.on_download()
        first, _, last = request.headers.get("Range", "bytes=0-")[6:].partition("-")
        return request.reply(200, content[int(first) : int(last or len(content)) + 1])

    def take(self, request, query, body):
        """An upload in one request, or the start or a part of a resumable one."""
        if query.get("uploadType") == "resumable":
            self._uploads[name := json.loads(body)["name"]] = b""
            return request.reply(200, b"", [("Location", f"{self.url}/up?of={quote(name)}")])
        if name := query.get("of"):
            first, _, size = map(int, re.findall(r"\d+", request.headers["Content-Range"]))
            content = self._uploads[name] = self._uploads[name][:first] + body
            if len(content) < size:
                return request.reply(308, b"", [("Range", f"bytes=0-{len(content) - 1}")])
        else:
            boundary = b"\n--" + request.headers.get_boundary().encode()
            _, meta, content, _ = (b"\n" + body).split(boundary)
            name = json.loads(meta.partition(b"\n\n")[2])["name"]
            content = content.partition(b"\n\n")[2]
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / name, content, durable=False)
        return request.reply(200, json.dumps({"name": name, "size": len(content)}).encode())


class HubServer(_StandIn):
    """The folder is the data set `me/set`. Lists three entries a page, and redirects to `store`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.store = S3Server(folder)

    def __exit__(self, *_):
        self.store.__exit__()
        super().__exit__()

    def serve(self, request, path, query):
        if name := path.partition("/datasets/me/set/resolve/main/")[2]:
            return request.reply(302, b"", [("Location", f"{self.store.url}/b/{quote(name)}")])
        folder = path.removeprefix("/api/datasets/me/set/tree/main").lstrip("/")
        files, folders = self.listing(folder and f"{folder}/", query["recursive"] == "true")
        items = [{"type": "file", "path": path, "size": n, "oid": "1"} for path, n in files.items()]
        items += [{"type": "directory", "path": path} for path in folders]
        end = int(query.get("cursor", 0)) + 3
        following = f"{self.url}{quote(path)}?recursive={query['recursive']}&cursor={end}"
        link = [("Link", f'<{following}>; rel="next"')] * (end < len(items))
        return request.reply(200 if items else 404, json.dumps(items[end - 3 : end]).encode(), link)
