"""Images with masks that their pixels give away."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.rigs import files

TINTS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200]], np.uint8)


def sample(seed, size=(32, 24)):
    """A noisy image and its `(H, W)` mask: blocks of three classes, and an unlabelled corner."""
    random = np.random.default_rng(seed)
    blocks = Image.fromarray(random.integers(0, 3, (3, 4)).astype(np.uint8))
    mask = np.array(blocks.resize(size, Image.Resampling.NEAREST))
    image = TINTS[mask] + random.integers(0, 40, (*mask.shape, 3), np.uint8)
    mask[:2, :3] = 255
    return Image.fromarray(image), mask


def png(mask):
    return files.encode(Image.fromarray(mask))


def write_masked(folder, count, first_seed=0, sizes=((32, 24),)):
    """As `images/` and `masks/`."""
    for name in ("images", "masks"):
        Path(folder, name).mkdir(parents=True)
    for number in range(count):
        image, mask = sample(first_seed + number, sizes[number % len(sizes)])
        image.save(Path(folder, "images", f"{number:03d}.png"))
        Path(folder, "masks", f"{number:03d}.png").write_bytes(png(mask))
    return Path(folder)
