"""Precision, reads from the device, and running out of its memory."""

import pytest
import torch

from dist_ssl.config.loading import build_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import features
from dist_ssl.evaluation.opening import find_model, open_extractor
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from tests.rigs import files
from tests.rigs.jobs import on_ranks

CPU = torch.device("cpu")
SPEC = BackboneSpec("convnet", 16)


def blocks_of(world, backbone, data, precision="fp32"):
    config = build_config({"train": {"precision": precision}})
    extractor = features.Extractor(
        backbone.eval(), SPEC, config, world, Hardware(config.train, CPU)
    )
    dataset = open_dataset(Search([str(data)], config.data), world)
    runs = features.readable_blocks(dataset, 8)
    own = [runs[number] for number in world.share(len(runs))]
    return list(extractor.blocks(dataset, own, "", fingerprints=True))


def test_features_come_at_the_precision_of_the_hardware(shards, unbroken):
    backbone, seen = build_backbone(SPEC), set()
    backbone.register_forward_hook(lambda module, images, output: seen.add(output.dtype))
    blocks = blocks_of(World(CPU), backbone, shards, "bf16")
    assert seen == {torch.bfloat16} and {block.features.dtype for block in blocks} == {
        torch.float32
    }
    extractor, _ = open_extractor(*find_model(unbroken, [], World(CPU)), None, World(CPU), None)
    assert extractor.hardware.precision == "fp32"


def test_batches_that_are_read_back_together_give_the_same_blocks(tmp_path, monkeypatch):
    data, backbone = files.write_shards(tmp_path, [61], bad=(3, 40)), build_backbone(SPEC)
    singly, reads, read_back = blocks_of(World(CPU), backbone, data), [], features._read_back
    monkeypatch.setitem(features._BATCHES_TO_A_READ, "cpu", 3)
    monkeypatch.setattr(features, "_read_back", lambda it: reads.append(len(it)) or read_back(it))
    for one, other in zip(singly, blocks_of(World(CPU), backbone, data), strict=True):
        assert one.metadata == other.metadata and torch.equal(one.features, other.features)
        assert (one.fingerprints == other.fingerprints).all()
    assert reads == [3, 3, 2] and sum(len(block.indices) for block in singly) == 59


def exhaust_on_the_last_batch(world, shards):
    backbone = build_backbone(SPEC)
    backbone.register_forward_hook(
        lambda module, images, output: torch.empty(2**58) if len(output) == 5 else None
    )
    with pytest.raises(UserError) as caught:
        blocks_of(world, backbone, shards)
    return str(caught.value)


def test_out_of_memory_on_one_rank_names_the_setting_on_all(shards):
    first, second = on_ranks(2, exhaust_on_the_last_batch, shards)
    assert first == second and "eval.batch_size=2" in first
