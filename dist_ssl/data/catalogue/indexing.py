"""Finds a data set's shards and counts the samples of those that come with no count."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue import other_counts
from dist_ssl.data.catalogue.dataset import Dataset, is_named_by, name_shards
from dist_ssl.data.catalogue.selection import AS_RELEASED, Selection
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard, shard_error
from dist_ssl.data.catalogue.sources import Lister
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.distributed.processes.workers import Workers, usable_cores
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of
from dist_ssl.progress import progress
from dist_ssl.storage import user_cache
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.locations import beside

# Less than this is read sooner than a process starts.
_BYTES_WORTH_A_WORKER = 20 * 2**20
# Counts that come with the data say nothing of its captions, so a set up to this size is read.
_BYTES_READ_FOR_CAPTIONS = 4 * 10**9


@dataclass
class Search:
    sources: Sequence[str]
    settings: Data
    # The shards that the work began with, if it goes on from before.
    before: list[Shard] = field(default_factory=list)
    # Name shards by their whole location, to keep them apart from those of `data.train`.
    whole_names: bool = False
    # Read every shard, whatever is known of it.
    thorough: bool = False
    # Under `data.pairs`, a sample is a group, as training needs. Else each image is one.
    groups: bool = False
    # A table's column of labels, if not the usual one. For training, it is `data.label_field`.
    label_field: str | None = None
    # The labels are trained on, so they are part of what the data is.
    digests_labels: bool = False
    # So are a folder's masks. Those of a shard always are.
    digests_masks: bool = False
    # Captions are read, from `settings.text_field` or the usual places.
    captions: bool = False
    # Every shard gets a digest, so that `Dataset.identity` is the same on every launch.
    identifies: bool = False
    # Refuse a source that holds several splits, or masks beside its images.
    one_split: bool = False
    # For the other sets of a run: its training data, whose release's rules they follow.
    like: Dataset | None = None

    def __post_init__(self) -> None:
        if self.groups and not self.label_field:
            self.label_field = self.settings.label_field

    @property
    def selection(self) -> Selection:
        own = Selection.of(self.settings, groups=self.groups, captions=self.captions)
        earlier = self.before if self.like is None else self.like.shards
        begun = earlier[0].selection if earlier else own
        return AS_RELEASED if begun == AS_RELEASED else own._replace(rules=begun.rules)


def open_dataset(search: Search, ranks: Ranks) -> Dataset:
    """A collective. The first rank lists, and all ranks share the reading."""
    dataset, unread = ranks.on_first(lambda: _list(search))
    if unread:
        own = {number: dataset.shards[number] for number in unread[ranks.rank :: ranks.size]}
        cores = max(1, usable_cores() // ranks.local_size)
        parts = ranks.gather(ranks.on_each(lambda: _read_all(own, search, cores)))
        outcomes = sorted(item for part in parts for item in part.items())
        ranks.on_each(lambda: _take_in(dataset, outcomes, search, remember=ranks.rank == 0))
    return dataset


def _take_in(
    dataset: Dataset, outcomes: list[tuple[int, Shard | str]], search: Search, *, remember: bool
) -> None:
    faults = []
    for number, outcome in outcomes:
        if isinstance(outcome, str):
            faults.append((dataset.shards[number], outcome))
            continue
        listed, dataset.shards[number] = dataset.shards[number], outcome
        if remember and listed.count_is_unverified and listed.count != outcome.count:
            other_counts.remember_as_wrong(listed)
        # Other nodes may not share this one's cache folder.
        if remember and _recall(outcome) is None:
            _remember(outcome)
    _refuse_unless_skipped(faults, search)


def _refuse_unless_skipped(faults: list[tuple[Shard, str]], search: Search) -> None:
    if lasting := [(shard, fault) for shard, fault in faults if not shard.skipped]:
        raise shard_error(lasting, search.settings.skip_shards)
    for shard, _ in faults:
        shard.count = 0


def _list(search: Search) -> tuple[Dataset, list[int]]:
    """The data set, and the numbers of the shards that must be read before it can be used."""
    store = ShardStore(search.settings)
    # Work that goes on is held against its record, and may have begun without a forbidden folder.
    selection = search.selection
    one_split = search.one_split and not (search.before or selection.is_former)
    lister = Lister(store.storage, selection, search.label_field, not search.before, one_split)
    shards, folders = lister.shards(search.sources), lister.folders
    if not shards:
        raise UserError(f"{', '.join(search.sources)} lists no shards.")
    name_shards(shards)
    shards = _restore_lost(shards, search.before)
    skipped = set(search.settings.skip_shards)
    before = dict(enumerate(search.before)) if len(search.before) == len(shards) else {}
    tars = []
    for number, shard in enumerate(shards):
        shard.name = shard.location if search.whole_names else shard.name
        shard.skipped = is_named_by(shard, skipped)
        if shard.url not in folders:
            shard.select(selection.over(before.get(number, shard).selection))
            if shard.is_parquet:
                shard.label_field, shard.digests_labels = search.label_field, search.digests_labels
                # A manifest's leaves the labels out.
                shard.digest = None if search.digests_labels else shard.digest
                shard.is_alone = len(shards) == 1 or not selection.groups
        elif search.digests_labels:
            shard.digest = digest_of([shard.digest, folders[shard.url].digest_of_labels()])
        if search.digests_masks and shard.url in folders:
            shard.digest = folders[shard.url].digest_with_masks(shard.digest)
        if shard.skipped and before:
            # Its places in the order must stay, whatever has become of the file.
            shard.count, shard.digest = before[number].count, before[number].digest
        elif shard.url not in folders and not (shard.skipped and shard.count is not None):
            _drop_doubted_count(shard, before.get(number))
            tars.append((shard, before.get(number)))
    look = partial(_look_at, store=store)
    if any(is_url(shard.url) and shard.count is None for shard, _ in tars):
        with ThreadPoolExecutor(32) as pool:
            found = list(pool.map(look, tars))
    else:
        found = list(map(look, tars))
    _refuse_unless_skipped(
        [(shard, fault) for (shard, _), fault in zip(tars, found, strict=True) if fault], search
    )
    live = [n for n, shard in enumerate(shards) if not shard.skipped and shard.url not in folders]
    unread = {n for n, shard in enumerate(shards) if shard.count is None}
    # One shard's content tells this data set from others with the same counts.
    first = next((n for n in live if shards[n].count != 0), None)
    if first is not None and not shards[first].digest:
        unread.add(first)
    if search.identifies:
        unread.update(n for n in live if not shards[n].digest)
    if selection.captions and first is not None:
        size = sum(shards[n].size or math.inf for n in live)
        wanted = live if search.identifies or size <= _BYTES_READ_FOR_CAPTIONS else [first]
        unread.update(n for n in wanted if not shards[n].content)
    return Dataset(shards, folders), sorted(unread.union(live) if search.thorough else unread)


def _drop_doubted_count(shard: Shard, then: Shard | None) -> None:
    """Work that goes on keeps the counts that it began with, right or wrong."""
    if shard.count_is_unverified and (
        shard.count != then.count if then else other_counts.is_known_as_wrong(shard)
    ):
        shard.count, shard.count_is_unverified = None, False


def _restore_lost(shards: list[Shard], before: list[Shard]) -> list[Shard]:
    """Put back the recorded shards that a folder or glob no longer lists."""
    if len(shards) >= len(before):
        return shards
    by_location = {shard.location: shard for shard in shards}
    if by_location.keys() <= {shard.url for shard in before}:
        return [replace(by_location.get(then.url, then), name=then.name) for then in before]
    by_name = {shard.name: shard for shard in shards}
    if by_name.keys() <= {shard.name for shard in before}:
        return [
            by_name.get(then.name) or replace(then, url=beside(shards[0].url, then.name))
            for then in before
        ]
    return shards


def _look_at(pair: tuple[Shard, Shard | None], store: ShardStore) -> str | None:
    """Fill in what can be known without reading the shard. Return its fault, if one shows."""
    shard, then = pair
    same_place = then is not None and then.url == shard.location
    costs_nothing = not is_url(shard.url) or (
        shard.digest is None and store.storage.is_listed(shard.url)
    )
    if costs_nothing or (shard.count is None and not same_place):
        try:
            size, stamp = store.size_and_stamp(shard.url)
        except FileFault as fault:
            return str(fault)
        if shard.size not in (None, size) and not shard.is_compressed:
            return f"has {size:,} bytes where {shard.size:,} were recorded"
        shard.size, shard.stamp = size, stamp
    if shard.digest is None and shard.stamp and (known := _recall(shard)):
        if shard.count in (None, known[0]):
            shard.count, shard.unpacked_size, shard.digest, shard.content = known
    elif shard.digest is None and then and same_place and _agree(shard.size, then.size):
        # A resume needs no second pass: the shard is held against the record when it is read.
        shard.count, shard.size, shard.digest = then.count, shard.size or then.size, then.digest
        shard.unpacked_size, shard.stamp = then.unpacked_size, shard.stamp or then.stamp
    return None


def _agree(size: int | None, recorded: int | None) -> bool:
    return size is None or recorded is None or size == recorded


def _recall(shard: Shard) -> list | None:
    known = user_cache.recall("summary", shard.url, shard.stamp, shard.rules)
    return json.loads(known) if known else None


def _remember(shard: Shard) -> None:
    summary = json.dumps([shard.count, shard.unpacked_size, shard.digest, shard.content])
    user_cache.remember(summary.encode(), "summary", shard.url, shard.stamp, shard.rules)


def _read_all(shards: dict[int, Shard], search: Search, cores: int) -> dict[int, Shard | str]:
    total_bytes = sum(shard.size or 0 for shard in shards.values())
    count = min(cores, len(shards), total_bytes // _BYTES_WORTH_A_WORKER)
    read = partial(_read, store=ShardStore(search.settings), recount=not search.before)
    results = {}
    with (
        Workers(read, count * (count > 1)) as workers,
        progress("Indexing shards", len(shards)) as advance,
    ):
        for number, result in zip(shards, workers.map(shards.values()), strict=True):
            results[number] = result
            advance()
    return results


def _read(shard: Shard, store: ShardStore, recount: bool) -> Shard | str:
    if recount and shard.count_is_unverified:
        shard = replace(shard, count=None, count_is_unverified=False)
    try:
        if shard.stamp is None:
            size, stamp = store.size_and_stamp(shard.url)
            shard = replace(shard, size=size, stamp=stamp)
        with store.open(shard) as (_, index):
            shard = replace(
                shard,
                count=len(index),
                digest=index.digest,
                content=index.content(shard.selection),
                unpacked_size=index.tar_size,
            )
    except FileFault as fault:
        return str(fault)
    _remember(shard)
    return shard
