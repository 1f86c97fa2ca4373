"""The manual's commands and snippets, read from its pages and run at a tiny size.

Each page starts in a new folder that has the inputs of `write_inputs`, and its blocks run in order.
Commands for torchrun run on one rank here, since other tests hold that ranks change nothing.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import yaml

import dist_ssl
from dist_ssl.config.loading import load_config
from tests.rigs import files, manual, masked, scenes
from tests.rigs.jobs import ROOT, Job

# Every other page runs, but for docs/launch, whose blocks need a cluster or a container.
RECORDS_OF_MEASUREMENTS = ("results.md", "performance.md")
# Every other line of a `sh` block runs.
LEFT_OUT = {
    "installs, or has a test of its own": r"make (demo|test)|pip |source ",
    "is a benchmark": r"make bench |python -m benchmarks",
    "needs an account": r"wandb |dist-ssl dashboard |aws ",
}
BUCKETS = ROOT / "docs/buckets.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_page_runs(tmp_path):
    pages = [page for page in PAGES if page != BUCKETS and page.name not in RECORDS_OF_MEASUREMENTS]
    Job(pages, tmp_path, target=run_pages).succeeds()
    assert len(list(tmp_path.glob("README/segmented/_masks/holiday/*.png"))) == 12
    assert (tmp_path / "sensors/scene-classes/_masks/scene.tif").exists()
    assert (tmp_path / "sensors/maps/slide.features.png").exists()


def test_the_page_on_buckets_runs(tmp_path, s3):
    Job([BUCKETS], tmp_path, target=run_pages).succeeds()
    assert s3.direct.exists("bucket/models/a.safetensors")


def run_pages(pages, folder):
    manual.shrink_everything(folder / "hub")
    write_inputs(folder / "inputs")
    for page in pages:
        os.chdir(shutil.copytree(folder / "inputs", folder / page.stem))
        module = manual.new_module()
        for block in manual.blocks(page):
            print(f"=== {page.name}, line {block.line}", file=sys.stderr)
            run_block(block, module)


def run_block(block, module):
    manual.save_if_named(block)
    match block.language:
        case "sh":
            for command in manual.commands(block):
                if not re.match("|".join(LEFT_OUT.values()), command):
                    manual.run_command(command)
        case "python":
            manual.run_python(block, module)
        case "yaml":
            load_config(yaml.safe_load(block.text), {"data.train": "photos"})
        case other:
            assert other == "text", f"no rule for a block of {other!r}"


def write_inputs(folder):
    """What the pages take the reader to have."""
    folder.mkdir()
    os.chdir(folder)
    files.write_photos("photos", 12, classes=["holiday"])
    files.write_photos("labelled", 12, first_seed=100)
    files.picture(0).save("photo.jpg")
    for number, split in enumerate(("train", "val", "test"), 2):
        files.write_photos(f"pets/{split}", 12, first_seed=100 * number)
        masked.write_masked(f"roads/{split}", 6, first_seed=100 * number)
    images = sorted(files.write_photos("flickr/images", 18).rglob("*.png"))
    rows = [f"{image.relative_to('flickr')},a {image.parent.name} {image.stem}" for image in images]
    for split, part in (("train", rows[:12]), ("test", rows[12:])):
        Path(f"flickr/{split}.csv").write_text("\n".join(["image,caption", *part]))
    write_sensor_images()
    for source, shards in (("pets/train", "train"), ("pets/test", "test"), ("photos", "new")):
        manual.run_command(f"dist-ssl pack {source} shards/{shards}")
    settings = {"data.train": "photos", "model.backbone": "resnet18", "run_dir": "runs/example"}
    dist_ssl.train("cifar10/quick", settings)


def write_sensor_images():
    image, mask = masked.sample(0, (224, 224))
    scenes.write_slide("slide.svs", np.tile(image, (2, 2, 1)))
    for name in ("scene.tif", "land/images/a.tif"):
        scenes.write_scene(name, np.asarray(image))
    scenes.write_scene("land/masks/a.tif", mask)
    for number in range(8):
        scenes.write_scene(f"tiles/{number:04d}.tif", scenes.noise((64, 64, 6), "u2", number, 9000))
    for number, split in enumerate(("train", "test")):
        voxels = scenes.noise((24, 24, 4), "i2", number, 900)
        scenes.write_volume(f"mri/{split}/images/{number}.nii.gz", voxels)
        scenes.write_volume(f"mri/{split}/labels/{number}.nii.gz", (voxels > 450).astype("u1"))
