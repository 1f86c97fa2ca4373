"""Where `pack` puts its shards. Readers refuse the place until it is complete."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_ssl.data.catalogue import manifest
from dist_ssl.data.catalogue.shards import is_shard_name
from dist_ssl.distributed.processes.background import OneAtATime
from dist_ssl.errors import Failure, UserError
from dist_ssl.storage.store import Store

_LEASE, _MARK = "lock", "unfinished"


@contextmanager
def staging(out: Store) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Yield a folder to write in, and what takes each file from there: the manifest last."""
    marks, sender = out.under(manifest.UNFINISHED), OneAtATime()

    def hand_over(path: Path) -> None:
        sender.start(lambda: out.move_in(path.name, path))

    _left_by_a_pack(out, marks)
    may_be_read = False
    try:
        with out.lease(f"{manifest.UNFINISHED}/{_LEASE}"):
            out.remove(*_left_by_a_pack(out, marks))
            marks.put(_MARK, b"")
            try:
                with marks.stage() as stage:
                    yield stage, hand_over
                    sender.wait()
                may_be_read = True
            finally:
                with suppress(OSError, Failure):  # The first fault is the one to report.
                    sender.wait()
                with suppress(OSError, Failure):  # Else the mark stays, for the next pack to find.
                    if not may_be_read:
                        out.check_lease()
                        out.remove(*_left_by_a_pack(out, marks))
                        may_be_read = True
    finally:
        if may_be_read:  # After the lease, which lies among the marks.
            out.under("").remove(f"{manifest.UNFINISHED}/")


def _left_by_a_pack(out: Store, marks: Store) -> list[str]:
    """The files of one that was cut short. Refuses any other shards."""
    names = [name for name in out.list() if is_shard_name(name) or name == manifest.NAME]
    was_cut_short = any(not name.startswith(_LEASE) for name in marks.list(deep=True))
    ours = re.compile(rf"shard-\d{{6,}}\.tar|{manifest.NAME}")
    if names and not (was_cut_short and all(map(ours.fullmatch, names))):
        raise UserError(f"{out} already holds shards or a manifest. Choose an empty folder.")
    return names
