"""The pass of `embed` and `predict`: a row for each sample, in Parquet parts. It can be resumed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from torch import nn

from dist_ssl.config.effects import refuse_unused
from dist_ssl.config.loading import early_settings
from dist_ssl.config.releases import Behaviour
from dist_ssl.config.schema import Config, Data
from dist_ssl.config.trees import Overrides
from dist_ssl.console import counted, say
from dist_ssl.data.catalogue.dataset import Dataset, check_same_data, recorded_shards
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.loading.places import has_places
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.data_check import check_reading
from dist_ssl.evaluation.embedding_folder import (
    COMMON_COLUMNS,
    PLACE_COLUMNS,
    VERSION,
    EmbeddingFolder,
    Job,
    as_utf8,
)
from dist_ssl.evaluation.features import Block, Extractor, faults_to_vote, readable_blocks
from dist_ssl.evaluation.identity import identity
from dist_ssl.evaluation.opening import find_model, open_extractor
from dist_ssl.evaluation.trained.opening import Model
from dist_ssl.evaluation.trained.sources import Place
from dist_ssl.storage.opening import open_store

_BAD_IMAGES_ALLOWED = 10
_FIXED_SETTINGS = {"fit", "label_field", "part_size", "patches"}
_ONLY_FOR_SCORES = (
    *("eval.train", "eval.test", "eval.k", "eval.probe_epochs", "eval.focal_gamma"),
    *("eval.prompts", "eval.text_field", "data.text_field"),
)


class Written(NamedTuple):
    path: Path | str
    rows: int


class Output(ABC):
    """What a command adds to the columns that say which sample a row is."""

    # The command, what it writes, and what it is doing meanwhile.
    command: ClassVar[str]
    contents: ClassVar[str]
    activity: ClassVar[str]

    def __init__(
        self, extractor: Extractor, model: Model, dataset: Dataset, folder: EmbeddingFolder
    ) -> None:
        self.extractor, self.model, self.dataset, self.folder = extractor, model, dataset, folder
        self.has_places = has_places(dataset, extractor.config.data)
        own, places = self.prepare(), PLACE_COLUMNS if self.has_places else []
        self.schema = pa.schema([*COMMON_COLUMNS, *places, *own], own.metadata)

    @abstractmethod
    def prepare(self) -> pa.Schema:
        """Return the command's own columns. It may replace `extractor` by one that gives them."""

    def identity(self) -> dict[str, Any]:
        """Of the model, for the job's record. Called on the first rank."""
        return identity(self.model)

    @abstractmethod
    def columns(self, block: Block) -> dict[str, Any]:
        """Files that the rows name are written here, and so before their part."""

    def finish(self) -> None:  # noqa: B027
        """Called on the first rank, once all parts are there."""


def write_each_sample(
    make_output: Callable[[Extractor, Model, Dataset, EmbeddingFolder], Output],
    model: Place,
    data: list[str] | Dataset,
    out: Path | str,
    overrides: Overrides,
    world: World,
    backbone: nn.Module | None = None,
) -> Written:
    """Goes on from the parts that `out` holds, which as text is a bucket's URL. A collective."""
    refuse_unused(overrides, _ONLY_FOR_SCORES)
    folder = EmbeddingFolder(open_store(out, early_settings(overrides).data))
    source, config = find_model(model, overrides, world)
    with ExitStack() as held:
        # Not to be stopped halfway: its thread could take the lock after we have left.
        before = world.on_first(lambda: folder.claim(held), stop_after=None)
        if not isinstance(data, Dataset):
            data = _open_data(data, config, before, world)
        elif config.data.tile:
            refuse_unused(overrides, ["data.tile"])
        extractor, opened = open_extractor(source, config, data, world, backbone)
        held.enter_context(extractor.hardware.tuned())
        output = world.on_each(partial(make_output, extractor, opened, data, folder))
        if not before:
            check_reading(extractor, {"DATA": data}, overrides)
        rows = _write_rows(output, before)
    samples = counted(rows, "image")
    if output.has_places:
        samples = counted(rows, "tile or slice", "tiles or slices")
    say(f"{out} holds the {output.contents} of {samples}.")
    return Written(out, rows)


def _open_data(sources: list[str], config: Config, before: Job | None, world: World) -> Dataset:
    known = recorded_shards(before["shards"]) if before else []
    search = Search(sources, config.data, known, label_field=config.eval.label_field)
    search.digests_labels = Behaviour(before["version"] if before else VERSION).digests_labels
    return open_dataset(search, world)


