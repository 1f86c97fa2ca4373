"""A Parquet file with the images inside, unpacked so that one image costs one read.

Parquet itself gives out nothing smaller than a page, and finds a page only from the start of its
row group.
"""

import hashlib
import json
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import compress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_ssl.data.catalogue import captions, columns
from dist_ssl.data.catalogue.captions import Captions
from dist_ssl.data.catalogue.labels import of_value
from dist_ssl.data.catalogue.masks import is_mask_member
from dist_ssl.data.catalogue.selection import ALL, Selection, Unfit, some
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.catalogue.tars import IMAGE, JSON, LABEL, MASK, ShardIndex
from dist_ssl.data.decoding.images import MOST_BYTES
from dist_ssl.storage import local
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import PartialCopy

_BYTES_AT_ONCE = 2**22
_USE_CSV = "Save a table of paths as CSV."
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_as_json = lru_cache(4096)(json.dumps)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def unpack(source: BinaryIO, copy: PartialCopy, shard: Shard) -> ShardIndex:
    """Write the images, and for each the label, JSON, text and mask that `pack` would give it."""
    with _faults():
        file = pq.ParquetFile(
            source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
    schema, rows = file.schema_arrow, file.metadata.num_rows
    mask = _mask_column(schema, shard.selection)
    images = _image_columns(schema, shard, mask)
    label, path = _label_column(schema, shard.label_field), _path_column(schema)
    meaning = cache(_Labels(schema, label).meaning)
    spans: list[np.ndarray] = [np.empty((0, 3, 3), np.int64)]
    mask_spans = [np.empty((0, 3), np.int64)]
    keys: list[str] = []
    groups: list[Any] = []
    first, text_field = 0, shard.selection.text_field
    texts = captions.fields_among(schema.names, text_field) if shard.selection.captions else []
    captioned = _Captioned()
    for batch in _batches(file, [*images, *texts, *filter(None, (label, path, mask))]):
        nothing = [None] * len(batch)
        cells = batch.select(texts).to_pylist() if texts else nothing
        labels = list(map(meaning, batch[label].to_pylist() if label else nothing))
        for name in images:
            contents, paths = _contents(batch[name])
            paths = batch[path].to_pylist() if path else paths or nothing
            # With several columns, a row need not fill them all.
            kept = [
                n for n, content in enumerate(contents) if content is not None or len(images) == 1
            ]
            if (
                first == 0
                and all(content is None for content in contents)
                and any(paths)
                and not path
            ):
                raise Unfit(f"has only paths in its column {name}, and no images. {_USE_CSV}")
            if texts:
                kept = [
                    n
                    for n in kept
                    if captioned.add(
                        contents[n], labels[n], captions.of_record(cells[n], text_field)
                    )
                ]
            spans.append(_write(copy, [(contents[n], *labels[n], paths[n]) for n in kept]))
            if mask:
                masks = _contents(batch[mask])[0]
                mask_spans.append(_append(copy, [masks[n] or b"" for n in kept]))
            keys += [f"{first + n}.{name}" if len(images) > 1 else str(first + n) for n in kept]
            if shard.selection.groups:
                by_row = len(images) > 1
                groups += [
                    first + n if by_row or labels[n] == (None, None) else labels[n] for n in kept
                ]
        first += len(batch)
    if first != rows:
        raise FileFault(f"is damaged: it holds {first:,} rows where it says {rows:,}")
    table = np.concatenate(spans)
    if shard.selection.captions or mask:
        lines = captioned.lines() if texts else [b""] * len(table)
        table = np.concatenate([table, _append(copy, lines)[:, None]], axis=1)
    if mask:
        table = np.concatenate([table, np.concatenate(mask_spans)[:, None]], axis=1)
    if len(images) > 1:
        # Row by row, however the file was cut into batches.
        order = np.argsort([int(key.partition(".")[0]) for key in keys], kind="stable")
        keys, table = [keys[n] for n in order], table[order]
        groups = [groups[n] for n in order] if groups else []
    digested = [IMAGE, LABEL, JSON] if shard.digests_labels else [IMAGE]
    if mask and not shard.selection.members:  # As in a tar.
        digested.append(MASK)
    members = [name.lower() for name in images if name.lower() in shard.selection.members]
    return ShardIndex.of(keys, table, copy.length, groups, digested, members)


def records(path: str) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """The rows of a table of paths, numbered from 1, with classes by name where it has names."""
    with local.open_file(path) as source:
        with _faults():
            file = pq.ParquetFile(source)
        schema = file.schema_arrow
        names = [field.name for field in schema if not _holds_bytes(field.type)]
        classes = {name: _Labels(schema, name).names for name in names}
        rows = (row for batch in _batches(file, names) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            named = {
                name: known.get(row[name], row[name]) for name, known in classes.items() if known
            }
            yield number, row | named


def lacks_images(path: str) -> bool:
    """False too if the file cannot be read, which is reported when it is indexed."""
    with suppress(FileFault), _faults(), local.open_file(path) as file:
        return not any(map(_holds_bytes, pq.read_schema(file).types))
    return False


def _mask_column(schema: pa.Schema, selection: Selection) -> str | None:
    found = [field.name for field in schema if _holds_bytes(field.type)]
    if len(found) < 2 or selection.members == ALL:
        return None
    free = (name for name in found if name.lower() not in selection.members)
    return next((name for name in free if is_mask_member(name, selection.mask_field)), None)


def _image_columns(schema: pa.Schema, shard: Shard, mask: str | None) -> list[str]:
    found = [field.name for field in schema if _holds_bytes(field.type) and field.name != mask]
    if not found:
        raise Unfit(f"has no column of image bytes among {some(schema.names)}. {_USE_CSV}")
    members = shard.selection.members
    chosen = [name for name in found if name.lower() in members]
    if not chosen and len(found) > 1 and members != ALL:
        raise Unfit(
            f"has several columns of images: {some(found)}. Say which to use, as with "
            f"data.member={found[0]}, or take each as an image with data.member=all. If one has "
            f"the masks, name it, as with data.mask_field={found[-1]}."
        )
    if shard.selection.groups and len(chosen or found) == 1 and not shard.is_alone:
        raise Unfit(
            "has one image to a row, and the rows of a label may lie in other files too. For "
            "data.pairs, bring them together with `dist-ssl pack --groups`."
        )
    return chosen or found


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and field.type in _BINARY for field in kind)
    return kind in _BINARY


def _path_column(schema: pa.Schema) -> str | None:
    texts = [field.name for field in schema if field.type in _TEXT]
    return None if (place := columns.find(texts, columns.PATHS)) is None else texts[place]


def _label_column(schema: pa.Schema, label_field: str | None) -> str | None:
    if (place := columns.find_label(schema.names, label_field)) is None:
        return None
    field = schema.field(place)
    if not (pa.types.is_nested(field.type) or field.type in _BINARY):
        return field.name
    if label_field:
        raise Unfit(f"has {field.type} in {field.name}. eval.label_field takes numbers or names.")
    return None


class _Labels:
    """The hub keeps the names of a column's class numbers in the file's metadata."""

    def __init__(self, schema: pa.Schema, column: str | None) -> None:
        self.names: dict[int, str] = {}
        with suppress(KeyError, TypeError, ValueError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            self.names = dict(enumerate(map(str, features[column]["names"])))

    def meaning(self, cell: Any) -> tuple[int | None, str | None]:
        """The class's number and its name."""
        label = of_value(cell)
        return (label, self.names.get(label)) if isinstance(label, int) else (None, label)


class _Captioned:
    """Rows with the same image and label are one sample, with all their captions."""

    def __init__(self) -> None:
        self._by_image: dict[Any, list[Captions]] = {}

    def add(self, image: bytes | None, label: Any, texts: Captions) -> bool:
        """Return whether the row begins a sample."""
        same = self._by_image.setdefault((hashlib.sha256(image or b"").digest(), label), [])
        same.append(texts)
        return len(same) == 1

    def lines(self) -> list[bytes]:
        samples = map(captions.joined, self._by_image.values())
        return [captions.as_lines(texts).encode() for texts in samples]


def _batches(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    with _faults():
        facts = file.metadata
        size = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
        rows = min(1024, max(1, _BYTES_AT_ONCE * facts.num_rows // max(1, size)))
        # One reader for all groups would hold on to what it has read.
        for group in range(facts.num_row_groups):
            yield from file.iter_batches(
                rows, [group], list(dict.fromkeys(names)), use_threads=False
            )


def _contents(column: pa.Array) -> tuple[list[bytes | None], list[Any]]:
    """Each row's image, and its path if the column has those."""
    if not pa.types.is_struct(column.type):
        return _cells(column), []
    fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    has_paths = "path" in fields and fields["path"].type in _TEXT
    return _cells(fields["bytes"]), fields["path"].to_pylist() if has_paths else []


def _cells(column: pa.Array) -> list[Any]:
    """Large ones are not copied."""
    return (
        column.to_pylist() if column.nbytes <= MOST_BYTES else [cell.as_buffer() for cell in column]
    )


def _write(copy: PartialCopy, rows: list[tuple[Any, ...]]) -> np.ndarray:
    """Of image, class number, class name and path. Return their spans."""
    pieces = []
    for image, number, name, path in rows:
        # Several times quicker than to dump a dict.
        fields = f'{{"path": {json.dumps(path)}, "class_name": {_as_json(name)}}}'.encode()
        pieces += [image or b"", b"" if number is None else b"%d" % number, fields]
    return _append(copy, pieces).reshape(-1, 3, 3)


def _append(copy: PartialCopy, pieces: list[bytes]) -> np.ndarray:
    """Return their spans, `(pieces, 3)`."""
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    checksums = np.fromiter(map(zlib.crc32, pieces), np.int64, len(pieces))
    # A cell that is past the limit for an image is never read again: its size makes it a bad one.
    kept = np.where(sizes > MOST_BYTES, 0, sizes)
    spans = np.stack([copy.length + kept.cumsum() - kept, sizes, checksums], axis=1)
    copy.write(b"".join(compress(pieces, kept)))
    return spans


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = " ".join(str(error).split())[:200]
        raise FileFault(f"is cut short, damaged or not a Parquet file ({reason})") from None
