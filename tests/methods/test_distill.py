"""What the tests of all methods do not reach: the loss, and what each network is given."""

import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dist_ssl
from dist_ssl.config.loading import load_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.opening import Preprocess
from dist_ssl.job.origin import Origin
from dist_ssl.job.setup import set_up
from tests.rigs.runs import TEACHER, TINY, final_state
from tests.rigs.steps import bare_step, random_batch

CPU, CONVNEXT = torch.device("cpu"), "timm/test_convnext"
VIT = {"model.backbone": "timm/test_vit", "model.args": {"depth": 1, "patch_size": 8}}


def run(folder, data, **settings):
    given = {"run_dir": folder, "data.train": data, "train.steps": 2, "eval.every_epochs": 0}
    return dist_ssl.train(TINY, given | {"log.pictures": False} | settings)


def distil(folder, data, teacher, **settings):
    return run(
        folder,
        data,
        **{"method.name": "distill", "method.teacher": teacher, "method.out_dim": None} | settings,
    )


@pytest.fixture(scope="module")
def vit(tmp_path_factory, shards):
    """An export of 32 px and 4 x 4 patches, with a normalisation of its own."""
    own = {"views.size": 32, "views.mean": [0.2, 0.5, 0.7], "views.std": [0.5, 0.3, 0.1]}
    return run(tmp_path_factory.mktemp("vit"), shards, **VIT, **own).path / "backbone.safetensors"


