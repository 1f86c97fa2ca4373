"""Writes a model as a file or a folder that other programs open."""

import importlib.util
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_ssl.config.fields import on_disk_or_bucket, path_or_bucket
from dist_ssl.config.mask_classes import COLOUR, text_of
from dist_ssl.config.trees import Overrides
from dist_ssl.console import still_working
from dist_ssl.errors import UserError, missing_extra
from dist_ssl.evaluation.trained.opening import Model, Preprocess, open_model
from dist_ssl.evaluation.trained.sources import Place, announce
from dist_ssl.evaluation.trained.timm_folder import write_folder
from dist_ssl.evaluation.trained.two_tower_folder import write_two_towers
from dist_ssl.models import published
from dist_ssl.models.task_heads import Classes, Predictor
from dist_ssl.models.weights import VERSION, Weights
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.best import our_metadata
from dist_ssl.runs.status import read_status
from dist_ssl.storage.opening import open_store, store_and_name
from dist_ssl.storage.store import Store

# Protobuf stops at 2 GiB, and the graph needs some of that.
_MOST_BYTES_IN_ONE_ONNX_FILE = 1536 * 2**20
# An ONNX file has its metadata after its graph.
_BYTES_AT_THE_END = 2**20


def export(
    model: Place, file: Place, overrides: Overrides = (), *, backbone: nn.Module | None = None
) -> Path | str:
    """Return the path or URL of the file or folder. ONNX needs `backbone` if the run had one."""
    has_slash, place = os.fspath(file).endswith("/"), path_or_bucket(file, "The export")
    location = on_disk_or_bucket(os.fspath(place))
    parent, name = store_and_name(location)
    there, ending = parent.list(), os.path.splitext(name)[1]
    is_file = ending in (".safetensors", ".onnx") and not has_slash
    is_folder = not is_file and (has_slash or f"{name}/" in there or not ending)
    if not (is_file or is_folder) or (name if is_folder else f"{name}/") in there:
        raise UserError(
            f"{place} must be a file whose name ends in .safetensors or .onnx, or a folder, "
            "written with a / at its end."
        )
    if checkpoints.is_checkpoint(parent):
        raise UserError(f"{parent} is a checkpoint. Export to another folder.")
    with still_working("Exporting"):
        opened = open_model(model, overrides)
        announce(opened.source)
        try:
            if is_folder and opened.weights.text:
                write_two_towers(opened, opened.weights.text, open_store(place))
            elif is_folder:
                write_folder(opened, open_store(place))
            elif os.path.realpath(location) == os.path.realpath(opened.source.origin):
                raise UserError(f"{place} is the model itself. Export to another file.")
            else:
                _check_may_write(parent, name, there)
                if ending == ".onnx":
                    _write_onnx(opened, backbone, parent, name, there)
                else:
                    write_safetensors(opened.weights, location)
        except OSError as error:
            cause = f"Cannot write {place}: {error.strerror}"
            raise UserError(f"{cause}. Choose another place.") from None
    return place


def write_safetensors(weights: Weights, file: Place) -> None:
    parent, name = store_and_name(file)
    parent.put(name, as_safetensors(weights))


def as_safetensors(weights: Weights, **record: Any) -> bytes:
    """With their preprocessing, and `record`, in the metadata."""
    assert weights.spec is not None
    return weights.as_bytes(Preprocess(weights.spec, weights.fit).describe() | record)


def _check_may_write(parent: Store, name: str, there: dict[str, int]) -> None:
    """An export replaces only an earlier one."""
    if name in folder.ALL_NAMES and (read_status(parent) or checkpoints.saved(parent)):
        raise UserError(f"{parent.place(name)} is a name that the run itself uses. Choose another.")
    taken = next((file for file in (name, f"{name}.data") if file in there), None)
    if taken and not (name in there and _is_an_export(parent, name, there)):
        raise UserError(
            f"{parent.place(taken)} exists, and is no file that export wrote. Choose another name."
        )


def _is_an_export(parent: Store, name: str, there: dict[str, int]) -> bool:
    if name.endswith(".onnx"):
        end = parent.get(name, max(0, there[name] - _BYTES_AT_THE_END)) or b""
        return bool(re.search(folder.METADATA_KEY.encode() + rb'.{2,5}\{"version": ', end, re.S))
    meta = our_metadata(parent, name)
    is_in_a_models_folder = name in published.WEIGHTS_NAMES and published.CONFIG in there
    return bool(meta and "scored_on" not in meta and not is_in_a_models_folder)


def _write_onnx(
    model: Model, given: nn.Module | None, parent: Store, name: str, there: dict[str, int]
) -> None:
    """A text tower goes to NAME.text.onnx, and its tokenizer to NAME.tokenizer.json."""
    if importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("ONNX export", "onnx")
    backbone, spec = model.build_copy(given, torch.float32), model.spec
    if text := model.weights.text:
        stem, tokenizer = name.removesuffix(".onnx"), text.spec.tokenizer
        of_text, of_tokenizer = f"{stem}.text.onnx", f"{stem}.tokenizer.json"
        _check_may_write(parent, of_text, there)
        if of_text not in there:
            _check_may_write(parent, of_tokenizer, there)
        tokens = torch.from_numpy(tokenizer(["a", "a b"]).ids)
        meta = {"context_length": tokenizer.length, "tokenizer": of_tokenizer}
        _write_graph(text.projected_tower(torch.float32), "tokens", tokens, meta, parent, of_text)
        parent.put(of_tokenizer, tokenizer.ready().to_str().encode())
    images = torch.zeros(2, spec.pixels.channels, spec.size, spec.size)
    meta = model.preprocess.describe()
    if head := model.weights.head:
        backbone = _WithProbabilities(backbone, head.build(torch.float32)).eval()
        meta = Preprocess(spec, model.weights.fit_of_head).describe()
        meta |= _describe_classes(head.spec.classes)
    _write_graph(backbone, "images", images, meta, parent, name)


class _WithProbabilities(Predictor):
    outputs = ("features", "probabilities")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.with_features(images)


def _describe_classes(classes: Classes) -> dict[str, Any]:
    if not classes.masks:
        return {"task": "classify", "classes": classes.names}
    codes = classes.masks.stored(np.arange(len(classes))).tolist()
    return {
        "task": "segment",
        "classes": classes.names,
        "mask_values": [text_of(code) if code >= COLOUR else code for code in codes],
        "mask": "resize probabilities to the image, bilinear without aligned corners; then argmax",
    }


def _write_graph(
    module: nn.Module, takes: str, example: Tensor, meta: dict[str, Any], parent: Store, name: str
) -> None:
    """Large weights go to a second file, whose name has `.data` added."""
    with _quiet_exporter():
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[takes],
            output_names=getattr(module, "outputs", ["features"]),
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props[folder.METADATA_KEY] = json.dumps({"version": VERSION, **meta})
    # The exporter notes a Python stack, with this machine's paths, on every node.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    # The model refers to its weights by name, so both are written under their final names.
    with parent.stage() as stage:
        program.save(stage / name, external_data=size > _MOST_BYTES_IN_ONE_ONNX_FILE)
        for written in sorted(stage.iterdir(), reverse=True):
            parent.move_in(written.name, written)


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
