"""Every node comes to hold the features that a frozen tower gives for every sample.

The store is a cache, which a run in a bucket also keeps there. Parts and batches follow from the
data alone, so whichever rank makes a part, and in whichever launch, it holds the same. One that is
lost or damaged is made again.
"""

import socket
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dist_ssl.console import count_bytes, say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.stored_features import StoredFeatures
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, UserError
from dist_ssl.evaluation.features import readable_blocks
from dist_ssl.files import remove_partial_files
from dist_ssl.runs.folder import TEACHER_FEATURES
from dist_ssl.runs.workplace import Workplace

# Rounding follows a batch's shape, so no setting and no layout has a say in it.
BATCH = 64
# Enough parts to share out and to lose little at a kill, and few enough to keep as files.
_PARTS, _MOST_BATCHES_IN_A_PART = 64, 64
# Gives what the store takes for each of this rank's batches. A collective.
Work = Callable[[list[range]], Generator[Any, None, None]]


def parts_of(dataset: Dataset) -> list[range]:
    batches = min(_MOST_BATCHES_IN_A_PART, -(-len(dataset) // (BATCH * _PARTS)))
    return readable_blocks(dataset, BATCH * batches)


def fill(store: StoredFeatures, work: Work, tower: str, run: Workplace, world: World) -> None:
    """`tower` names it in the log. A collective."""
    numbers = list(range(len(store.parts)))
    places = world.gather(world.on_each(lambda: _make_own_folder(store)))
    # One rank looks after each copy of the folder.
    is_keeper = places.index(places[world.rank]) == world.rank
    world.on_each(lambda: _prepare(store, run) if is_keeper else None)
    absent = _absent(store, numbers if is_keeper else None, world)
    world.on_each(lambda: store.check_room(absent[world.rank]) if is_keeper else None)
    if missing := sorted(set.intersection(*map(set, absent.values()))):
        count, total = (sum(len(store.parts[n]) for n in some) for some in (missing, numbers))
        size = count_bytes(sum(map(store.size, numbers)))
        say(f"The {tower} has {count:,} of {total:,} samples to see. A feature for each: {size}.")
        _make_parts(store, missing, work, world)
    if len(absent) > 1:
        _send_parts(store, _absent(store, absent.get(world.rank), world), world)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot keep features in {folder}: {error.strerror}.") from None


def _make_own_folder(store: StoredFeatures) -> tuple[str, int, int]:
    """Return what tells this rank's copy of the store from others."""
    make_folder(store.folder)
    meta = store.folder.stat()
    return socket.gethostname(), meta.st_dev, meta.st_ino


def _prepare(store: StoredFeatures, run: Workplace) -> None:
    run.remove_features(keep=store.folder.name)
    remove_partial_files(store.folder)
    held = sum(path.stat().st_size for path in store.folder.iterdir())
    with run.room_for(max(0, sum(map(store.size, range(len(store.parts)))) - held)):
        run.fetch(f"{TEACHER_FEATURES}/{store.folder.name}")


def _absent(store: StoredFeatures, among: list[int] | None, world: World) -> dict[int, list[int]]:
    """The parts that each keeper lacks, by its rank. Other ranks give None. A collective."""
    own = world.on_each(
        lambda: among and [number for number in among if store.read(number) is None]
    )
    return {rank: held for rank, held in enumerate(world.gather(own)) if held is not None}


def _make_parts(store: StoredFeatures, missing: list[int], work: Work, world: World) -> None:
    own = {missing[place]: store.parts[missing[place]] for place in world.share(len(missing))}
    batches = [
        part[first : first + BATCH] for part in own.values() for first in range(0, len(part), BATCH)
    ]
    with closing(work(batches)) as rows:
        for number, part in own.items():
            content = store.content(islice(rows, -(-len(part) // BATCH)))
            try:
                store.write(number, content)
            except Failure as fault:
                world.faults.append(fault)
        next(rows, None)  # Keeps voting until the other ranks are through.
    world.vote()


def _send_parts(store: StoredFeatures, absent: dict[int, list[int]], world: World) -> None:
    """To the nodes that do not share the folder of the rank which made them. A collective."""
    lacking = {rank: set(numbers) for rank, numbers in absent.items()}
    for number in sorted(set.union(*lacking.values())):
        holder = next((rank for rank, own in lacking.items() if number not in own), world.size - 1)
        rows = world.on_each(partial(_to_send, store, number, holder == world.rank))
        rows = np.resize(rows, world.gather(len(rows))[holder])
        dist.broadcast(torch.from_numpy(rows), holder, group=world.groups.host)
        is_wanted = number in lacking.get(world.rank, ())
        world.on_each(partial(store.write, number, rows.tobytes()) if is_wanted else lambda: None)


def _to_send(store: StoredFeatures, number: int, is_holder: bool) -> np.ndarray:
    if not is_holder:
        return np.empty(0, np.uint8)
    if (rows := store.read(number)) is None:
        raise Failure(f"A file in {store.folder} was lost. Run the same command to make it again.")
    return np.frombuffer(rows, np.uint8).copy()
