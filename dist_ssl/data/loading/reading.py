"""Samples to pixels and descriptions: the work of one loader process."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue import captions, labels, tars
from dist_ssl.data.catalogue.dataset import Sample, TarSample
from dist_ssl.data.catalogue.file_samples import FileGroup, FileSample
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.pieces import Neighbours, Piece, Place
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.decoding.given import open_given
from dist_ssl.data.decoding.images import BadImage, OtherFormat, Photo, no_memory_for
from dist_ssl.data.decoding.masks import Mask, read_mask
from dist_ssl.data.decoding.stored import Levels
from dist_ssl.data.loading.own_data import OwnSample, get_item, own_mask, plain_label
from dist_ssl.data.views.geometry import CentreCrop, Cutter, NoViews, RandomCrops
from dist_ssl.data.views.masks import MaskCutter
from dist_ssl.data.views.user_code import kept_generators
from dist_ssl.errors import UserError
from dist_ssl.randomness import Purpose, mix, uniforms

_REQUESTS_AT_ONCE = 16


class Metadata(NamedTuple):
    """All but `key` and `fault` are read only on request."""

    key: str
    path: str | None = None
    label: int | None = None
    class_name: str | None = None
    # The sample's name and why it cannot be used.
    fault: str | None = None
    # Of a run that version 0.2.0 began, in which the names `01` and `1` are one class.
    is_former: bool = False
    # All of the sample's, sorted.
    captions: tuple[str, ...] = ()
    # What a `MaskCutter` makes of its mask. None if it has none.
    mask: Any = None
    # The image's own width and height, if it was cut for evaluation.
    size: tuple[int, int] | None = None
    # Of a tile or a slice.
    place: Place | None = None

    @property
    def meaning(self) -> labels.Label | None:
        return self.label if self.class_name is None else self.class_name


# An image's description, a way to open it that takes `Photo`'s `former`, and one to open its mask.
_Image = tuple[Metadata, Callable[[bool], Photo], Callable[[], Mask | None]]
# Takes a sample's place in the block, and its image or its pair of them.
_Cut = Callable[[int, list[_Image]], None]


@dataclass
class Reader:
    store: ShardStore
    cutter: Cutter
    describe: bool = False
    label_field: str | None = None
    # A user's own data set, if the samples are its.
    items: Any = None
    # As `Selection.is_former`.
    former_labels: bool = False
    # For a data set that was opened with captions. A sample that has none is then a bad one.
    captions: bool = False

    @cached_property
    def pieces(self) -> PieceReader:
        return PieceReader(self.store)

    def read(
        self, samples: Sequence[Sample], seeds: np.ndarray, pixels: Sequence[np.ndarray]
    ) -> list[Metadata]:
        """Write each sample's views into `pixels`, one `(N, S, S, C)` array for each view."""
        cutter = self.cutter
        if isinstance(cutter, RandomCrops):
            cutter = cutter.resized([view.shape[1] for view in pixels])
        draws, beat = cutter.draws(seeds), self.store.storage.beat
        metadata, former = [Metadata("")] * len(samples), cutter.pixels.is_former

        def cut(place: int, images: list[_Image]) -> None:
            beat()
            metadata[place] = images[0][0]
            for turn, (meta, open_image, open_mask) in enumerate(images):
                # The images of a pair take turns at the views.
                only = range(turn, len(pixels), len(images))
                try:
                    if self.captions and not meta.captions:
                        raise BadImage("its caption is missing, empty, over 1 MB or not UTF-8")
                    source: Any = None if isinstance(cutter, NoViews) else open_image(former)
                    views = cutter.cut(source, draws[place], only)
                    if isinstance(cutter, CentreCrop):
                        metadata[place] = meta = meta._replace(size=source.size)
                    if isinstance(cutter, MaskCutter) and (mask := open_mask()):
                        cut_mask = cutter.cut_mask(mask, source, draws[place])
                        metadata[place] = meta._replace(mask=cut_mask)
                except BadImage as reason:
                    fault = f"{name_of(samples[place], meta)}: {reason}"
                    metadata[place] = meta._replace(fault=fault)
                    return
                except OtherFormat as error:
                    raise UserError(f"{name_of(samples[place], meta)} {error}") from None
                except MemoryError:
                    raise no_memory_for(name_of(samples[place], meta)) from None
                for number, view in zip(only, views, strict=True):
                    pixels[number][place] = view

        seeds_generators = self.items is not None or self.cutter.transform is not None
        with kept_generators() if seeds_generators else nullcontext():
            if self.items is None:
                self._read_stored(samples, seeds[:, 0], cut)
            else:
                self._read_own(samples, seeds[:, 0], cut)
        if self.former_labels and self.describe:
            return [meta._replace(is_former=True) for meta in metadata]
        return metadata

    def _read_own(self, samples: Sequence[Any], seeds: np.ndarray, cut: _Cut) -> None:
        # In evaluation, all samples come with one seed.
        seeds = mix(seeds, Purpose.VIEW, np.array([sample.number for sample in samples], np.int64))
        for place, (sample, seed) in enumerate(zip(samples, seeds.tolist(), strict=True)):
            image, label = get_item(self.items, sample, seed)
            meta = Metadata(str(sample.number))
            if self.captions:
                meta = meta._replace(captions=captions.of_value(label))
            elif self.describe:
                meta = self._with_label(meta, plain_label(label, sample))
            cut(place, [(meta, partial(open_given, image, sample.name), partial(own_mask, label))])

    def _read_stored(self, samples: Sequence[Sample], seeds: np.ndarray, cut: _Cut) -> None:
        draws = uniforms(seeds, Purpose.SAMPLE_ORDER, min(2, len(self.cutter.sizes)) or 1).tolist()
        by_shard: dict[str, list[tuple[int, TarSample]]] = defaultdict(list)
        pieces: dict[int, list[Piece]] = {}
        for place, sample in enumerate(samples):
            if isinstance(sample, Piece):
                pieces[place] = [sample]
            elif isinstance(sample, Neighbours):
                pieces[place] = sample.pick(draws[place])
            elif isinstance(sample, TarSample):
                by_shard[sample.shard.url].append((place, sample))
            elif isinstance(sample, FileGroup):
                cut(
                    place,
                    [_file(sample.image(row)) for row in pick(range(len(sample)), draws[place])],
                )
            else:
                cut(place, [_file(sample)])
        self._read_pieces(pieces, cut)
        # Workers begin at different shards, and so share the work of fetching and indexing.
        groups = list(by_shard.values())
        first = os.getpid() % max(1, len(groups))
        for group in groups[first:] + groups[:first]:
            with self.store.reading(group[0][1].shard) as (descriptor, index):
                for place, sample in group:
                    rows = pick(index.rows(sample.row), draws[place])
                    cut(place, [self._member(sample, row, descriptor, index) for row in rows])

    def _read_pieces(self, pieces: dict[int, list[Piece]], cut: _Cut) -> None:
        """Those on a server are asked for together, since each mostly waits."""
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:

            def image(piece: Piece) -> _Image:
                file, place = piece.file, piece.place
                meta = Metadata(
                    piece.key(place), file.path, file.label, file.class_name, place=place
                )
                meta = meta._replace(captions=file.captions)
                open_mask = partial(self.pieces.mask, piece)
                if is_url(file.root) and not isinstance(self.cutter, NoViews):
                    early = pool.submit(self.pieces.photo, piece, self.cutter.pixels.is_former)
                    return meta, lambda _: early.result(), open_mask
                return meta, partial(self.pieces.photo, piece), open_mask

            waiting: deque[tuple[int, list[_Image]]] = deque()
            for place, own in pieces.items():
                waiting.append((place, list(map(image, own))))
                if len(waiting) > 2 * _REQUESTS_AT_ONCE:
                    cut(*waiting.popleft())
            while waiting:
                cut(*waiting.popleft())

    def _member(
        self, sample: TarSample, row: int, descriptor: int, index: tars.ShardIndex
    ) -> _Image:
        meta = self._about(sample, row, descriptor, index)
        if self.captions:
            text_field = sample.shard.selection.text_field
            meta = meta._replace(captions=index.read_captions(descriptor, row, text_field))

        def open_image(former: bool) -> Photo:
            photo = Photo(index.read_image(descriptor, row), former)
            photo.shared_levels = lambda _: _packed_levels(index.read(descriptor, row, tars.JSON))
            if (tile := self.store.settings.tile) and max(photo.size) > tile:
                raise OtherFormat(
                    f"is larger than data.tile ({tile}), and images in shards are not cut. Give "
                    "data.tile to pack, or set it to null."
                )
            return photo

        return meta, open_image, lambda: _mask(index.read_mask(descriptor, row))

    def _about(
        self, sample: TarSample, row: int, descriptor: int, index: tars.ShardIndex
    ) -> Metadata:
        meta = Metadata(index.keys[row])
        if not self.describe:
            return meta
        try:
            fields = json.loads(index.read(descriptor, row, tars.JSON) or "{}")
            label = (index.read(descriptor, row, tars.LABEL) or b"").decode("utf-8-sig")
        except (ValueError, BadImage) as error:
            return meta._replace(
                fault=f"{name_of(sample, meta)}: its label or JSON is bad ({error})"
            )
        if _is_ours(fields):
            place = Place(**fields["place"]) if "place" in fields else None
            meta = meta._replace(path=fields["path"], class_name=fields["class_name"], place=place)
        value: Any = label.strip() or None
        if value and not self.former_labels:
            value = labels.of_text(value)
        # A Parquet file's column was chosen when it was unpacked.
        if self.label_field and not sample.shard.is_parquet:
            meta, value = (
                meta._replace(class_name=None),
                labels.field_of(fields, self.label_field),
            )
        if isinstance(value, dict | list):
            raise UserError(
                f"The label_field {self.label_field} of {name_of(sample, meta)} must be one "
                "number or name."
            )
        return self._with_label(meta, value)

    def _with_label(self, meta: Metadata, value: Any) -> Metadata:
        label = labels.of_former_value(value) if self.former_labels else labels.of_value(value)
        if isinstance(label, str):
            return meta._replace(label=labels.plain_number(label), class_name=label)
        return meta if label is None else meta._replace(label=label)


