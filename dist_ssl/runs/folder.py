"""Choosing a run's folder, and taking it over without harm to anything in it."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from dist_ssl.config import text
from dist_ssl.config.changes import fixed_settings
from dist_ssl.config.schema import Config
from dist_ssl.errors import UserError
from dist_ssl.files import digest_of, write_atomically
from dist_ssl.runs import checkpoints, metrics
from dist_ssl.runs.status import LOCK, STATUS, Owner, read_status

CONFIG, BACKBONE, REPORT = "config.yaml", "backbone.safetensors", "report.html"
PICTURES, PROFILE = "pictures", "profile"
_OUR_NAMES = (STATUS, CONFIG, BACKBONE, REPORT, PICTURES, PROFILE, metrics.NAME, checkpoints.FOLDER)


def _default_prefix(config: Config, name: str) -> str:
    return os.path.abspath(f"runs/{name}-{digest_of(fixed_settings(config))[:6]}")


def earlier_default(config: Config, name: str) -> str | None:
    """The default folder of a run on these very paths.

    Looked for first, so that a lost shard or a new photo leads to a message, not to a fresh run.
    """
    for path in sorted(glob.glob(f"{glob.escape(_default_prefix(config, name))}*/{CONFIG}")):
        if text.read_file(Path(path))["data"]["train"] == config.saved()["data"]["train"]:
            return os.path.dirname(path)
    return None


def choose_run_dir(config: Config, default: Callable[[], str]) -> str:
    run_dir = config.run_dir or default()
    # Each trial of a W&B sweep is a run of its own, even if two draw the same values.
    trial = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return os.path.join(run_dir, trial) if trial and Path(run_dir).name != trial else run_dir


def new_default(config: Config, name: str, data_fingerprint: str) -> str:
    return _default_prefix(config, name) + data_fingerprint[:4]


def check_outlives_container(run_dir: Path) -> None:
    """The image's entry point asks for this, by the environment."""
    if os.environ.get("DIST_SSL_NEEDS_MOUNT") != "1":
        return
    kinds = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, *_ = line.split()
        kinds[Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    real = run_dir.resolve()
    mount = next((path for path in (real, *real.parents) if path in kinds), Path("/"))
    if mount == Path("/") or kinds[mount] in ("tmpfs", "ramfs"):
        raise UserError(
            f"{run_dir} would vanish with this container, and every checkpoint with it. Mount a "
            "folder (docker run -v HOST_FOLDER:/runs) and set run_dir=/runs/NAME."
        )


def claim(run_dir: Path) -> Owner:
    check_outlives_container(run_dir)
    ours = read_status(run_dir) or any(
        (path / checkpoints.STATE).exists() for path in checkpoints.saved(run_dir).values()
    )
    if not ours and (taken := [name for name in _OUR_NAMES if os.path.lexists(run_dir / name)]):
        raise UserError(
            f"{run_dir} is not a dist-ssl run, and a run would overwrite its {', '.join(taken)}. "
            "Choose another run_dir."
        )
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / LOCK).open("ab").close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error.strerror}. Choose another run_dir."
        ) from None
    return Owner(run_dir)


def write_config(run_dir: Path, config: Config) -> None:
    write_atomically(run_dir / CONFIG, text.dump(config.saved()))
