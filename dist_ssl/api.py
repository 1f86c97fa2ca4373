"""The functions behind the commands. Each leaves the process as it found it.

Under torchrun, or with a process group that the caller has made, all ranks must call `train`,
`evaluate`, `embed` and `predict`, and all get the result. Each imports what it needs, torch last.
"""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ssl.config.effects import refuse_unused
from dist_ssl.config.fields import is_bucket, path_or_bucket
from dist_ssl.config.loading import (
    RUNS_STATUS,
    ConfigSource,
    build_data,
    config_name,
    early_settings,
    load_config,
)
from dist_ssl.config.schema import Config
from dist_ssl.config.trees import Overrides, followed_by
from dist_ssl.distributed.processes.signals import catching_stop_signals
from dist_ssl.errors import Stopped, UserError, met_by_every_rank

if TYPE_CHECKING:
    from torch import nn

    from dist_ssl.data.catalogue.dataset import Dataset
    from dist_ssl.data.decoding.given import Given
    from dist_ssl.distributed.world import World
    from dist_ssl.evaluation.each_sample import Written
    from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
    from dist_ssl.evaluation.search import Duplicate, Match
    from dist_ssl.job.run import Run

Place = str | os.PathLike[str]
# How many rows a search gives, and the cosine from which two are near-duplicates.
TOP, NEAR = 10, 0.95
# A job seeds the process's random generators, and sets its process groups.
_one_job = threading.Lock()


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
    `dataset` has `__len__`, and a `__getitem__` that gives an image or `(image, label)`. For a
    method on captions, it gives `(image, caption)` or `(image, [caption, ...])`, and for `segment`,
    `(image, mask)`.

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

            loaded = with_implied_settings(loaded, config, overrides or {}, world, dataset)
            return launch(loaded, config_name(config), world, backbone, dataset)


def evaluate(
    model: Place, overrides: Overrides | None = None, *, backbone: "nn.Module | None" = None
) -> dict[str, Any]:
    """Score a model's features by kNN and a linear probe. `backbone` is as given to `train`.

    Masks are scored by a probe on patch features. A model with a text tower also gets retrieval and
    zero-shot scores, and a fine-tuned one those of its own head.
    `model` is a run folder, a checkpoint, an exported file or folder, or a pretrained model's name.
    """
    with met_by_every_rank():
        path_or_bucket(model, "The model")
        timeout = early_settings(overrides or {}).train.timeout
    with as_a_rank(timeout) as world:
        from dist_ssl.evaluation.scoring import score

        return score(model, overrides or {}, world, backbone)


def embed(
    model: Place,
    data: Place | Sequence[Place] | None = None,
    out: Place | None = None,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
    dataset: Any = None,
) -> "Written":
    """Write each image's features to Parquet files in the folder `out`.

    `data` is anything that `data.train` takes. In its place, `dataset` is as given to `train`.
    """
    overrides = overrides or {}
    with _each_sample("embed", model, data, out, overrides, dataset) as (images, folder, world):
        from dist_ssl.evaluation.embed import embed as write_embeddings

        return write_embeddings(model, images, folder, overrides, world, backbone)


def predict(
    model: Place,
    data: Place | Sequence[Place] | None = None,
    out: Place | None = None,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
    dataset: Any = None,
) -> "Written":
    """Write each image's class, or its mask, to the folder `out`. The arguments are `embed`'s.

    `model` is a run of `classify` or `segment`, or an export of one.
    """
    overrides = overrides or {}
    with met_by_every_rank():
        refuse_unused(overrides, ["eval.patches", "eval.maps"])
    with _each_sample("predict", model, data, out, overrides, dataset) as (images, folder, world):
        from dist_ssl.evaluation.predict import predict as write_predictions

        return write_predictions(model, images, folder, overrides, world, backbone)