def pick(rows: range, draws: list[float]) -> Sequence[int]:
    """For each of one or two draws in [0, 1), another row of a group, as far as they go."""
    if len(rows) == 1:
        return rows
    first = int(draws[0] * len(rows))
    others = [(first + 1 + int(draw * (len(rows) - 1))) % len(rows) for draw in draws[1:]]
    return [rows[place] for place in (first, *others)]


def _file(sample: FileSample) -> _Image:
    meta = Metadata(
        sample.key, sample.path, sample.label, sample.class_name, captions=sample.captions
    )
    return meta, lambda former: Photo(sample.read(), former), lambda: _mask(sample.read_mask())


def _is_ours(fields: Any) -> bool:
    """Whether `pack` wrote this JSON. In other programs', `path` may mean something else."""
    if not isinstance(fields, dict):
        return False
    place = fields.get("place")
    has_place = isinstance(place, dict) and tuple(place) == Place._fields
    optional = {"captions", "place", "levels"} if has_place else {"captions"}
    return fields.keys() - optional == {"path", "class_name"}


def _packed_levels(content: bytes | None) -> Levels | None:
    try:
        fields = json.loads(content or "{}")
    except ValueError:
        return None
    return Levels(**fields["levels"]) if _is_ours(fields) and "levels" in fields else None


def _mask(content: bytes | None) -> Mask | None:
    return None if content is None else read_mask(content)


def name_of(sample: Sample | OwnSample, meta: Metadata) -> str:
    if isinstance(sample, OwnSample):
        return sample.name
    if isinstance(sample, TarSample):
        return f"{meta.path or meta.key} in {sample.shard.name}"
    first = sample.first if isinstance(sample, FileGroup | Neighbours) else sample
    if isinstance(first, Piece):
        where = meta.place.in_words if meta.place else ""
        return os.path.join(first.file.root, meta.path or first.file.path) + where
    return os.path.join(first.root, meta.path or first.path)
