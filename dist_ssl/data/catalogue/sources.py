"""Turns what users write under `data.train` into a list of shards."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from braceexpand import braceexpand

from dist_ssl.config.fields import is_bucket, is_url
from dist_ssl.console import counted
from dist_ssl.data.catalogue import manifest, named_files, splits, tables
from dist_ssl.data.catalogue.cutting import cut
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.pieces import Tiling
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.catalogue.shards import PARQUET, TARS, Shard, is_shard_name
from dist_ssl.data.catalogue.walking import holds_photos, list_files
from dist_ssl.data.decoding.images import is_scene_name
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_urls
from dist_ssl.storage.locations import is_http, parent_of, query_of, without_query
from dist_ssl.storage.remote import Storage

MOST_SHARDS = 2_000_000
# A data set's description comes with a few.
_STRAY_PHOTOS = 10
# Where most files are of these types, the few images among them are previews.
_IMAGES_THAT_ARE_NOT_READ = (
    *(".mha", ".nrrd", ".ndpi", ".mrxs", ".czi", ".nd2", ".lif"),
    *(".fits", ".hdf", ".exr", ".jxl", ".dng", ".cr2", ".nef"),
)


@dataclass
class Lister:
    storage: Storage
    selection: Selection = field(default_factory=Selection)
    label_field: str | None = None
    # Unless so, a glob passes over the sub-folders that are absent or forbidden.
    strict: bool = True
    # As in `Search`.
    one_split: bool = False
    # The images of the shards that are folders or CSV files, by URL.
    folders: dict[str, ImageFolder] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tiling = Tiling.of(self.storage.settings)

    def shards(self, sources: Sequence[str]) -> list[Shard]:
        """In listed order, and sorted within a folder or glob. Counts are filled in if given."""
        found = [
            item
            for source in sources
            for one in _expand_braces(source)
            for item in self._checked(one)
        ]
        by_folder: dict[str, list[str]] = defaultdict(list)
        for item in found:
            if isinstance(item, str):
                by_folder[parent_of(item)].append(item)
        counted: dict[str, Shard] = {}
        for folder, urls in by_folder.items():
            _refuse_unfinished(folder)
            counted |= {shard.url: shard for shard in manifest.with_counts(urls, self.storage)}
            if is_bucket(folder) and any(counted[url].count is None for url in urls):
                _refuse_unfinished(folder, self.storage)
        shards = [counted[item] if isinstance(item, str) else item for item in found]
        _refuse_repeats(shards)
        return shards

    def _checked(self, location: str) -> Sequence[Shard | str]:
        found = self._one(location)
        # A manifest is a list that its maker has chosen.
        if self.one_split and len(found) > 1 and not without_query(location).endswith(".json"):
            urls = [item if isinstance(item, str) else item.url for item in found]
            splits.check_shards(redact_urls(location), [redact_urls(url) for url in urls])
        return found

    def _one(self, location: str) -> Sequence[Shard | str]:
        path = without_query(location)
        if glob.has_magic(path) and not os.path.exists(path):
            return self._pattern(location)
        if os.path.isdir(path):
            return self._folder(location)
        if is_shard_name(path):
            return [location]
        if path.endswith(".json"):
            shards = manifest.read(location, self.storage)
            if shards is None:
                raise UserError(f"{location} is missing, or is not a dist-ssl manifest.")
            return shards
        if is_shard_name(path, tables.EXTENSIONS):
            return self._table(location)
        if self._takes(location) and (is_url(path) or os.path.exists(path)):
            return self._named(location, [location])
        if not is_url(path):
            other = "is not a folder, image, shard, manifest, or CSV, JSON Lines or Parquet table"
            raise UserError(f"{location} {other if os.path.exists(path) else 'does not exist'}.")
        return self._folder(location)

    def _pattern(self, location: str) -> Sequence[Shard | str]:
        if is_url(location):
            matches = self.storage.glob(location, strict=self.strict)
        else:
            matches = sorted(glob.glob(location, recursive=True))
        if urls := _shard_files(matches):
            return urls
        if found := [match for match in matches if is_shard_name(match, tables.EXTENSIONS)]:
            return [shard for table in found for shard in self._table(table)]
        if files := list(filter(self._takes, matches)):
            return self._named(location, files)
        raise UserError(
            f"The pattern {location} matches no .tar, .tar.gz, .tgz, .parquet, .csv or image file."
        )

    def _takes(self, location: str) -> bool:
        """From a server, only scenes and volumes are worth a request each."""
        path = without_query(location)
        return self.selection.takes_file(path) and (not is_url(path) or is_scene_name(path))

    def _named(self, source: str, files: Sequence[str]) -> list[Shard]:
        images = named_files.listed(source, files, self.selection, self.storage)
        if self.one_split:
            splits.check_folder(images)
        return self._in_place(source, images)

    def _table(self, table: str) -> list[Shard]:
        if is_url(table):
            raise UserError(
                f"{table}: a table of paths and its images must be local. Download them, or "
                "serve the shards that `dist-ssl pack` makes of them."
            )
        return self._in_place(table, tables.read(table, self.selection, self.label_field))

    def _folder(self, location: str) -> Sequence[Shard | str]:
        folder = without_query(location).rstrip("/")
        query = query_of(location)
        _refuse_unfinished(folder)
        listed = manifest.read(f"{folder}/{manifest.NAME}{query}", self.storage) or []
        if listed and is_http(folder):
            return listed
        if is_url(folder):
            names = self.storage.glob(f"{folder}/*{query}")
        else:
            names = sorted(glob.glob(f"{glob.escape(folder)}/*"))
        known = {shard.url for shard in listed}
        others = [url for url in _shard_files([*known, *names]) if url not in known]
        if others and not listed and not is_url(folder):
            others = self._among_images(folder, others)
        if listed or others:
            return [*listed, *others]
        if is_url(folder):
            # A web server's pages may link to each other without end.
            files = names if is_http(folder) else self.storage.glob(f"{folder}/**")
            if (scenes := list(filter(self._takes, files))) and not _shard_files(files):
                return self._named(location, scenes)
            raise UserError(f"{location} holds no shards. Name them with a pattern or a manifest.")
        images = folder_of_images(folder, self.selection, self.label_field, self.one_split)
        return self._in_place(folder, images)

    def _among_images(self, folder: str, shards: list[str]) -> list[str]:
        """Parquet files among images describe them, and are not the data."""
        if is_shard_name(shards[0], PARQUET):
            return [] if _is_folder_of_images(folder, shards[0], self.selection) else shards
        if holds_photos(folder, _STRAY_PHOTOS):
            raise UserError(
                f"{folder} holds both shards and images. For the shards, give a pattern such as "
                f"'{folder}/*.tar'; for the images, move {shards[0]} and its like away."
            )
        return shards

    def _in_place(self, url: str, images: ImageFolder) -> list[Shard]:
        query = query_of(url)
        images = cut(images, self.selection, self._tiling, self.storage, query)
        images = self.folders[url] = images.in_groups() if self.selection.groups else images
        digest, content = images.digests()
        return [
            Shard(url, "", len(images), digest=digest, selection=self.selection, content=content)
        ]


def folder_of_images(
    folder: str, selection: Selection, label_field: str | None, one_split: bool
) -> ImageFolder:
    images = tables.read_folder(folder, selection, label_field)
    unread = sum(images.others.get(ending, 0) for ending in _IMAGES_THAT_ARE_NOT_READ)
    if not len(images) or (unread > len(images) and not selection.is_former):
        holds = (
            f"only {counted(len(images), 'image')}" if len(images) else "no shards and no images"
        )
        if any(ending in images.others for ending in (*TARS, *PARQUET)):
            way_out = (
                f"For shards in sub-folders, give a pattern such as '{folder}/**/*.tar' or "
                f"'{folder}/**/train*.parquet'."
            )
        else:
            way_out = (
                "Images are read from JPEG, PNG, TIFF, DICOM, NIfTI and some other files: "
                "convert yours, or list the ones to use in a CSV file."
            )
        others = f", beside {images.other_files()}, which are not read" if images.others else ""
        raise UserError(f"{folder} holds {holds}{others}. {way_out}")
    if one_split:
        splits.check_folder(images)
    return images


def _is_folder_of_images(folder: str, table: str, selection: Selection) -> bool:
    from dist_ssl.data.catalogue import parquet  # Late, since pyarrow is slow to import.

    if holds_photos(folder, 0 if selection.plain_folders else _STRAY_PHOTOS):
        return True
    return parquet.lacks_images(table) and bool(list_files(folder, selection)[0])


def _shard_files(names: Sequence[str]) -> list[str]:
    """img2dataset leaves a Parquet file of captions beside each tar."""
    tars = [name for name in names if is_shard_name(name, TARS)]
    return tars or [name for name in names if is_shard_name(name, PARQUET)]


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


def _refuse_unfinished(folder: str, storage: Storage | None = None) -> None:
    """A bucket is asked only through `storage`. Its shards may be for us though no listing is."""
    mark, is_marked = os.path.join(folder, manifest.UNFINISHED), False
    with suppress(UserError):
        is_marked = bool(storage.glob(f"{mark}/*")) if storage else os.path.isdir(mark)
    if is_marked:
        raise UserError(f"Packing {folder} has not finished. Wait for it, or run pack again.")


def _refuse_repeats(shards: list[Shard]) -> None:
    seen = set()
    for shard in shards:
        if shard.url in seen:
            raise UserError(f"{shard.location} is listed twice. List each shard once.")
        seen.add(shard.url)
