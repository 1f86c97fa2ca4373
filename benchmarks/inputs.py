"""The images that benchmarks read: the user's if given, else made up."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from dist_ssl.data.catalogue.pack import pack
from tests.rigs.files import picture


@dataclass(frozen=True)
class ImageSet:
    folder: Path
    shards: Path


@dataclass
class Inputs:
    scratch: Path
    cifar_folder: Path | None
    photo_folder: Path | None
    repeats: int
    # By contender, the layouts that were named, and so need no search.
    layouts: dict[str, str] = field(default_factory=dict)
    captions_folder: Path | None = None
    masks_folder: Path | None = None

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def small_files(self) -> list[Path]:
        return self._files(self.cifar_folder, (32, 32), 1000)

    @cached_property
    def photo_files(self) -> list[Path]:
        return self._files(self.photo_folder, (500, 375), 64)

    @cached_property
    def small(self) -> ImageSet:
        return self.packed(self.small_files, 50_000)

    def linked(self, files: list[Path], count: int, classes: int = 100) -> Path:
        """A folder of `count` images, which repeats `files` as needed."""
        folder = self.new_folder()
        for number, file in zip(range(count), cycle(files)):
            link = folder / str(number % classes) / f"{number}.jpg"
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(file.absolute())
        return folder

    def packed(self, files: list[Path], count: int) -> ImageSet:
        images = ImageSet(self.linked(files, count), self.new_folder())
        pack(images.folder, images.shards, shard_size=1000, max_side=None)
        return images

    def _files(self, given: Path | None, size: tuple[int, int], count: int) -> list[Path]:
        if given:
            return sorted(
                path for path in given.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
            )
        print(f"(made-up JPEGs of {size[0]} x {size[1]} px)")
        folder, generator = self.new_folder(), np.random.default_rng(0)
        for number in range(count):
            grainy = picture(number, size) + generator.normal(0, 12, (size[1], size[0], 3))
            Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(
                folder / f"{number}.jpg", quality=92
            )
        return sorted(folder.iterdir())
