"""Turns what users write under `data.train` into a list of shards."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from braceexpand import braceexpand

from dist_ssl.catalogue import manifest
from dist_ssl.catalogue.folders import ImageFolder, holds_many_images
from dist_ssl.catalogue.shards import Shard, is_shard_name
from dist_ssl.config.fields import is_url
from dist_ssl.errors import UserError
from dist_ssl.storage.locations import is_http, parent_of, without_query
from dist_ssl.storage.remote import Storage

MOST_SHARDS = 2_000_000


def list_shards(
    sources: Sequence[str], storage: Storage, *, strict: bool = True
) -> tuple[list[Shard], dict[str, ImageFolder]]:
    """Shards in listed order, and sorted within a folder or glob. Counts are filled in if given.

    Unless `strict`, a glob passes over the sub-folders that are absent or forbidden.
    """
    found: list[Shard | str] = []
    folders: dict[str, ImageFolder] = {}
    for source in sources:
        for location in _expand_braces(source):
            found += _list_one(location, storage, folders, strict)
    by_folder: dict[str, list[str]] = defaultdict(list)
    for item in found:
        if isinstance(item, str):
            by_folder[parent_of(item)].append(item)
    counted: dict[str, Shard] = {}
    for folder, urls in by_folder.items():
        _refuse_unfinished(folder)
        counted |= {shard.url: shard for shard in manifest.with_counts(urls, storage)}
    shards = [counted[item] if isinstance(item, str) else item for item in found]
    _refuse_repeats(shards)
    return shards, folders


def _expand_braces(source: str) -> list[str]:
    if os.path.exists(source):
        return [source]
    try:
        _refuse_huge_ranges(source)
        locations = list(islice(braceexpand(source, escape=False), MOST_SHARDS + 1))
    except ValueError:
        raise UserError(f"The braces in {source} do not pair up.") from None
    if len(locations) > MOST_SHARDS:
        raise UserError(f"{source} names more than {MOST_SHARDS:,} shards.")
    return locations


def _refuse_huge_ranges(source: str) -> None:
    # braceexpand lists a whole range before it yields the first name.
    for first, last in re.findall(r"\{(\d+)\.\.(\d+)\}", source):
        if abs(int(last) - int(first)) >= MOST_SHARDS:
            raise UserError(f"{source} names more than {MOST_SHARDS:,} shards.")


def _list_one(
    location: str, storage: Storage, folders: dict[str, ImageFolder], strict: bool
) -> Sequence[Shard | str]:
    path = without_query(location)
    if glob.has_magic(path) and not os.path.exists(path):
        matches = (
            storage.glob(location, strict=strict)
            if is_url(path)
            else sorted(glob.glob(path, recursive=True))
        )
        urls = [url for url in matches if is_shard_name(url)]
        if not urls:
            raise UserError(f"The pattern {location} matches no .tar, .tar.gz or .tgz file.")
        return urls
    if is_shard_name(path) and not os.path.isdir(path):
        return [location]
    if path.endswith(".json"):
        shards = manifest.read(location, storage)
        if shards is None:
            raise UserError(f"{location} is missing, or is not a dist-ssl manifest.")
        return shards
    if not is_url(path) and not os.path.isdir(path):
        kind = "is not a folder, shard or manifest" if os.path.exists(path) else "does not exist"
        raise UserError(f"{location} {kind}.")
    return _list_folder(location, storage, folders)


def _list_folder(
    location: str, storage: Storage, folders: dict[str, ImageFolder]
) -> Sequence[Shard | str]:
    folder = without_query(location).rstrip("/")
    query = location[len(without_query(location)) :]
    _refuse_unfinished(folder)
    listed = manifest.read(f"{folder}/{manifest.NAME}{query}", storage) or []
    if listed and is_http(folder):
        return listed
    if is_url(folder):
        names = storage.glob(f"{folder}/*{query}")
    else:
        names = sorted(glob.glob(f"{glob.escape(folder)}/*"))
    known = {shard.url for shard in listed}
    others = [url for url in names if is_shard_name(url) and url not in known]
    if others and not listed and not is_url(folder) and holds_many_images(folder):
        raise UserError(
            f"{location} holds both shards and images. For the shards, give a pattern such as "
            f"'{folder}/*.tar'; for the images, move {others[0]} and its like away."
        )
    if listed or others:
        return [*listed, *others]
    if is_url(folder):
        raise UserError(f"{location} holds no shards. Name them with a pattern or a manifest.")
    images = folders[folder] = ImageFolder.walk(folder)
    if not len(images):
        raise UserError(
            f"{location} holds no shards and no images. For shards in sub-folders, give a "
            f"pattern such as '{folder}/**/*.tar'."
        )
    return [Shard(folder, count=len(images), digest=images.digest())]


def _refuse_unfinished(folder: str) -> None:
    if os.path.isdir(os.path.join(folder, manifest.UNFINISHED)):
        raise UserError(f"Packing {folder} has not finished. Wait for it, or run pack again.")


def _refuse_repeats(shards: list[Shard]) -> None:
    seen = set()
    for shard in shards:
        if shard.url in seen:
            raise UserError(f"{shard.location} is listed twice. List each shard once.")
        seen.add(shard.url)
