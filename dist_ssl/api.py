"""The functions behind the commands. Each leaves the process as it found it.

Under torchrun, or with a process group that the caller has made, all ranks must call `train`,
`evaluate` and `embed`, and all get the result. Each imports what it needs, torch last.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ssl.config.fields import is_bucket, path_or_bucket
from dist_ssl.config.loading import ConfigSource, build_data, config_name, load_config
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import Overrides, followed_by
from dist_ssl.errors import Stopped, UserError, met_by_every_rank
from dist_ssl.processes.signals import catching_stop_signals

if TYPE_CHECKING:
    from torch import nn

    from dist_ssl.distributed.world import World
    from dist_ssl.evaluation.embed import Embeddings
    from dist_ssl.job.run import Run

Place = str | os.PathLike[str]
_DEFAULT_TIMEOUT = 600


def train(
    config: ConfigSource,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
    dataset: Any = None,
) -> "Run":
    """Train, or resume if the run folder holds a checkpoint.

    `config` is a preset's name, a YAML file or a nested dict. `overrides` has dotted keys.
    `backbone` maps `(N, C, H, W)` images to `(N, D)` features; a copy of it is trained.
    `dataset` has `__len__`, and a `__getitem__` that gives an image or `(image, label)`.

    A stop signal saves the run, and then raises KeyboardInterrupt for SIGINT, else SystemExit.
    """
    with catching_stop_signals():
        with met_by_every_rank():
            if backbone is not None:
                from dist_ssl.models.own_module import own_backbone_settings

                overrides = followed_by(overrides or {}, own_backbone_settings(backbone))
            loaded = load_anywhere(config, overrides or {})
        with as_a_rank(loaded.train.timeout) as world:
            from dist_ssl.job.launch import launch

            return launch(loaded, config_name(config), world, backbone, dataset)


def evaluate(
    model: Place, overrides: Overrides | None = None, *, backbone: "nn.Module | None" = None
) -> dict[str, Any]:
    """Score a model's features by kNN and a linear probe. `backbone` is as given to `train`.

    `model` is a run folder, a checkpoint, an exported file or folder, or a pretrained model's name.
    """
    with met_by_every_rank():
        path_or_bucket(model, "The model")
    with as_a_rank(_DEFAULT_TIMEOUT) as world:
        from dist_ssl.evaluation.scoring import score
        from dist_ssl.job.untrained import start_on

        return score(model, overrides or {}, world, backbone, start_on)


def embed(
    model: Place,
    data: Place,
    out: Place,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
) -> "Embeddings":
    """Write each image's features to Parquet files in the folder `out`."""
    with met_by_every_rank():
        path_or_bucket(model, "The model")
        folder = path_or_bucket(out, "The output folder")
        sources = build_data(data).train or []
    with as_a_rank(_DEFAULT_TIMEOUT) as world:
        from dist_ssl.evaluation.embed import embed as write_embeddings
        from dist_ssl.job.untrained import start_on

        return write_embeddings(
            model, sources[0], folder, overrides or {}, world, backbone, start_on
        )


def export(
    model: Place,
    file: Place,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
) -> Path | str:
    """Write a backbone as .safetensors, .onnx or a folder that timm opens. Return that path."""
    from dist_ssl.trained.export import export as write_backbone

    return write_backbone(model, file, overrides or {}, backbone=backbone)


def load_anywhere(config: ConfigSource, overrides: Overrides) -> Config:
    """Also from a bucket, as a run's own config.yaml may be."""
    if not (isinstance(config, str) and is_bucket(config)):
        return load_config(config, overrides)
    from dist_ssl.runs.fetching import on_disk

    with on_disk(path_or_bucket(config, "The config"), []) as file:
        if not file.is_file():
            raise UserError(f"{config} is not a config file.")
        return load_config(file, overrides)


@contextmanager
def as_a_rank(timeout: float) -> Iterator["World"]:
    """Run the block as one rank of a job, which stop signals end in good order."""
    try:
        with catching_stop_signals() as stop:
            import torch

            from dist_ssl.distributed.world import joining

            with joining(timeout, stop) as world:
                gpus = [world.device] if world.device.type == "cuda" else []
                with torch.random.fork_rng(gpus):
                    yield world
    except Stopped as stopped:
        # As Python would have ended the caller, had the signal not been held back for a save.
        if stopped.signal_number == signal.SIGINT:
            raise KeyboardInterrupt(str(stopped)) from stopped
        raise SystemExit(stopped.exit_status) from stopped
