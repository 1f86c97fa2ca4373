"""Reads the code blocks of a page, and runs them in this process as a reader would, but tiny."""

import importlib
import os
import re
import shlex
import sys
import types
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

import timm
import torchvision
import transformers
from huggingface_hub import constants

from dist_ssl import api, cli
from tests.models.hub import publish
from tests.rigs import towers

EPOCHS = 2
# What a page sets comes after these, and so wins.
TINY = {"views.size": 28, "train.epochs": EPOCHS, "data.workers": 0, "wandb.mode": "disabled"}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Quotes may hold line ends, and comments apostrophes.
_LINE = re.compile(r"""(?:'[^']*'|"[^"]*"|#.*|.)+""")
_TORCHRUN = re.compile(r"^torchrun --nproc-per-node \w+ -m dist_ssl ")


class Block(NamedTuple):
    language: str
    text: str
    line: int


def blocks(page):
    text = page.read_text()
    return [
        Block(*found.groups(), text.count("\n", 0, found.start()) + 1)
        for found in _BLOCK.finditer(text)
    ]


def commands(block):
    """Each on one line, without its comment. torchrun's become those of a single process."""
    lines = _LINE.findall(block.text.replace("\\\n", " "))
    found = [shlex.join(shlex.split(line, comments=True)) for line in lines]
    return [_TORCHRUN.sub("dist-ssl ", command) for command in found if command]


def run_command(command):
    # A run has only its first steps, whatever the page says of its length or its checkpoints.
    command = re.sub(r"train\.epochs=\d+", f"train.epochs={EPOCHS + 1}", command)
    command = re.sub(r"step-\d{8}", "step-00000001", command)
    program, *arguments = shlex.split(command)
    assert program == "dist-ssl", f"{program} neither runs here nor is it listed as left out"
    assert not cli.app(arguments, standalone_mode=False)


def run_python(block, module):
    """In one module for each page, as in a notebook."""
    exec(compile(block.text, f"the block at line {block.line}", "exec"), module.__dict__)


def new_module():
    module = sys.modules["the_page"] = types.ModuleType("the_page")
    return module


def save_if_named(block):
    """A block whose first line is `# NAME.py` or `# NAME.yaml` is that file."""
    if named := re.match(r"# (\w+\.(?:py|yaml))\n", block.text):
        Path(named[1]).write_text(block.text)
        importlib.invalidate_caches()


def shrink_everything(hub):
    """For the rest of this process: tiny runs, narrow networks, and a hub of stand-ins."""
    api.train = partial(_train_briefly, api.train)
    vit, resnet = timm.models.VisionTransformer, torchvision.models.ResNet
    vit.__init__ = _with(vit.__init__, embed_dim=16, depth=3, num_heads=1)
    timm.models.ResNet.__init__ = _with(
        timm.models.ResNet.__init__, channels=(8, 16, 32, 64), layers=(1, 1, 1, 1)
    )
    # With AVX2, torch 2.14 corrupts the heap in a strided 1 x 1 convolution of under 8 channels.
    make_layer = resnet._make_layer
    resnet._make_layer = lambda self, block, planes, _, **options: make_layer(
        self, block, planes // 8, 1, **options
    )
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, os.fspath(hub)
    _publish_stand_ins(Path(hub))


def _train_briefly(train, config, overrides=None, **parts):
    if not isinstance(overrides, list):
        overrides = TINY | (overrides or {})
        overrides["train.epochs"] = min(overrides["train.epochs"], EPOCHS)
        return train(config, overrides, **parts)
    return train(config, [*(f"{key}={value}" for key, value in TINY.items()), *overrides], **parts)


def _with(function, **fixed):
    return wraps(function)(lambda *args, **options: function(*args, **options | fixed))


def _publish_stand_ins(hub):
    for size, heads in (("small", 6), ("base", 12)):
        weights = timm.create_model(f"vit_{size}_patch14_dinov2").state_dict()
        config = {"model_type": "dinov2", "image_size": 518}
        config |= {"hidden_size": 64 * heads, "num_attention_heads": heads}
        publish(hub, f"facebook/dinov2-{size}", weights, config)
    publish(hub, "timm/resnet18.a1_in1k", timm.create_model("resnet18").state_dict())
    transformers.logging.disable_progress_bar()
    folder = towers.write_bert(publish(hub, "sentence-transformers/all-mpnet-base-v2", {}))
    longer = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=64)
    transformers.AutoModel.from_config(longer).save_pretrained(folder)
