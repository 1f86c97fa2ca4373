"""Tiny runs, and how to compare them."""

import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from dist_ssl.runs import checkpoints
from tests.rigs import files, masked
from tests.rigs.jobs import Job

TINY = Path(__file__).with_name("tiny.yaml")
TEACHER = Path(__file__).parents[1] / "stored/1/run"
# For a run that the test itself ends.
LONG = ["train.steps=100000", "optim.warmup_epochs=1", "eval.every_epochs=0"]
METHODS = {
    "simclr": ["method.name=simclr", "method.focal_gamma=0.5"],
    "byol": ["method.name=byol", "optim.name=lars", "optim.lr=0.5"],
    "simsiam": ["method.name=simsiam", "optim.name=sgd", "optim.lr=0.05"],
    "dcl": ["method.name=dcl", "optim.clip_grad_norm=1"],
    "refine": [
        "method.name=refine",
        "method.hidden_dim=null",
        "method.out_dim=null",
        "method.anchor_weight=0.5",
        "optim.relative_lr=true",
    ],
    "mocov3": ["method.name=mocov3"],
    "dino": [
        "method.name=dino",
        "method.bottleneck_dim=8",
        "method.freeze_prototypes_epochs=0.5",
        "method.teacher_temperature=0.07",
        "method.teacher_warmup_epochs=1",
        "optim.final_weight_decay=0.1",
        "views.small_crops=2",
        "views.small_size=16",
    ],
}
METHODS["dinov2"] = [
    *METHODS["dino"],
    "method.name=dinov2",
    "model.backbone=timm/test_vit",
    "model.args={depth: 1, patch_size: 8, embed_dim: 16}",
    "views.size=32",
]
SMALL_CROP = ["views.small_crops=1", "views.small_size=16"]
METHODS["lejepa"] = ["method.name=lejepa", "method.directions=8", *SMALL_CROP]
METHODS["supcon"] = ["method.name=supcon", *SMALL_CROP]
METHODS["mae"] = ["method.name=mae", "method.decoder_depth=1", *METHODS["dinov2"][-3:]]
DISTILL = ["method.name=distill", f"method.teacher={TEACHER}", "method.teacher_size=40"]
METHODS["distill-once"] = [*DISTILL, "method.teacher_pass=once", "method.out_dim=null"]
METHODS["distill-each-view"] = [*DISTILL, "method.teacher_pass=each_view", "method.out_dim=null"]
METHODS["classify"] = ["method.name=classify", "method.hidden_dim=null", "method.out_dim=null"]
METHODS["segment"] = ["method.name=segment", "method.out_dim=null", "method.focal_gamma=1.5"]


def with_masks(shards):
    """A copy beside them. Some masks are mostly unlabelled, and some samples have none."""
    if (copy := Path(f"{shards}-masked")).exists():
        return copy
    stage = Path(tempfile.mkdtemp(dir=copy.parent))
    for path in Path(shards).glob("*.tar"):
        members = []
        with tarfile.open(path) as archive:
            for member in archive:
                members.append((member.name, archive.extractfile(member).read()))
                key, ending = member.name.split(".")
                if ending == "png" and int(key) % 7:
                    _, mask = masked.sample(int(key), (24, 20))
                    mask[: int(key) % 20] = 255
                    members.append((f"{key}.mask.png", masked.png(mask)))
        (stage / path.name).write_bytes(files.tar_bytes(members))
    with suppress(OSError):  # Another rank was quicker.
        stage.rename(copy)
    return copy


def data_for(settings, data):
    """Shards get masks if the method needs them."""
    needs_masks = "method.name=segment" in settings and any(Path(data).glob("*.tar"))
    return with_masks(data) if needs_masks else data


def arguments(run_dir, data, *settings):
    data = data_for(settings, data)
    return ["train", TINY, f"run_dir={run_dir}", f"data.train={data}", *settings]


def train(run_dir, data, *settings, **options):
    return Job(*arguments(run_dir, data, *settings), **options)


def final_state(run_dir):
    """Every tensor of the newest checkpoint: weights, buffers, teacher and optimizer."""
    newest = max(Path(run_dir).glob(f"checkpoints/step-*/{checkpoints.CHECKSUMS}")).parent
    files = sorted(newest.glob("*.safetensors"))
    return {
        key: tensor for path in files for key, tensor in safetensors.torch.load_file(path).items()
    }


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(final_state(first), final_state(second), rtol=0, atol=tolerance)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
