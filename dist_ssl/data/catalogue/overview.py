"""How a data set was read, in a line for each source."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from dist_ssl.console import counted
from dist_ssl.data.catalogue.cut_folder import CutFolder
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.selection import some
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.catalogue.splits import split_of, splits_among
from dist_ssl.redaction import redact_urls
from dist_ssl.storage.locations import parent_of

_MOST_LINES = 8


def overview(dataset: Dataset, seen: Collection[Label]) -> list[str]:
    """`seen` are the labels of some samples, since a shard's lie inside it."""
    lines = [_of_folder(redact_urls(url), folder) for url, folder in dataset.folders.items()]
    by_place: dict[str, list[Shard]] = defaultdict(list)
    for shard in dataset.shards:
        if shard.url not in dataset.folders and not shard.skipped:
            by_place[parent_of(shard.location) or shard.location].append(shard)
    lines += [_of_shards(place, shards) for place, shards in by_place.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more places."]
    if by_place and (seen or not dataset.selection.captions):
        classes = sorted({str(label) for label in seen})
        lines.append(f"the classes include {some(classes)}." if seen else "no label was seen.")
    return lines


def _of_folder(url: str, folder: ImageFolder) -> str:
    images = len(folder.files)
    parts = [f"{counted(images, 'image')} in {url}"]
    if isinstance(folder, CutFolder) and folder.is_cut:
        parts = of_pieces(url, folder)
    elif len(folder) < images:
        parts.append(f"{len(folder):,} groups")
    tops = {path.partition("/")[0] for path in folder.folders} - {""}
    if splits := splits_among(tops) or _splits([url.rpartition("/")[2]]):
        parts.append(f"split {some(splits)}")
    origin = f"the column {folder.label_column}" if folder.label_column else "sub-folders"
    if folder.classes:
        names = some([str(label) for label in folder.classes])
        parts.append(f"{counted(len(folder.classes), 'class', 'classes')} from {origin} ({names})")
    unlabelled = int((folder.files[:, 2] < 0).sum())
    if unlabelled and (folder.classes or (folder.texts is None and folder.masks is None)):
        parts.append(f"{unlabelled:,} with no label" if folder.classes else "no labels")
    if count := folder.count_captions():
        parts.append(f"{counted(count, 'caption')} from {folder.text_origin}")
    if folder.masks is not None:
        parts.append(counted(folder.count_masks(), "mask"))
    if folder.others:
        parts.append(f"passed over {folder.other_files()}")
    return "; ".join(parts) + "."


def of_pieces(url: str, folder: CutFolder) -> list[str]:
    rasters, tiling = folder.cuts.rasters, folder.tiling
    files = f"{counted(len(folder.files), 'file')} in {url}"
    if tiling.side:
        level = f" at level {tiling.level}" if tiling.level else ""
        parts = [f"{counted(len(folder), 'tile')} of {tiling.side} px{level} from {files}"]
        if not tiling.keeps_blank:
            parts.append(f"left out {folder.blank_tiles:,} blank tiles (no data, or bare glass)")
        return parts
    volumes = [raster.slices for raster in rasters if raster and raster.slices]
    parts = [f"{sum(volumes):,} slices of {counted(len(volumes), 'volume')} from {files}"]
    if len(volumes) < len(rasters):
        parts.append(f"{len(rasters) - len(volumes):,} single images")
    return parts


def _of_shards(place: str, shards: Sequence[Shard]) -> str:
    samples = sum(shard.count or 0 for shard in shards)
    text = f"{counted(samples, 'sample')} in {counted(len(shards), 'shard')} in {place}"
    splits = _splits([shard.location.rpartition("/")[2] for shard in shards])
    if splits := splits or _splits([place.rpartition("/")[2]]):
        text += f"; split {some(splits)}"
    if members := shards[0].selection.members:
        text += f"; members {some(members)}"
    return text + "."


def _splits(names: Sequence[str]) -> list[str]:
    return sorted(filter(None, set(map(split_of, names))))
