"""Samples to pixels and descriptions: the work of one loader process."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dist_ssl.catalogue import tars
from dist_ssl.catalogue.dataset import Sample, TarSample
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.catalogue.shards import shard_error
from dist_ssl.decoding.given import open_given
from dist_ssl.decoding.images import BadImage, Photo, no_memory_for
from dist_ssl.errors import UserError
from dist_ssl.loading.own_data import OwnSample, get_item, plain_label
from dist_ssl.randomness import Purpose, mix
from dist_ssl.storage.faults import FileFault
from dist_ssl.views.geometry import Cutter, Source
from dist_ssl.views.user_code import kept_generators


class About(NamedTuple):
    """All but `key` and `fault` are read only on request."""

    key: str
    path: str | None = None
    label: int | None = None
    class_name: str | None = None
    # The sample's name and why it cannot be used.
    fault: str | None = None


# Takes a sample's place in the block, its description, and a way to open it.
_Cut = Callable[[int, About, Callable[[], Source]], None]


@dataclass
class Reader:
    store: ShardStore
    cutter: Cutter
    describe: bool = False
    label_field: str | None = None
    # A user's own data set, if the samples are its.
    items: Any = None

    def read(
        self, samples: Sequence[Sample], seeds: np.ndarray, pixels: Sequence[np.ndarray]
    ) -> list[About]:
        """Write each sample's views into `pixels`, one `(N, S, S, 3)` uint8 array for each view."""
        draws, beat = self.cutter.draws(seeds), self.store.storage.beat
        abouts = [About("")] * len(samples)

        def cut(place: int, about: About, source: Callable[[], Source]) -> None:
            beat()
            abouts[place] = about
            try:
                views = self.cutter.cut(source(), draws[place])
            except BadImage as reason:
                abouts[place] = about._replace(fault=f"{_name(samples[place], about)}: {reason}")
                return
            except MemoryError:
                raise no_memory_for(_name(samples[place], about)) from None
            for target, view in zip(pixels, views, strict=True):
                target[place] = view

        seeds_generators = self.items is not None or self.cutter.transform is not None
        with kept_generators() if seeds_generators else nullcontext():
            if self.items is None:
                self._read_stored(samples, cut)
            else:
                self._read_own(samples, seeds[:, 0], cut)
        return abouts

    def _read_own(self, samples: Sequence[Any], seeds: np.ndarray, cut: _Cut) -> None:
        # In evaluation, all samples come with one seed.
        seeds = mix(seeds, Purpose.VIEW, np.array([it.number for it in samples], np.int64))
        for place, (it, seed) in enumerate(zip(samples, seeds.tolist(), strict=True)):
            image, label = get_item(self.items, it, seed)
            about = About(str(it.number))
            if self.describe:
                about = _with_label(about, plain_label(label, it))
            cut(place, about, partial(open_given, image, it.name))

    def _read_stored(self, samples: Sequence[Sample], cut: _Cut) -> None:
        by_shard: dict[str, list[tuple[int, TarSample]]] = defaultdict(list)
        for place, it in enumerate(samples):
            if isinstance(it, TarSample):
                by_shard[it.shard.url].append((place, it))
            else:
                cut(
                    place, About(it.key, it.path, it.label, it.class_name), partial(_photo, it.read)
                )
        # Workers begin at different shards, and so share the work of fetching and indexing.
        groups = list(by_shard.values())
        first = os.getpid() % max(1, len(groups))
        for group in groups[first:] + groups[:first]:
            shard = group[0][1].shard
            try:
                with self.store.open(shard) as (descriptor, table):
                    for place, it in group:
                        about = self._about(it, descriptor, table)
                        cut(place, about, partial(_photo, table.read_image, descriptor, it.row))
            except FileFault as fault:
                raise shard_error([(shard, str(fault))], self.store.settings.skip_shards) from None

    def _about(self, sample: TarSample, descriptor: int, table: tars.Table) -> About:
        about = About(table.keys[sample.row])
        if not self.describe:
            return about
        try:
            fields = json.loads(table.read(descriptor, sample.row, tars.JSON) or "{}")
            label = (table.read(descriptor, sample.row, tars.LABEL) or b"").decode("utf-8-sig")
        except (ValueError, BadImage) as error:
            return about._replace(
                fault=f"{_name(sample, about)}: its label or JSON is bad ({error})"
            )
        # Other programs' JSON may have a `path` that means something else.
        if isinstance(fields, dict) and fields.keys() == {"path", "class_name"}:
            about = about._replace(path=fields["path"], class_name=fields["class_name"])
        value = label.strip() or None
        if self.label_field:
            about, value = about._replace(class_name=None), _field(fields, self.label_field)
        if isinstance(value, dict | list):
            raise UserError(
                f"eval.label_field: {self.label_field} of {_name(sample, about)} must be one "
                "number or name."
            )
        return _with_label(about, value)


def _photo(read: Callable[..., bytes], *where: int) -> Photo:
    return Photo(read(*where))


def _with_label(about: About, value: Any) -> About:
    if value is None:
        return about
    text = str(value).removesuffix(".0")
    if text.removeprefix("-").isdecimal() and len(text) < 19:
        # Data sets mark unlabelled samples with a negative number.
        return about._replace(label=int(text)) if int(text) >= 0 else about
    return about._replace(class_name=str(value))


def _field(fields: Any, name: str) -> Any:
    if isinstance(fields, dict) and name in fields:
        return fields[name]
    for part in name.split("."):
        fields = fields.get(part) if isinstance(fields, dict) else None
    return fields


def _name(sample: Sample | OwnSample, about: About) -> str:
    if isinstance(sample, OwnSample):
        return sample.name
    if isinstance(sample, TarSample):
        return f"{about.path or about.key} in {sample.shard.name}"
    return os.path.join(sample.root, sample.path)
