"""Checkpoint folders: JSON and safetensors files under SHA-256 sums, which are written last."""

import hashlib
import json
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ssl.config.loading import stored_config
from dist_ssl.config.releases import FORMAT_VERSION, Behaviour
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.errors import Failure, UserError
from dist_ssl.storage.disk import Disk
from dist_ssl.storage.opening import Folder, open_store
from dist_ssl.storage.store import Store

if TYPE_CHECKING:
    from torch import Tensor

FOLDER = "checkpoints"
FORMAT, VERSION = "dist-ssl-checkpoint", FORMAT_VERSION
STATE, DATA = "state.json", "data.json"
MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"
CHECKSUMS = "checksums.json"
FILES = (STATE, DATA, MODEL, OPTIMIZER, CHECKSUMS)
# A checkpoint that holds a file of this name is never pruned.
MILESTONE = "milestone"


class Damaged(Exception):
    pass


@dataclass
class Checkpoint:
    """`files` holds verified bytes, which can be sent to ranks that do not see the folder."""

    path: Path | str
    files: dict[str, bytes]
    weights_digest: str = ""
    # The folder on this machine with the files that were verified and not kept.
    copy: Path = Path()

    @cached_property
    def state(self) -> dict[str, Any]:
        return json.loads(self.files[STATE])

    @cached_property
    def data(self) -> dict[str, Any]:
        return json.loads(self.files[DATA])

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def behaviour(self) -> Behaviour:
        """That of the version in which the run began. Version 1 did not record it."""
        return Behaviour(self.state.get("began_in", 1))

    def config(self) -> Config:
        return stored_config(self.state["config"])

    def mapped(self, name: str) -> "dict[str, Tensor]":
        """The tensors of a file that was verified and not kept. They are read as they are used."""
        import safetensors.torch

        return safetensors.torch.load_file(self.copy / name)


def name_of(step: int) -> str:
    return f"{FOLDER}/step-{step:08d}"


def _files_by_step(store: Store, pattern: str = r"step-(\d{8,})") -> dict[int, set[str]]:
    found = defaultdict(set)
    for name in store.list(FOLDER, deep=True):
        if match := re.fullmatch(rf"{pattern}/(.+)", name):
            found[int(match[1])].add(match[2])
    return dict(sorted(found.items()))


def saved(run_dir: Folder, known: int | None = None) -> dict[int, Path | str]:
    """From the oldest to the newest. That of step `known` is known to have been whole.

    In a bucket, one without its sums is an upload that has not ended.
    """
    store = open_store(run_dir)
    return {
        step: store.place(name_of(step))
        for step, files in _files_by_step(store).items()
        if CHECKSUMS in files or store.commits_folders or step == known
    }


def newest_step_seen(store: Store) -> int:
    """Damaged ones count too; -1 if there is none."""
    damaged = _files_by_step(store, r"damaged-step-(\d{8,})(?:-\d+)?")
    return max([*saved(store), *damaged], default=-1)


def largest_size(store: Store) -> int:
    """In bytes, or 0 if there is none."""
    sizes: Counter[str] = Counter()
    for name, size in store.list(FOLDER, deep=True).items():
        sizes[name.partition("/")[0]] += size
    return max(sizes.values(), default=0)


def is_checkpoint(store: Store) -> bool:
    return bool({STATE, CHECKSUMS} & store.list().keys())


def are_in(store: Store) -> bool:
    """Whether it is a checkpoint, or a run that has saved."""
    return is_checkpoint(store) or bool(saved(store))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(
    folder: Folder, names: Sequence[str] | None = None, held: ExitStack | None = None
) -> Checkpoint:
    """Verify and keep the state and the files in `names`. With None, verify all files, and keep
    the small ones: the others can be `mapped` until `held` closes.
    """
    store, large = open_store(folder), [MODEL, OPTIMIZER] if names is None else []
    checkpoint = Checkpoint(store.place(), {})

    def get(name: str) -> bytes:
        if (content := store.get(name)) is None:
            raise Damaged(f"{name} is missing")
        return content

    def verify(name: str, checksum: str) -> None:
        if checksum != checksums[name]:
            raise Damaged(f"{name} does not match its checksum")

    with ExitStack() as stack:
        try:
            checksums = json.loads(get(CHECKSUMS))
            for name in [STATE, *([DATA] if names is None else names)]:
                checkpoint.files[name] = get(name)
                verify(name, hashlib.sha256(checkpoint.files[name]).hexdigest())
                if checkpoint.state["version"] > VERSION:
                    raise UserError(f"{store} was written by a newer dist-ssl. Upgrade to use it.")
            checkpoint.weights_digest = checksums[MODEL]
            if large:
                checkpoint.copy = stack.enter_context(store.on_disk(large))
            for name in large:
                verify(name, _checksum(checkpoint.copy / name))
        except FileNotFoundError as error:
            if store.holds(name := Path(error.filename).name):  # Only its copy is gone.
                raise
            raise Damaged(f"{name} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{CHECKSUMS} cannot be read") from None
        if held:
            held.push(stack.pop_all())
    return checkpoint


