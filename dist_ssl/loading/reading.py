"""Samples to pixels and descriptions: the work of one loader process."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dist_ssl.catalogue import tars
from dist_ssl.catalogue.dataset import Sample, TarSample
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.catalogue.shards import shard_error
from dist_ssl.decoding.images import BadImage, Photo
from dist_ssl.errors import UserError
from dist_ssl.storage.locations import ShardFault
from dist_ssl.views.geometry import Cutter


class About(NamedTuple):
    """All but `key` and `fault` are read only on request."""

    key: str
    path: str | None = None
    label: int | None = None
    class_name: str | None = None
    # The sample's name and why it cannot be used.
    fault: str | None = None


@dataclass
class Reader:
    store: ShardStore
    cutter: Cutter
    describe: bool = False
    label_field: str | None = None

    def read(
        self, samples: Sequence[Sample], seeds: np.ndarray, pixels: Sequence[np.ndarray]
    ) -> list[About]:
        """Write each sample's views into `pixels`, one `(N, S, S, 3)` uint8 array for each view."""
        draws = self.cutter.draws(seeds)
        abouts = [About("")] * len(samples)
        flat = [array.reshape(-1).data for array in pixels]

        def decode(place: int, about: About, content: Callable[[], bytes]) -> None:
            self.store.storage.beat()
            abouts[place] = about
            try:
                views = self.cutter.cut(Photo(content()), draws[place])
            except BadImage as reason:
                abouts[place] = about._replace(fault=f"{_name(samples[place], about)}: {reason}")
                return
            for target, view in zip(flat, views, strict=True):
                raw = view.tobytes("raw", "RGB")
                target[place * len(raw) : (place + 1) * len(raw)] = raw

        by_shard: dict[str, list[tuple[int, TarSample]]] = defaultdict(list)
        for place, it in enumerate(samples):
            if isinstance(it, TarSample):
                by_shard[it.shard.url].append((place, it))
            else:
                decode(place, About(it.key, it.path, it.label, it.class_name), it.read)
        # Workers begin at different shards, and so share the work of fetching and indexing.
        groups = list(by_shard.values())
        first = os.getpid() % max(1, len(groups))
        for group in groups[first:] + groups[:first]:
            shard = group[0][1].shard
            try:
                with self.store.open(shard) as (descriptor, table):
                    for place, it in group:
                        about = self._about(it, descriptor, table)
                        decode(place, about, partial(table.read_image, descriptor, it.row))
            except ShardFault as fault:
                raise shard_error([(shard, str(fault))], self.store.settings.skip_shards) from None
        return abouts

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


def _name(sample: Sample, about: About) -> str:
    if isinstance(sample, TarSample):
        return f"{about.path or about.key} in {sample.shard.name}"
    return os.path.join(sample.root, sample.path)
