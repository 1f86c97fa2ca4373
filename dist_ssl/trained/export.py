"""The `export` command."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch

from dist_ssl.errors import UserError, missing_extra
from dist_ssl.files import replacing
from dist_ssl.models.backbones import build_backbone
from dist_ssl.models.weights import METADATA_KEY, VERSION, Weights
from dist_ssl.runs import checkpoints
from dist_ssl.trained.opening import Preprocess


def export(path: Path, file: Path) -> checkpoints.Checkpoint:
    """Return the checkpoint that was used."""
    if file.suffix not in (".safetensors", ".onnx") or file.is_dir():
        raise UserError(f"{file} must be a file whose name ends in .safetensors or .onnx.")
    if (file.parent / checkpoints.STATE).exists():
        raise UserError(f"{file.parent} is a checkpoint. Export to another folder.")
    checkpoint = checkpoints.read_newest(path, [checkpoints.MODEL])
    weights = Weights.of_checkpoint(checkpoint)
    file.parent.mkdir(parents=True, exist_ok=True)
    (write_safetensors if file.suffix == ".safetensors" else _write_onnx)(weights, file)
    return checkpoint


def write_safetensors(weights: Weights, file: Path) -> None:
    assert weights.spec is not None
    weights.write(file, Preprocess(weights.spec, weights.fit).describe())


def _write_onnx(weights: Weights, file: Path) -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("ONNX export", "onnx")
    assert weights.spec is not None
    backbone = build_backbone(weights.spec).eval()
    weights.load_into(backbone, "the checkpoint", prefix="")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            backbone,
            (torch.zeros(2, 3, weights.spec.size, weights.spec.size),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    about = {"version": VERSION, **Preprocess(weights.spec, weights.fit).describe()}
    program.model.metadata_props[METADATA_KEY] = json.dumps(about)
    # The exporter notes a Python stack, with this machine's paths, on every node.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with replacing(file) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