def is_sound(store: Store, step: int) -> bool:
    try:
        return bool(read(store.under(name_of(step))))
    except Damaged:
        return False


def read_for_resume(store: Store, known: int | None, held: ExitStack) -> Checkpoint | None:
    """The newest good one. Only the folder's owner may call this: it moves damaged ones aside."""
    for step in reversed(saved(store, known)):
        try:
            return read(store.under(name_of(step)), None, held)
        except Damaged as damage:
            name = name_of(step).removeprefix(f"{FOLDER}/")
            aside = f"{FOLDER}/damaged-{name}-{time.time_ns()}"
            store.rename_folder(name_of(step), aside)
            say(f"The checkpoint {name} is damaged: {damage}. Moved it to {aside}.")
    return None


def read_newest(
    folder: Folder, names: Sequence[str] | None = None, held: ExitStack | None = None
) -> Checkpoint:
    """Of a run folder, which may be in use, or the checkpoint at `folder`. Changes nothing."""
    if is_checkpoint(store := open_store(folder)):
        try:
            return read(store, names, held)
        except Damaged as damage:
            raise UserError(f"The checkpoint {store} is damaged: {damage}. Use another.") from None
    tried: set[int] = set()
    while untried := saved(store).keys() - tried:
        tried.add(step := max(untried))
        try:
            return read(store.under(name_of(step)), names, held)
        except Damaged as damage:
            # If it is gone, the run has just pruned it, and there is a newer one.
            if place := saved(store).get(step):
                say(f"The checkpoint {place} is damaged: {damage}. Trying an older one.")
    problem = "holds no good checkpoint" + ("" if store.list() else ", or does not exist")
    raise UserError(
        f"{store} {problem}. Give a run folder that has saved, or one of its checkpoints."
    )


def check_can_save(store: Disk) -> None:
    """Mounted buckets often cannot rename a folder, and the first save may be hours away."""
    trial = f"{FOLDER}/.trial/"
    try:
        store.remove(trial)
        with store.commit(trial) as stage:
            (stage / MILESTONE).touch()
        store.remove(trial)
    except OSError as error:
        raise UserError(
            f"Checkpoints cannot be saved in {store}: writing and renaming a folder there "
            f"failed ({error.strerror}). Choose a run_dir on a disk or a network file system that "
            "has room. For a bucket, give its s3:// or gs:// URL, and not a mount of it."
        ) from None


def write(
    store: Disk,
    step: int,
    documents: dict[str, Any],
    tensors: "dict[str, dict[str, Tensor]]",
    milestone: bool,
) -> None:
    """The tensors go to their files with no further copy in memory."""
    import safetensors.torch

    try:
        with store.commit(name_of(step)) as stage:
            for name, document in documents.items():
                (stage / name).write_text(json.dumps(document, indent=1 if name == STATE else None))
            for name, content in tensors.items():
                safetensors.torch.save_file(content, stage / name)
                shutil.copymode(stage / STATE, stage / name)  # safetensors ignores the umask.
            checksums = {name: _checksum(stage / name) for name in (*documents, *tensors)}
            (stage / CHECKSUMS).write_text(json.dumps(checksums))
            if milestone:
                (stage / MILESTONE).touch()
    except (OSError, safetensors.SafetensorError) as error:
        raise Failure(
            f"Could not save {store.root / name_of(step)}: {getattr(error, 'strerror', error)}. "
            "Older checkpoints are as they were. Check the disk and its free room, then run the "
            "same command."
        ) from None


def prune(store: Store, keep: int) -> None:
    """All but the milestones and the newest, and what cut uploads have left. For the owner."""
    stored = _files_by_step(store)
    whole = [step for step, files in stored.items() if CHECKSUMS in files]
    for step, files in stored.items():
        if step not in whole[-keep:] and not (MILESTONE in files and step <= whole[-1]):
            # A bucket removes by name, so the sums go first and the rest no longer counts.
            store.remove(f"{name_of(step)}/")
