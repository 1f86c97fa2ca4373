"""Our manifest: a list of shards with their counts and digests."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue import other_counts
from dist_ssl.data.catalogue.selection import OF_FIRST_MANIFESTS, Selection
from dist_ssl.data.catalogue.shards import Shard, is_shard_name
from dist_ssl.errors import UserError
from dist_ssl.files import write_atomically
from dist_ssl.storage.locations import beside, is_http, without_query
from dist_ssl.storage.remote import Storage

NAME = "manifest.json"
FORMAT, VERSION = "dist-ssl-manifest", 2
# `pack` works in this folder inside its output, and removes it last.
UNFINISHED = ".packing"


class _Entry(BaseModel):
    path: str
    samples: NonNegativeInt
    bytes: NonNegativeInt | None = None
    unpacked_bytes: NonNegativeInt | None = None
    digest: str | None = None
    selection: Selection = Selection()


def to_json(shards: Sequence[Shard], folder: str, classes: Sequence[str | int] = ()) -> str:
    """Local shards are listed relative to `folder`, so that the set can move as a whole."""
    entries = [
        _Entry(
            path=shard.location if is_url(shard.url) else os.path.relpath(shard.url, folder),
            samples=shard.count or 0,
            bytes=shard.size,
            unpacked_bytes=shard.unpacked_size if shard.is_compressed else None,
            digest=shard.digest,
        ).model_dump(exclude_defaults=True)
        | _selection_fields(shard.selection)
        for shard in shards
    ]
    samples = sum(entry["samples"] for entry in entries)
    head = {"format": FORMAT, "version": VERSION, "samples": samples, "classes": list(classes)}
    return json.dumps({**head, "shards": entries}, indent=1) + "\n"


def _selection_fields(selection: Selection) -> dict[str, Any]:
    fields = {name: value for name, value in selection._asdict().items() if value}
    fields.pop("rules")  # Counts and digests of shards are the same under all of them.
    return {"selection": fields} if fields else {}


def write_new(path: Path, shards: Sequence[Shard]) -> None:
    if path.exists() or path.suffix != ".json":
        raise UserError(f"--manifest takes the name of a new .json file, which {path} is not.")
    if not all(is_shard_name(shard.url) for shard in shards):
        raise UserError(
            "A folder or list of images has no manifest. Use pack to make shards of it."
        )
    write_atomically(path, to_json(shards, os.path.abspath(path.parent)))


def read(url: str, storage: Storage) -> list[Shard] | None:
    """None if the file is missing, or is some other program's."""
    document = _read_json(url, storage)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{url} was written by a newer dist-ssl. Upgrade to read it.")
    if version not in (1, VERSION):
        found = json.dumps(version)[:40]
        raise UserError(f"{url} is damaged: version must be 1 or {VERSION}, not {found}.")
    try:
        entries = TypeAdapter(list[_Entry]).validate_python(document.pop("shards", None))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{url} is damaged: shards{list(problem['loc'])}: {problem['msg']}."
        ) from None
    return [
        Shard(
            _resolve(url, entry.path),
            "",
            entry.samples,
            entry.bytes,
            entry.unpacked_bytes,
            entry.digest,
            selection=OF_FIRST_MANIFESTS if version == 1 else entry.selection,
        )
        for entry in entries
    ]


def _resolve(manifest_url: str, path: str) -> str:
    if is_url(path):
        return path
    if is_url(manifest_url):
        return beside(manifest_url, quote(path) if is_http(manifest_url) else path)
    return os.path.normpath(os.path.join(os.path.dirname(manifest_url), path))


def with_counts(urls: Sequence[str], storage: Storage) -> list[Shard]:
    """Shards of one folder, with whatever the files beside them say."""
    listed = {
        without_query(shard.url): shard for shard in read(beside(urls[0], NAME), storage) or []
    }
    shards = [replace(listed.get(without_query(url), Shard(url)), url=url) for url in urls]
    other_counts.fill_in([shard for shard in shards if not shard.is_parquet], storage)
    return shards


def _read_json(url: str, storage: Storage) -> Any:
    content = storage.read_if_there(url)
    try:
        return None if content is None else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{url} is not valid JSON ({error}). Restore it or remove it.") from None
