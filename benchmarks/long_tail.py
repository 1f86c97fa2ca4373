"""Links a 100:1 long-tailed subset of a folder of classes: python -m benchmarks.long_tail IN OUT"""

import sys
from pathlib import Path


def main(source: Path, out: Path) -> None:
    classes = sorted(entry for entry in source.absolute().iterdir() if entry.is_dir())
    for number, folder in enumerate(classes):
        images = sorted(folder.iterdir())
        (out / folder.name).mkdir(parents=True)
        for image in images[: round(len(images) * 0.01 ** (number / (len(classes) - 1)))]:
            (out / folder.name / image.name).symlink_to(image)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