@contextmanager
def _each_sample(
    command: str,
    model: Place,
    data: Place | Sequence[Place] | None,
    out: Place | None,
    overrides: Overrides,
    dataset: Any,
) -> "Iterator[tuple[list[str] | Dataset, Path | str, World]]":
    """Checks the arguments, and runs the block as a rank."""
    with met_by_every_rank():
        if out is None or (data is None) == (dataset is None):
            raise UserError(f"{command} needs out, and either data or dataset=.")
        path_or_bucket(model, "The model")
        folder = path_or_bucket(out, "The output folder")
        sources = build_data(data).train or []
        timeout = early_settings(overrides).train.timeout
    with as_a_rank(timeout) as world:
        from dist_ssl.job.origin import open_own_data

        yield sources or open_own_data(dataset, world), folder, world


def search(
    model: Place,
    vectors: Place,
    overrides: Overrides | None = None,
    *,
    text: str | None = None,
    image: "Given | None" = None,
    top: int = TOP,
    backbone: "nn.Module | None" = None,
) -> "list[Match]":
    """The `top` rows of an `embed` folder that are nearest to a text or an image, nearest first.

    `model` is the one that made the vectors. `image` is a path, a Pillow image, an array or bytes.
    """
    if (text is None) == (image is None):
        raise UserError("search needs either a text or an image to search by.")
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UserError("The text to search by must be one string, and not an empty one.")
    if top < 1:
        raise UserError(f"top must be at least 1 (got {top}).")
    folder = _finished_embeddings(vectors)
    from dist_ssl.evaluation.search import search as search_folder

    return search_folder(model, folder, overrides or {}, text, image, top, backbone)


def near_duplicates(
    model: Place, vectors: Place, overrides: Overrides | None = None, *, cosine: float = NEAR
) -> "Iterator[Duplicate]":
    """Each row of an `embed` folder with its nearest earlier row, if that is this near."""
    if not -1 <= cosine <= 1:
        raise UserError(f"A cosine lies between -1 and 1 (got {cosine}).")
    folder = _finished_embeddings(vectors)
    from dist_ssl.evaluation import search as searching

    searching.open_model_of(folder, model, overrides or {})
    return searching.near_duplicates(folder, cosine)


def _finished_embeddings(vectors: Place) -> "EmbeddingFolder":
    from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
    from dist_ssl.storage.opening import open_store

    folder = EmbeddingFolder(open_store(path_or_bucket(vectors, "The folder of vectors")))
    folder.finished_job()
    return folder


def export(
    model: Place,
    file: Place,
    overrides: Overrides | None = None,
    *,
    backbone: "nn.Module | None" = None,
) -> Path | str:
    """Write a model as .safetensors, .onnx or a folder that timm opens. Return that path."""
    from dist_ssl.evaluation.trained.export import export as write_backbone

    return write_backbone(model, file, overrides or {}, backbone=backbone)


def load_anywhere(config: ConfigSource, overrides: Overrides) -> Config:
    """Also from a bucket, as a run's own config.yaml may be."""
    if not (isinstance(config, str) and is_bucket(config)):
        return load_config(config, overrides)
    from dist_ssl.storage.opening import store_and_name

    url = path_or_bucket(config, "The config")
    store, name = store_and_name(url, early_settings(overrides).data)
    with store.on_disk([name, RUNS_STATUS] if name else []) as copy:
        if not (copy / name).is_file():
            raise UserError(f"{config} is not a config file.")
        return load_config(copy / name, overrides)


def with_implied_settings(
    loaded: Config, config: ConfigSource, overrides: Overrides, world: "World", dataset: Any = None
) -> Config:
    """Those that follow from its model and its data. A collective."""
    from dist_ssl.job.implied import implied_settings

    implied = implied_settings(loaded, dataset, world)
    with met_by_every_rank():
        return load_anywhere(config, followed_by(overrides, implied)) if implied else loaded


@contextmanager
def as_a_rank(timeout: float) -> Iterator["World"]:
    """Run the block as one rank of a job, which stop signals end in good order."""
    if not _one_job.acquire(blocking=False):
        raise UserError(
            "Another thread of this process is in train, evaluate, embed or predict, and two at "
            "once would change each other's results. Call them in turn, or give each a process."
        )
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
    finally:
        _one_job.release()
