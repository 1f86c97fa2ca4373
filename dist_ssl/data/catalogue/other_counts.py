"""Sample counts that other programs leave beside their shards: open_clip, timm and img2dataset."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, NonNegativeInt, ValidationError

from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.storage import user_cache
from dist_ssl.storage.locations import beside, file_name
from dist_ssl.storage.remote import Storage


class _Split(BaseModel):
    filenames: list[str] = []
    shard_lengths: list[NonNegativeInt] = []


class _TimmInfo(BaseModel):
    splits: dict[str, _Split]


def fill_in(shards: Sequence[Shard], storage: Storage) -> None:
    """For shards of one folder. A file that makes no sense is passed over: we can count too."""
    for find in (_open_clip, _timm, _img2dataset):
        if uncounted := [shard for shard in shards if shard.count is None]:
            counts = find([shard.url for shard in uncounted], storage)
            for shard, count in zip(uncounted, counts, strict=False):
                if re.fullmatch(r"[0-9]{1,15}", str(count)):
                    shard.count, shard.count_is_unverified = int(count), True


def remember_as_wrong(shard: Shard) -> None:
    user_cache.remember(b"", "miscounted", shard.location, shard.count)


def is_known_as_wrong(shard: Shard) -> bool:
    return user_cache.recall("miscounted", shard.location, shard.count) is not None


def _open_clip(urls: list[str], storage: Storage) -> list[Any]:
    sizes = _fields(beside(urls[0], "sizes.json"), storage)
    return [sizes.get(unquote(file_name(url))) for url in urls]


def _timm(urls: list[str], storage: Storage) -> list[Any]:
    try:
        splits = _TimmInfo.model_validate(_fields(beside(urls[0], "_info.json"), storage)).splits
    except ValidationError:
        return []
    lengths = {
        name: length
        for split in splits.values()
        if len(split.filenames) == len(split.shard_lengths)
        for name, length in zip(split.filenames, split.shard_lengths, strict=True)
    }
    return [lengths.get(unquote(file_name(url))) for url in urls]


def _img2dataset(urls: list[str], storage: Storage) -> list[Any]:
    def successes(url: str) -> Any:
        stem = re.sub(r"\.(tar|tar\.gz|tgz)$", "", file_name(url))
        return _fields(beside(url, f"{stem}_stats.json"), storage).get("successes")

    if (first := successes(urls[0])) is None:
        return []
    with ThreadPoolExecutor(32) as pool:
        return [first, *pool.map(successes, urls[1:])]


def _fields(url: str, storage: Storage) -> dict[str, Any]:
    content = storage.read_if_there(url)
    try:
        document = json.loads(content or "{}")
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
