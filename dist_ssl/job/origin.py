"""Where a launch starts from: its folder, its checkpoint if any, and its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_ssl.catalogue.dataset import Dataset, check_same_data, is_location, recorded_shards
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.config.changes import check_changes
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.job.checks import check_new_run
from dist_ssl.loading.labels import check_has_labels
from dist_ssl.loading.own_data import OwnData
from dist_ssl.methods import takes_labels
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.runs.status import Owner


@dataclass
class Origin:
    """`checkpoint` is the run's own if `resumes`, else the one that it branches from, or None."""

    checkpoint: Checkpoint | None = None
    resumes: bool = False
    finished: bool = False


def with_run_dir(config: Config, name: str, own_data: Dataset | None, world: World) -> Config:
    """A collective."""

    def default() -> str:
        # A data set from Python has no path to know its run by.
        if not own_data and (path := world.on_first(lambda: folder.earlier_default(config, name))):
            return path
        world.on_first(lambda: check_new_run(config))
        fingerprint = open_training_data(config, None, own_data, world).fingerprint()
        return world.on_first(lambda: folder.new_default(config, name, fingerprint))

    config = config.model_copy(update={"run_dir": folder.choose_run_dir(config, default)})
    return folder.with_stored_defaults(config, world)


def find_origin(config: Config, owner: Owner, newest_on_any_node: int) -> Origin:
    """For the first rank. Never takes a run that has lost its checkpoints for a new one."""
    run_dir = owner.run_dir
    newest = checkpoints.newest_step_seen(run_dir)
    if newest_on_any_node > newest:
        raise UserError(
            f"Another node has the checkpoint of step {newest_on_any_node:,} in {run_dir}, and the "
            "first node does not. Use a run_dir that all nodes share, or copy it there."
        )
    if checkpoint := checkpoints.read_for_resume(owner.store):
        for change in check_changes(checkpoint.config(), config, branch=False):
            say(f"On this resume, {change}.")
        at_end = checkpoint.step == checkpoint.state["total_steps"]
        return Origin(checkpoint, True, at_end and owner.previous.get("state") == "finished")
    if newest >= 0 or owner.previous.get("checkpoint_step"):
        raise UserError(
            f"{run_dir} has trained before, but no good checkpoint is left in it. Restore one, or "
            "choose a new run_dir to start again."
        )
    if not config.train.branch_from:
        return Origin()
    checkpoint = checkpoints.read_newest(Path(config.train.branch_from))
    for change in check_changes(checkpoint.config(), config, branch=True):
        say(f"In this branch, {change}.")
    return Origin(checkpoint)


def open_own_data(items: Any, world: World) -> Dataset:
    """A collective."""
    dataset = world.on_each(lambda: OwnData(items))
    if len(set(world.gather(dataset.fingerprint()))) > 1:
        raise UserError(
            "dataset= differs between the ranks. Give each the whole data set, in the same order: "
            "dist-ssl shares it out."
        ).on_all_ranks()
    return dataset


def open_training_data(
    config: Config, checkpoint: Checkpoint | None, own_data: Dataset | None, world: World
) -> Dataset:
    """A collective. The data must be that of the checkpoint, if there is one."""
    before = recorded_shards(checkpoint.data["shards"]) if checkpoint else []
    has_labels = world.on_each(lambda: takes_labels(config.method))
    search = Search(
        config.data.train or [], config.data, before, groups=True, digests_labels=has_labels
    )
    dataset = own_data or open_dataset(search, world)
    skipped = config.data.skip_shards
    try:
        if checkpoint:
            and_labels = " and labels" * has_labels
            way_out = f"Give the run its own data{and_labels}, or choose a new run_dir."
            check_same_data(
                dataset.shards, before, skipped, "dataset=" if own_data else "data.train", way_out
            )
        names = {shard.name for shard in dataset.shards}
        # A whole location may be that of an evaluation shard.
        if unknown := [it for it in skipped if it not in names and not is_location(it)]:
            raise UserError(
                f"data.skip_shards: data.train has no shard {unknown[0]}. "
                f"Its names look like {dataset.shards[0].name}."
            )
        if any(it.skipped for it in dataset.shards) and all(
            it.skipped or not it.count for it in dataset.shards
        ):
            raise UserError("data.skip_shards leaves no sample of data.train.")
    except UserError as error:
        raise error.on_all_ranks() from None
    if has_labels and not checkpoint:
        world.on_first(lambda: check_has_labels(dataset, config.data, config.method.name))
    return dataset