@pytest.mark.parametrize("size", [16, 48])
def test_each_views_loss_is_the_dense_formula_on_each_networks_own_input(vit, size):
    settings = [f"method.teacher={vit}", "method.teacher_pass=each_view", "method.patch_weight=0.5"]
    settings += [f"views.size={size}", "views.blur=[0,0]", "train.precision=fp64"]
    step = bare_step(World(CPU), "method.name=distill", *settings)
    network, batch = step.state.network, random_batch(step)
    method, (teacher, _) = network.method, dist_ssl.load_backbone(vit)
    method.set_centres(*torch.randn(2, teacher.num_features))
    assert batch.pixels[0].shape[1] == max(size, 32)

    def given(side, mean, std):
        images = batch.pixels[0].permute(0, 3, 1, 2).double() / 255
        images = F.interpolate(images, side, mode="bilinear", antialias=True)
        mean, std = torch.tensor([mean, std], dtype=torch.float64)[..., None, None]
        return (images - mean) / std

    tokens = teacher.double().forward_features(given(32, [0.2, 0.5, 0.7], [0.5, 0.3, 0.1]))
    maps = given(size, step.state.spec.mean, step.state.spec.std)
    for layer in list(network.backbone)[:-2]:
        maps = layer(maps)
    wanted = (tokens[:, 1:] - method.patch_centre).unflatten(1, (4, 4)).permute(0, 3, 1, 2)
    wanted = F.interpolate(wanted, size // 8, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    pooled = F.cosine_similarity(method.projector(maps.mean((2, 3))), tokens[:, 0] - method.centre)
    patches = F.cosine_similarity(method.patch_projector(maps.permute(0, 2, 3, 1)), wanted, 3)
    assert_close(step(batch).loss, 1 - pooled.mean() + 0.5 * (1 - patches.mean()))


def test_the_teacher_stays_out_of_checkpoints_and_may_not_change(tmp_path, shards, vit):
    teacher = tmp_path / "teacher.safetensors"
    teacher.write_bytes(vit.read_bytes())
    distil(tmp_path / "run", shards, teacher, **{"train.stop_at_step": 1})
    parts = {".".join(key.split(".")[:2]) for key in final_state(tmp_path / "run")}
    assert {name for name in parts if not name.startswith("backbone.")} == {
        "method.projector",
        "method.centre",
    }
    with safetensors.safe_open(vit, "pt") as file:
        tensors, metadata = safetensors.torch.load_file(vit), file.metadata()
    tensors["pos_embed"][0, 0, 0] += 1e-3
    safetensors.torch.save_file(tensors, teacher, metadata)
    with pytest.raises(UserError, match="have changed since this run began"):
        distil(tmp_path / "run", shards, teacher)
    teacher.write_bytes(vit.read_bytes())
    assert distil(tmp_path / "run", shards, teacher).state == "finished"


def write_tiles(folder, bands, top):
    folder.mkdir()
    for number, tile in enumerate(np.random.default_rng(0).integers(0, top, (16, 16, 16, bands))):
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(folder / f"{number}.tif", tile.astype(np.uint16), **options)
    return folder


def test_teachers_of_photos_and_of_sensors_on_many_bands(tmp_path, shards, vit):
    bright, dim = write_tiles(tmp_path / "a", 5, 4000), write_tiles(tmp_path / "b", 5, 1000)
    first = distil(tmp_path / "first", bright, vit)
    teacher, preprocess = dist_ssl.load_backbone(first.path)
    with torch.no_grad():
        centre = teacher(torch.stack(list(map(preprocess, dim.iterdir())))).mean(0)
    for form in ("once", "each_view"):
        distil(tmp_path / form, dim, first.path, **{"method.teacher_pass": form})
        assert_close(final_state(tmp_path / form)["method.centre"], centre, rtol=0, atol=1e-5)
    for data, bands in ((shards, None), (dim, [0, 1])):
        with pytest.raises(UserError, match=r"was trained on 5 channel.* and this run has"):
            distil(tmp_path / "refused", data, first.path, **{"data.bands": bands})


def test_views_reach_a_sensors_teacher_on_its_own_scale(tmp_path):
    bright, dim = write_tiles(tmp_path / "a", 2, 4000), write_tiles(tmp_path / "b", 2, 1000)
    teacher = run(tmp_path / "teacher", bright).path
    settings = ["method.name=distill", f"method.teacher={teacher}", f"data.train={dim}"]
    config = load_config(TINY, [*settings, "method.teacher_pass=each_view"])
    world = World(CPU)
    dataset = open_dataset(Search(config.data.train, config.data), world)
    state = set_up(config, dataset, Origin(), Hardware(config.train, CPU), world).step.state
    module, preprocess = dist_ssl.load_backbone(teacher)
    assert state.spec.pixels.ranges != preprocess.spec.pixels.ranges
    ours, theirs = (
        prepare(dim / "0.tif")[None] for prepare in (Preprocess(state.spec, "crop"), preprocess)
    )
    assert_close(state.network.frozen_teacher.of_views(ours).pooled, module(theirs).detach())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method.teacher": "runs/none"}, "method.teacher: /.*runs/none does not exist"),
        ({"method.teacher": "timm/resnet1"}, "method.teacher: timm has no model"),
        ({"method.teacher": TEACHER / "backbone.safetensors"}, "never cause an import"),
        ({"method.teacher_size": 30}, "Set method.teacher_size to 24 or 32"),
        (
            {"method.teacher": CONVNEXT, "method.teacher_size": 8},
            r"cannot take views of 8 px.*Change method\.teacher_size to suit it\.$",
        ),
        (
            {"model.backbone": "tests.rigs.plugins:Awkward", "method.teacher_pass": "each_view"},
            "Awkward gives no square grid.*method.patch_weight=0",
        ),
        ({**VIT, "views.size": 20}, "Set views.size to 16 or 24"),
    ],
)
def test_mistakes_are_named(tmp_path, shards, vit, settings, words):
    if settings.get("method.teacher") == CONVNEXT:
        own = {"model.backbone": CONVNEXT, "views.size": 32}
        settings = settings | {"method.teacher": run(tmp_path / "teacher", shards, **own).path}
        tmp_path = tmp_path / "student"
    with pytest.raises(UserError, match=words):
        distil(tmp_path, shards, vit, **settings)
