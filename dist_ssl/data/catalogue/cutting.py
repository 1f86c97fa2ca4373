"""Lists the tiles and slices of a folder's files. The list is kept in the user's cache."""

import hashlib
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue.cut_folder import CutFolder, Cuts
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.pieces import MOST_PIECES, File, Kind, Raster, Tiling
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.catalogue.survey import FileSurvey, of_stack, survey
from dist_ssl.data.decoding import dicom_series
from dist_ssl.data.decoding.images import may_hold_several
from dist_ssl.errors import UserError
from dist_ssl.storage import user_cache
from dist_ssl.storage.remote import Storage

# A raster, the rows of its files, and which of its cells are blank.
_Entry = tuple[Raster | None, list[int], np.ndarray | None]


def cut(
    images: ImageFolder, selection: Selection, tiling: Tiling, storage: Storage, query: str = ""
) -> ImageFolder:
    """`images` itself, if each of its files is one sample that stands alone."""
    if not selection.cuts_files:
        if tiling.side:
            raise UserError(
                "data.tile cannot be set for work that an earlier version began. Start it afresh."
            )
        return images
    is_remote = is_url(images.root)
    rows = list(range(len(images.files)))
    if not (tiling.side or is_remote):
        rows = [row for row in rows if may_hold_several(images.paths[row])]
    if not rows:
        return images
    listed = hashlib.sha256(images.paths.text.tobytes() + images.files[:, :2].tobytes())
    key = ("cuts", images.root, listed.hexdigest(), tiling)
    if known := user_cache.recall(*key):
        cuts = _from_bytes(known)
    else:
        files = [File.of(images.image(row), query) for row in rows]
        found = dict(zip(rows, survey(files, tiling, storage), strict=True))
        _refuse_uncut_scenes(images, found)
        cuts = _numbered(_entries(len(images.files), found, is_remote=is_remote), tiling)
        # A file's date does not change when it is made readable.
        if not any(surveyed.is_unreadable for surveyed in found.values()):
            user_cache.remember(_to_bytes(cuts), *key)
    if not len(cuts.cells):
        raise UserError(
            f"All {cuts.cell_starts[-1]:,} tiles of the scenes in {images.root} are blank: they "
            "have no data, or show bare glass. To use them anyway, set data.keep_blank=true."
        )
    own = {field.name: getattr(images, field.name) for field in fields(images)}
    folder = CutFolder(**own, cuts=cuts, tiling=tiling, query=query)
    if folder.is_cut or is_remote:
        return folder
    # Such as X-rays: only a held-out set needs to know which are of one series.
    groups = [raster.group for raster in cuts.rasters if raster]
    return folder if len(set(groups)) < len(groups) and not selection.groups else images


def _refuse_uncut_scenes(images: ImageFolder, found: dict[int, FileSurvey]) -> None:
    """Among many others, a few such files are only bad images."""
    rows = [row for row in found if found[row].too_large]
    if rows and 2 * len(rows) >= len(images.files):
        raise UserError(
            f"{os.path.join(images.root, images.paths[rows[0]])} is {found[rows[0]].too_large}. To "
            "take each of its tiles as a sample, set data.tile to their side, such as 256."
        )


def _entries(count: int, found: dict[int, FileSurvey], *, is_remote: bool) -> list[_Entry]:
    """In the order of their first files."""
    series: dict[tuple, list[int]] = defaultdict(list)
    for row, surveyed in found.items():
        if (header := surveyed.header) and header.series and header.is_slice:
            # A scout, or a second direction of slices, is a volume of its own.
            direction = tuple(round(cosine, 2) for cosine in header.axes)
            series[header.series, header.size, direction].append(row)
    entries: dict[int, _Entry] = {}
    taken = set()
    for rows in series.values():
        if len(rows) > 1 and (first := found[rows[0]].raster):
            stack = dicom_series.arrange([header for row in rows if (header := found[row].header)])
            ordered = [rows[place] for place in stack.order]
            entries[rows[0]] = of_stack(Kind.SERIES, stack, first.group), ordered, None
            taken.update(rows)
    for row in set(range(count)) - taken:
        surveyed = found.get(row, FileSurvey())
        # Only pieces are read from a server, so there a whole image is one too.
        whole = Raster(Kind.IMAGE, (0, 0), group=row) if is_remote else None
        entries[row] = surveyed.raster or whole, [row], surveyed.blank
    return [entries[row] for row in sorted(entries)]


def _numbered(entries: list[_Entry], tiling: Tiling) -> Cuts:
    rasters, rows, blanks = zip(*entries, strict=True)
    counts = [math.prod(raster.grid(tiling)) if raster else 1 for raster in rasters]
    if sum(counts) > MOST_PIECES:
        raise UserError(
            f"The data has {sum(counts):,} tiles, and the limit is {MOST_PIECES:,} for one source. "
            "Raise data.tile, data.tile_stride or data.tile_level."
        )
    cell_starts = _starts(counts)
    is_kept = np.ones(cell_starts[-1], bool)
    for start, blank in zip(cell_starts.tolist(), blanks, strict=False):
        if blank is not None:
            is_kept[start : start + blank.size] = ~blank.ravel()
    file_rows = np.array([row for own in rows for row in own], np.int64)
    file_starts = _starts(map(len, rows))
    return Cuts(list(rasters), file_rows, file_starts, cell_starts, np.flatnonzero(is_kept))


def _starts(counts: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *counts], dtype=np.int64)


def _to_bytes(cuts: Cuts) -> bytes:
    file = io.BytesIO()
    np.savez(file, np.frombuffer(json.dumps(cuts.rasters).encode(), np.uint8), *cuts[1:])
    return file.getvalue()


def _from_bytes(content: bytes) -> Cuts:
    text, *numbers = np.load(io.BytesIO(content), allow_pickle=False).values()
    rasters = [saved and Raster.from_json(saved) for saved in json.loads(text.tobytes())]
    return Cuts(rasters, *numbers)
