"""Checkpoint folders: JSON and safetensors files under SHA-256 sums, which appear by a rename."""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_ssl.config.loading import build_config
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.errors import Failure, UserError
from dist_ssl.files import sync

FOLDER = "checkpoints"
FORMAT, VERSION = "dist-ssl-checkpoint", 1
STATE, DATA = "state.json", "data.json"
MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"
ALL_FILES = (STATE, DATA, MODEL, OPTIMIZER)
_CHECKSUMS = "checksums.json"
# A checkpoint that holds a file of this name is never pruned.
_KEEP = "milestone"


class Damaged(Exception):
    pass


@dataclass
class Checkpoint:
    """Verified bytes, which can be sent to ranks that do not see the folder."""

    path: Path
    files: dict[str, bytes]

    @cached_property
    def state(self) -> dict[str, Any]:
        return json.loads(self.files[STATE])

    @cached_property
    def data(self) -> dict[str, Any]:
        return json.loads(self.files[DATA])

    @property
    def step(self) -> int:
        return self.state["step"]

    def config(self, overrides: Sequence[str] = ()) -> Config:
        return build_config(self.state["config"], overrides)


def _by_step(run_dir: Path, pattern: str) -> dict[int, Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in (run_dir / FOLDER).glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def saved(run_dir: Path) -> dict[int, Path]:
    """From the oldest to the newest."""
    return _by_step(run_dir, r"step-(\d{8,})")


def newest_step_seen(run_dir: Path) -> int:
    """Damaged ones count too; -1 if there is none."""
    return max(_by_step(run_dir, r"(?:damaged-)?step-(\d{8,})(?:-\d+)?"), default=-1)


def read(path: Path, names: Sequence[str] = ALL_FILES) -> Checkpoint:
    try:
        checksums = json.loads((path / _CHECKSUMS).read_bytes())
        checkpoint = Checkpoint(path, {})
        for name in dict.fromkeys([STATE, *names]):
            content = checkpoint.files[name] = (path / name).read_bytes()
            if hashlib.sha256(content).hexdigest() != checksums[name]:
                raise Damaged(f"{name} does not match its checksum")
            if checkpoint.state["version"] > VERSION:
                raise UserError(f"{path} was written by a newer dist-ssl. Upgrade to use it.")
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{_CHECKSUMS} cannot be read") from None
    return checkpoint


def read_for_resume(run_dir: Path) -> Checkpoint | None:
    """The newest good one. Only the folder's owner may call this: it moves damaged ones aside."""
    for path in reversed(saved(run_dir).values()):
        try:
            return read(path)
        except Damaged as damage:
            aside = path.with_name(f"damaged-{path.name}-{time.time_ns()}")
            path.rename(aside)
            say(f"The checkpoint {path.name} is damaged: {damage}. Moved it to {aside}.")
    return None


def read_newest(path: Path, names: Sequence[str] = ALL_FILES) -> Checkpoint:
    """Of a run folder, which may be in use, or the checkpoint at `path`. Changes nothing."""
    if (path / STATE).exists() or (path / _CHECKSUMS).exists():
        try:
            return read(path, names)
        except Damaged as damage:
            raise UserError(f"The checkpoint {path} is damaged: {damage}. Use another.") from None
    tried: set[Path] = set()
    while untried := [it for it in saved(path).values() if it not in tried]:
        tried.add(untried[-1])
        try:
            return read(untried[-1], names)
        except Damaged as damage:
            # If it is gone, the run has just pruned it, and there is a newer one.
            if untried[-1].exists():
                say(f"The checkpoint {untried[-1]} is damaged: {damage}. Trying an older one.")
    problem = "holds no good checkpoint" if path.exists() else "does not exist"
    raise UserError(
        f"{path} {problem}. Give a run folder that has saved, or one of its checkpoints."
    )


def write(run_dir: Path, step: int, files: dict[str, bytes], *, milestone: bool, keep: int) -> None:
    folder = run_dir / FOLDER
    final, partial = folder / f"step-{step:08d}", folder / ".writing"
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files = {
        **files,
        _CHECKSUMS: json.dumps(checksums).encode(),
        **({_KEEP: b""} if milestone else {}),
    }
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for name, content in files.items():
            (partial / name).write_bytes(content)
            sync(partial / name)
        sync(partial)
        partial.rename(final)
        sync(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise Failure(
            f"Could not save {final}: {error.strerror}. Older checkpoints are as they were. "
            "Make room on the disk, then run the same command."
        ) from None
    for path in list(saved(run_dir).values())[:-keep]:
        if not (path / _KEEP).exists():
            # Renamed first, so that a kill leaves no half checkpoint under a step's name.
            shutil.rmtree(path.rename(partial), ignore_errors=True)
