"""Where a launch starts from: its folder, its checkpoint if any, and its data."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from dist_ssl.catalogue.dataset import Dataset, check_same_data, is_location, recorded_shards
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.config.changes import BRANCH, CONTINUATION, as_begun, check_changes, command_to_go_on
from dist_ssl.config.loading import stored_config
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
from dist_ssl.runs.fetching import on_disk
from dist_ssl.runs.status import Owner


@dataclass
class Origin:
    """`checkpoint` is the run's own if `resumes`, else the one that it starts from, or None."""

    checkpoint: Checkpoint | None = None
    resumes: bool = False
    finished: bool = False
    # Only the checkpoint's networks are taken, and not its step, optimizer or data.
    continues: bool = False

    @property
    def verb(self) -> str:
        return "Resuming" if self.resumes else "Continuing" if self.continues else "Branching"


def with_run_dir(config: Config, name: str, own_data: Dataset | None, world: World) -> Config:
    """A collective."""

    def default() -> str:
        # A data set from Python has no path to know its run by.
        if not own_data and (path := world.on_first(lambda: folder.earlier_default(config, name))):
            return path
        world.on_first(lambda: check_new_run(config))
        fingerprint = open_training_data(config, Origin(), own_data, world).fingerprint()
        return world.on_first(lambda: folder.new_default(config, name, fingerprint))

    config = config.model_copy(update={"run_dir": folder.choose_run_dir(config, default)})
    return _with_stored_defaults(config, world)


def _start_of(config: Config) -> tuple[str | None, str]:
    """The run or checkpoint that a new run starts from, if any, and the setting that names it."""
    train = config.train
    return (train.branch_from, BRANCH) if train.branch_from else (train.continue_from, CONTINUATION)


def _with_stored_defaults(config: Config, world: World) -> Config:
    """Under the presets and defaults that its run, or the one that it starts from, began with."""

    def stored_settings(location: str) -> dict[str, Any] | None:
        with on_disk(location, [], config.data) as path:
            return folder.stored_settings(path)

    for location, start in ((config.run_dir, None), _start_of(config)):
        if location and (tree := world.on_first(partial(stored_settings, location))):
            config, lines = as_begun(stored_config(tree), config, start)
            for line in lines:
                say(line)
            break
    return config


def find_origin(config: Config, owner: Owner, newest_on_any_node: int, held: ExitStack) -> Origin:
    """For the first rank. Never takes a run that has lost its checkpoints for a new one.

    The checkpoint's files stay on the disk until `held` closes.
    """
    run_dir = owner.run_dir
    newest = checkpoints.newest_step_seen(run_dir)
    if newest_on_any_node > newest:
        raise UserError(
            f"Another node has the checkpoint of step {newest_on_any_node:,} in {run_dir}, and the "
            "first node does not. Use a run_dir that all nodes share, or copy it there."
        )
    if checkpoint := checkpoints.read_for_resume(owner.store):
        for change in check_changes(checkpoint.config(), config):
            say(f"On this resume, {change}.")
        at_end = checkpoint.step == checkpoint.state["total_steps"]
        return Origin(checkpoint, True, at_end and owner.previous.get("state") == "finished")
    if newest >= 0 or owner.previous.get("checkpoint_step"):
        raise UserError(
            f"{run_dir} has trained before, but no good checkpoint is left in it. Restore one, or "
            "choose a new run_dir to start again."
        )
    location, start = _start_of(config)
    if not location:
        return Origin()
    checkpoint = checkpoints.read_newest(held.enter_context(on_disk(location, None, config.data)))
    for change in check_changes(checkpoint.config(), config, start):
        say(f"In this new run, {change}.")
    return Origin(checkpoint, continues=start == CONTINUATION)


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
    config: Config, origin: Origin, own_data: Dataset | None, world: World
) -> Dataset:
    """A collective. The data must be that of the checkpoint, on a resume and in a branch."""
    checkpoint = None if origin.continues else origin.checkpoint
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
            way_out = f"Give the run its own data{and_labels}. To go on with this data, "
            if origin.resumes:
                command = command_to_go_on(checkpoint.config(), config, CONTINUATION)
                way_out += f"with its heads and teacher, in a new run_dir:\n  {command}"
            else:
                way_out += f"use {CONTINUATION} in place of {BRANCH}."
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
