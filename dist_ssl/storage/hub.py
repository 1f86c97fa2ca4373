"""hf://, through the hub's HTTP interface: its own client lists with no time-out."""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from huggingface_hub import constants, get_token
from yarl import URL

from dist_ssl.errors import UserError
from dist_ssl.storage.service import Entry, Service, Stream
from dist_ssl.storage.web import Web

_LOCATION = re.compile(
    r"(hf://(?:(datasets|spaces|models|buckets)/)?+([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?)(?:/(.*))?"
)


class _RepoPath(NamedTuple):
    root: str
    kind: str
    repository: str
    # With a slash before it, or empty in a bucket, which has no revisions.
    revision: str
    path: str

    @classmethod
    def of(cls, url: str) -> Self:
        if not (match := _LOCATION.fullmatch(url)):
            raise UserError(f"{url}: write hf://datasets/OWNER/NAME/PATH, or NAME@REVISION/PATH.")
        root, kind, repository, revision, path = match.groups()
        revision = "" if kind == "buckets" else "/" + quote(unquote(revision or "main"), safe="")
        return cls(root, kind or "models", repository, revision, path or "")


class Hub(Service):
    has_tight_quota = True

    def __init__(self, stall_seconds: float, beat: Callable[[float], None]) -> None:
        super().__init__(stall_seconds, beat)
        if constants.HF_HUB_OFFLINE:
            raise UserError("hf:// cannot be read while HF_HUB_OFFLINE is set. Unset it.")
        self._endpoint = constants.ENDPOINT
        origin = URL(self._endpoint).origin()
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        self.anonymous = not token

        async def sign(request: Any, send: Any) -> Any:
            # Files are redirected to other hosts, which must not see the token.
            if token and request.url.origin() == origin:
                request.headers["Authorization"] = f"Bearer {token}"
            return await send(request)

        self._web = Web(stall_seconds, beat, middlewares=[sign])

    def stat(self, url: str) -> Entry:
        return self._web.stat(self._address(url))._replace(url=url)

    def entries(self, folder: str, *, deep: bool) -> list[Entry]:
        place = _RepoPath.of(folder)
        path = "/" + quote(place.path, safe="") if place.path else ""
        page: str | None = (
            f"{self._endpoint}/api/{place.kind}/{place.repository}/tree{place.revision}{path}"
            f"?recursive={str(deep).lower()}"
        )
        entries = []
        while page:
            with self._web.request(page) as response:
                items = json.load(self._web.body(response))
                page = str(response.links["next"]["url"]) if "next" in response.links else None
            entries += [Entry.of(f"{place.root}/{item['path']}", item) for item in items]
        return entries

    def open(self, url: str) -> AbstractContextManager[Stream]:
        return self._web.open(self._address(url))

    def read_part(self, url: str, start: int, stop: int | None) -> bytes:
        return self._web.read_part(self._address(url), start, stop)

    def _address(self, url: str) -> str:
        place = _RepoPath.of(url)
        kind = "" if place.kind == "models" else f"{place.kind}/"
        path = quote(place.path)
        return f"{self._endpoint}/{kind}{place.repository}/resolve{place.revision}/{path}"
