"""Named parts of CIFAR-10 and of the demo's Fashion-MNIST. Tune only on a `-validation` one."""

from pathlib import Path
from typing import NamedTuple

from dist_ssl.data.catalogue import manifest
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.demo import write_sample

ALL = slice(None)
# A split, and which images of each of its classes.
Part = tuple[str, slice]


class Subset(NamedTuple):
    # Trained on, and with its labels the bank of kNN.
    train: Part
    test: Part
    neighbours: int = 20


SUBSETS = {
    "cifar": Subset(("train", ALL), ("test", ALL), 200),
    "cifar-validation": Subset(("train", slice(4500)), ("train", slice(4500, None)), 200),
    "cifar-20000": Subset(("train", slice(2000)), ("test", ALL)),
    "cifar-5000": Subset(("train", slice(500)), ("test", slice(200))),
    "cifar-5000-validation": Subset(("train", slice(500, 1000)), ("train", slice(4500, None))),
    "cifar-3000": Subset(("train", slice(300)), ("test", slice(200))),
    "cifar-3000-validation": Subset(("train", slice(300, 600)), ("train", slice(600, 800))),
    "cifar-1000": Subset(("train", slice(100)), ("test", slice(200))),
    "cifar-1000-validation": Subset(("train", slice(4000, 4100)), ("train", slice(4100, 4250))),
    "fashion-1000": Subset(("train", slice(100)), ("test", ALL)),
    "fashion": Subset(("train", ALL), ("test", ALL)),
    "fashion-validation": Subset(("train", slice(450)), ("train", slice(450, None))),
    "fashion-3000": Subset(("train", slice(300)), ("test", ALL)),
    "fashion-3000-validation": Subset(("train", slice(300, None)), ("train", slice(300))),
}


class Folders(NamedTuple):
    """Each holds `train` and `test`."""

    images: Path
    shards: Path


def prepared(name: str, cifar: Path | None, home: Path) -> Folders:
    """Made in `home`, unless it is there already. `cifar` holds train/CLASS and test/CLASS."""
    folders = Folders(home / name / "images", home / name / "shards")
    for role, (split, chosen) in zip(("train", "test"), SUBSETS[name], strict=False):
        if (folders.shards / role / manifest.NAME).exists():
            continue
        for source in _source(name, split, cifar, home).absolute().iterdir():
            (folder := folders.images / role / source.name).mkdir(parents=True, exist_ok=True)
            for image in sorted(source.iterdir())[chosen]:
                if not (link := folder / image.name).exists():
                    link.symlink_to(image)
        pack(folders.images / role, folders.shards / role, shard_size=1000, max_side=None)
    return folders


def _source(name: str, split: str, cifar: Path | None, home: Path) -> Path:
    if name.startswith("fashion"):
        write_sample(split, folder := home / "fashion-mnist" / split)
        return folder
    if not cifar:
        raise SystemExit("Give --cifar, the folder that holds CIFAR-10's train and test.")
    return cifar / split