def _write_rows(output: Output, before: Job | None) -> int:
    """Those that the job `before` has left to do. Returns the count of all. A collective."""
    world, config = output.extractor.world, output.extractor.config
    dataset, folder = output.dataset, output.folder
    job = {
        **world.on_first(output.identity),
        "command": output.command,
        "settings": config.eval.model_dump(include=_FIXED_SETTINGS),
        "as_photos": config.data.as_photos,
        "shards": dataset.record(),
    }
    parts = readable_blocks(dataset, config.eval.part_size)
    total = sum(map(len, parts))

    def begin() -> list[range]:
        if before:
            _check_same_job(folder, job, before)
            _check_same_shards(dataset, recorded_shards(before["shards"]), config.data)
        return folder.begin(before or job, output.schema, parts)

    def finish() -> int:
        rows = folder.count_rows()
        _check_bad_share(total - rows, total, config.data)
        output.finish()
        folder.finish()
        return rows

    to_do = world.on_first(begin)
    world.on_each(folder.check_shared)
    _write_parts(output, [to_do[number] for number in world.share(len(to_do))], total)
    return world.on_first(finish)


def _check_same_job(out: EmbeddingFolder, job: Job, before: Job) -> None:
    if (command := before.get("command", "embed")) != job["command"]:
        raise UserError(f"{out} was begun by dist-ssl {command}. Choose an empty folder.")
    if before["weights"] != job["weights"]:
        raise UserError(
            f"{out} was begun with other weights or pixels, those of {before['checkpoint']}. "
            "Give that model and its settings to go on, or choose an empty folder."
        )
    if (begun := {"patches": False} | before["settings"]) != job["settings"]:
        first = " ".join(f"eval.{key}={value}" for key, value in begun.items())
        raise UserError(f"{out} was begun with {first}. Keep those, or choose an empty folder.")
    if before.get("as_photos", job["as_photos"]) != job["as_photos"]:
        first = f"data.as_photos={str(before['as_photos']).lower()}"
        raise UserError(f"{out} was begun with {first}. Keep that, or choose an empty folder.")


def _check_same_shards(dataset: Dataset, before: list[Shard], settings: Data) -> None:
    """The rows that are there will not be read again, so a shard that was touched is read now."""
    way_out, store = "Choose an empty folder.", ShardStore(settings)
    check_same_data(dataset.shards, before, settings.skip_shards, "DATA", way_out)
    for now, then in zip(dataset.shards, before, strict=True):
        if now.skipped or None in (now.stamp, then.stamp) or now.stamp == then.stamp:
            continue
        if then.digest:
            with store.reading(now):  # Holds it against its digest.
                pass
        elif now.location == then.location or now.size != then.size:
            raise UserError(f"{now.location} has changed since the work began. {way_out}")


def _check_bad_share(bad: int, total: int, settings: Data) -> None:
    """As in training, the default lets a small set have a few."""
    share = settings.max_bad_share
    allowed = share * total
    if share == Data().max_bad_share:
        allowed = max(allowed, _BAD_IMAGES_ALLOWED)
    if bad == total:
        raise UserError(f"None of the {total:,} images can be read.")
    if bad > allowed:
        raise UserError(
            f"{bad:,} of {total:,} images cannot be read, more than data.max_bad_share "
            f"({100 * share:g}%). To do the rest, add data.max_bad_share=1. To mend the files "
            "named above, choose an empty folder afterwards."
        )


def _write_parts(output: Output, own: list[range], total: int) -> None:
    """`total` counts the images of all ranks and launches. A collective."""
    extractor, folder = output.extractor, output.folder
    size, bad = extractor.config.eval.batch_size, 0
    runs = [part[first : first + size] for part in own for first in range(0, len(part), size)]
    with closing(extractor.blocks(output.dataset, runs, output.activity)) as blocks:
        for part in own:
            tables = []
            for block in islice(blocks, math.ceil(len(part) / size)):
                with faults_to_vote(extractor.world):
                    tables.append(_to_table(block, output))
            if extractor.world.faults:
                continue
            table = pa.concat_tables(tables)
            bad += len(part) - len(table)
            with faults_to_vote(extractor.world):
                _check_bad_share(bad, total, extractor.config.data)
                folder.write(part, table)
        next(blocks, None)  # Keeps voting until the other ranks are through.
    extractor.world.on_each(folder.wait, stop_after=None)
    extractor.world.vote()


def _to_table(block: Block, output: Output) -> pa.Table:
    dataset = output.dataset
    shards = [dataset.shards[number] for number in dataset.shard_numbers(block.indices)]
    common: dict[str, list[Any]] = {
        "shard": [as_utf8(shard.name) for shard in shards],
        "key": [as_utf8(meta.key) for meta in block.metadata],
        "path": [as_utf8(meta.path) for meta in block.metadata],
        "label": [meta.label for meta in block.metadata],
        "class_name": [as_utf8(meta.class_name) for meta in block.metadata],
    }
    for name in PLACE_COLUMNS.names if output.has_places else ():
        common[name] = [getattr(meta.place, name, None) for meta in block.metadata]
    return pa.table(common | output.columns(block), schema=output.schema)
