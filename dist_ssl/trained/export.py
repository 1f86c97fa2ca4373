"""Writes a backbone as a file or a folder that other programs open."""

import copy
import importlib.util
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from dist_ssl.config.fields import path_or_bucket
from dist_ssl.config.trees import Overrides
from dist_ssl.console import say, still_working
from dist_ssl.errors import UserError, missing_extra
from dist_ssl.files import sync
from dist_ssl.models.weights import VERSION, Weights, weights_file
from dist_ssl.runs import checkpoints
from dist_ssl.runs.fetching import stored_checkpoints
from dist_ssl.runs.folder import METADATA_KEY
from dist_ssl.storage.bucket_folder import BucketFolder, temporary_copy
from dist_ssl.trained.opening import Model, Preprocess, open_model
from dist_ssl.trained.sources import Place
from dist_ssl.trained.timm_folder import FILES, write_folder

# Protobuf stops at 2 GiB, and the graph needs some of that.
_MOST_BYTES_IN_ONE_ONNX_FILE = 1536 * 2**20


def export(
    model: Place, file: Place, overrides: Overrides = (), *, backbone: nn.Module | None = None
) -> Path | str:
    """Return the path or URL of the file or folder. ONNX needs `backbone` if the run had one."""
    has_slash, place = os.fspath(file).endswith("/"), path_or_bucket(file, "The export")
    target = nullcontext(place) if isinstance(place, Path) else _for_a_bucket(place)
    with still_working("Exporting"), target as path:
        _export(model, path, overrides, backbone, has_slash=has_slash)
    return place


@contextmanager
def _for_a_bucket(url: str) -> Iterator[Path]:
    """A copy with what decides whether an export may go there. What it gains is sent."""
    above, _, name = url.rpartition("/") if url.count("/") > 2 else (url, "", "")
    bucket = BucketFolder(above)
    with temporary_copy(above) as copy:
        there = bucket.list(name, deep=False)
        names = [os.path.join(name, it) for it in FILES]
        bucket.download_all([checkpoints.STATE, *(it for it in names if it in there)], copy)
        for step in stored_checkpoints(BucketFolder(url)) if there else ():
            (copy / name / checkpoints.name_of(step)).mkdir(parents=True)
        before = set(copy.rglob("*"))
        yield copy / name
        new = [it for it in copy.rglob("*") if it.is_file() and it not in before]
        with still_working(f"Uploading to {url}"):
            # Last, the file that makes the others a model.
            for path in sorted(new, key=lambda it: it.suffix in (".json", ".onnx")):
                bucket.put(str(path.relative_to(copy)), path)


def _export(
    model: Place, file: Path, overrides: Overrides, backbone: nn.Module | None, *, has_slash: bool
) -> None:
    is_file = file.suffix in (".safetensors", ".onnx") and not has_slash
    is_folder = not is_file and (has_slash or file.is_dir() or not file.suffix)
    if not (is_folder or is_file) or (file.exists() and file.is_dir() != is_folder):
        raise UserError(
            f"{file} must be a file whose name ends in .safetensors or .onnx, or a folder, "
            "written with a / at its end."
        )
    if (file.parent / checkpoints.STATE).exists():
        raise UserError(f"{file.parent} is a checkpoint. Export to another folder.")
    opened = open_model(model, overrides)
    say(f"Using {opened.source.origin}")
    read = weights_file(Path(opened.source.origin))
    is_same_file = read and read.exists() and file.exists() and file.samefile(read)
    if is_same_file or (is_file and f"{file}" == opened.source.origin):
        raise UserError(f"{file} is the model itself. Export to another file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if is_folder:
            write_folder(opened, file)
        elif file.suffix == ".safetensors":
            write_safetensors(opened.weights, file)
        else:
            _write_onnx(opened, backbone, file)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another place.") from None


def write_safetensors(weights: Weights, file: Path) -> None:
    assert weights.spec is not None
    weights.write(file, Preprocess(weights.spec, weights.fit).describe())


def _write_onnx(model: Model, given: nn.Module | None, file: Path) -> None:
    """Large weights go to a second file, named as `file` with `.data` added."""
    if importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("ONNX export", "onnx")
    given = None if given is None else copy.deepcopy(given).cpu()
    backbone, spec = model.build(given, dtype=torch.float32), model.spec
    with _quiet_exporter():
        program = torch.onnx.export(
            backbone,
            (torch.zeros(2, spec.pixels.channels, spec.size, spec.size),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    about = {"version": VERSION, **model.preprocess.describe()}
    program.model.metadata_props[METADATA_KEY] = json.dumps(about)
    # The exporter notes a Python stack, with this machine's paths, on every node.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    size = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    # The model refers to its weights by name, so both are written under their final names.
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as folder:
        program.save(Path(folder, file.name), external_data=size > _MOST_BYTES_IN_ONE_ONNX_FILE)
        for written in sorted(Path(folder).iterdir(), reverse=True):
            sync(written)
            written.replace(file.with_name(written.name))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
