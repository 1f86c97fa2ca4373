"""CIFAR-10's folders as 16-bit TIFFs of 12-bit values, packed into shards.

    python -m benchmarks.deep_cifar cifar10 cifar12
    python -m benchmarks.deep_cifar cifar10 cifar6 --bands 6

With more than three bands, the picture is in the last three and the others hold noise.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image


def convert(photos: Path, tiles: Path, bands: int, generator: np.random.Generator) -> None:
    for path in sorted(photos.glob("*/*.jpg")):
        colours = np.rint(np.asarray(Image.open(path).convert("RGB")) * (4095 / 255))
        noise = generator.integers(0, 4096, (*colours.shape[:2], bands - 3))
        target = tiles / path.relative_to(photos).with_suffix(".tif")
        target.parent.mkdir(exist_ok=True)
        tifffile.imwrite(
            target,
            np.dstack([noise, colours]).astype(np.uint16),
            photometric="rgb" if bands == 3 else "minisblack",
            planarconfig="contig",
            metadata=None,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="holds train/CLASS/*.jpg and test/CLASS/*.jpg")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bands", type=int, default=3)
    arguments, generator = parser.parse_args(), np.random.default_rng(0)
    for split in ("train", "test"):
        with tempfile.TemporaryDirectory() as tiles:
            convert(arguments.source / split, Path(tiles), arguments.bands, generator)
            pack = [sys.executable, "-m", "dist_ssl", "pack", tiles, arguments.out / split]
            subprocess.run(pack, check=True)


if __name__ == "__main__":
    main()
