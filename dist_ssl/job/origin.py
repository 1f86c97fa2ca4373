"""Where a launch starts from: its folder, its checkpoint if any, and its data."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dist_ssl.config.changes import (
    BRANCH,
    CONTINUATION,
    MODEL_FILES,
    TEACHER,
    as_begun,
    check_changes,
    command_to_go_on,
    flatten,
)
from dist_ssl.config.effects import check_all_take_effect, check_as_photos
from dist_ssl.config.fields import is_url
from dist_ssl.config.loading import stored_config
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import dotted
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset, check_same_data, is_location, recorded_shards
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.loading.captions import check_has_captions
from dist_ssl.data.loading.labels import check_has_labels
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.job.checks import check_new_run
from dist_ssl.methods.needs import Needs
from dist_ssl.models.stored import content_digest
from dist_ssl.models.weights import spec_from_json
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.storage.opening import open_store
from dist_ssl.storage.store import Store


@dataclass
class Origin:
    """`checkpoint` is the run's own if `resumes`, else the one that it starts from, or None."""

    checkpoint: Checkpoint | None = None
    resumes: bool = False
    finished: bool = False
    # Only the checkpoint's networks are taken, and not its step, optimizer or data.
    continues: bool = False
    # The digests of the models that the run began with, by the settings that name them.
    files: dict[str, str | None] = field(default_factory=dict)

    @property
    def verb(self) -> str:
        return "Resuming" if self.resumes else "Continuing" if self.continues else "Branching"


def with_run_dir(config: Config, name: str, own_data: Dataset | None, world: World) -> Config:
    """A collective."""
    moved = partial(_moved_files, config)

    def default() -> str:
        # A data set from Python has no path to know its run by.
        earlier = partial(folder.earlier_default, config, name, moved)
        if not own_data and (path := world.on_first(earlier)):
            return path
        world.on_first(lambda: check_new_run(config))
        fingerprint = open_training_data(config, Origin(), own_data, world).fingerprint()
        return world.on_first(lambda: folder.new_default(config, name, fingerprint, moved))

    config = config.model_copy(update={"run_dir": folder.choose_run_dir(config, default)})
    return _with_stored_defaults(config, world)


def _start_of(config: Config) -> tuple[str | None, str]:
    """The run or checkpoint that a new run starts from, if any, and the setting that names it."""
    train = config.train
    return (train.branch_from, BRANCH) if train.branch_from else (train.continue_from, CONTINUATION)


def stored_start(config: Config, world: World) -> tuple[dict[str, Any], str | None]:
    """The state of its run, or else of the one that it starts from and the setting that names that
    one. It is empty if there is neither. A collective.
    """
    for location, start in ((config.run_dir, None), _start_of(config)):
        store = location and open_store(location, config.data)
        if store and (state := world.on_first(partial(folder.stored_state, store))):
            return state, start
    return {}, None


def _with_stored_defaults(config: Config, world: World) -> Config:
    """Under the presets and defaults that its run, or the one that it starts from, began with."""
    state, start = stored_start(config, world)
    if state:
        config, lines = as_begun(stored_config(state["config"]), config, start)
        for line in lines:
            say(line)
    return config


def _digest(location: str | None, config: Config) -> str | None:
    """None for a pretrained model's name, and for what cannot be read, which shows elsewhere."""
    with suppress(UserError, OSError):
        if location and (is_url(location) or os.path.isabs(location)):
            return content_digest(location, config.data)
    return None


def _moved_files(config: Config, state: dict[str, Any]) -> set[str]:
    """The settings that name the model which a run's `state` began with, at another place."""
    before, now, moved = dotted(state["config"]), flatten(config), set()
    for key in [key for key in MODEL_FILES if now.get(key) != before.get(key)]:
        # Up to version 2 none was recorded, but the file may still be there.
        known = state.get("files", {}).get(key) or _digest(before.get(key), config)
        if known and known == _digest(now.get(key), config):
            moved.add(key)
    return moved


def _check_goes_on(checkpoint: Checkpoint, config: Config, start: str | None) -> list[str]:
    if not checkpoint.state["config"]["data"].get("as_photos"):
        check_as_photos(config, spec_from_json(checkpoint.state["backbone"]).pixels)
    same = _moved_files(config, checkpoint.state)
    if flatten(config).get(TEACHER):
        same.add(TEACHER)  # Its weights are held against the checkpoint's record as it opens.
    return check_changes(checkpoint.config(), config, start, same)


def find_origin(
    config: Config, home: Store, status: dict[str, Any], newest_on_any_node: int, held: ExitStack
) -> Origin:
    """For the first rank. Never takes a run that has lost its checkpoints for a new one.

    `status` is the last launch's. The checkpoint's files stay on the disk until `held` closes.
    """
    newest = checkpoints.newest_step_seen(home)
    if newest_on_any_node > newest:
        raise UserError(
            f"Another node has the checkpoint of step {newest_on_any_node:,} in {home}, and the "
            "first node does not. Use a run_dir that all nodes share, or copy it there."
        )
    if checkpoint := checkpoints.read_for_resume(home, status.get("checkpoint_step"), held):
        for change in _check_goes_on(checkpoint, config, None):
            say(f"On this resume, {change}.")
        at_end = checkpoint.step == checkpoint.state["total_steps"]
        finished = at_end and status.get("state") == "finished"
        return Origin(checkpoint, True, finished, files=checkpoint.state.get("files", {}))
    if newest >= 0 or status.get("checkpoint_step"):
        raise UserError(
            f"{home} has trained before, but no good checkpoint is left in it. Restore one, or "
            "choose a new run_dir to start again."
        )
    location, start = _start_of(config)
    if location:
        checkpoint = checkpoints.read_newest(open_store(location, config.data), None, held)
        for change in _check_goes_on(checkpoint, config, start):
            say(f"In this new run, {change}.")
    check_all_take_effect(config, checkpoint.config() if checkpoint else None)
    named = {key: place for key, place in flatten(config).items() if key in MODEL_FILES and place}
    files = {key: _digest(place, config) for key, place in named.items()}
    return Origin(checkpoint, continues=bool(location) and start == CONTINUATION, files=files)


def open_own_data(items: Any, world: World, needs: Needs | None = None) -> Dataset:
    """A collective."""
    needs = needs or Needs()
    dataset = world.on_each(lambda: OwnData(items, captions=needs.captions, masks=needs.masks))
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
    needs = world.on_each(lambda: Needs.of(config.method))
    search = Search(
        config.data.train or [],
        config.data,
        before,
        groups=True,
        digests_labels=needs.labels,
        digests_masks=needs.masks,
        one_split=True,
        captions=needs.captions,
    )
    dataset = own_data or open_dataset(search, world)
    skipped = config.data.skip_shards
    try:
        if checkpoint:
            and_labels = " and labels" if needs.labels or needs.masks else ""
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
        if unknown := [entry for entry in skipped if entry not in names and not is_location(entry)]:
            raise UserError(
                f"data.skip_shards: data.train has no shard {unknown[0]}. "
                f"Its names look like {dataset.shards[0].name}."
            )
        if any(shard.skipped for shard in dataset.shards) and all(
            shard.skipped or not shard.count for shard in dataset.shards
        ):
            raise UserError("data.skip_shards leaves no sample of data.train.")
    except UserError as error:
        raise error.on_all_ranks() from None
    if needs.labels and not checkpoint:
        world.on_first(lambda: check_has_labels(dataset, config.data, config.method.name))
    if search.captions and not checkpoint:
        world.on_first(lambda: check_has_captions(dataset, config.data, config.method.name))
    return dataset
