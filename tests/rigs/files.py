"""Small images, folders and tar files."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("ant", "bee", "cat")


def picture(seed, size=(24, 20), label=0):
    """Smooth noise, with a tint that gives its class away in part."""
    coarse = np.random.default_rng(seed).integers(0, 200, (4, 4, 3))
    coarse[..., label % 3] += 55
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_photos(folder, count, classes=CLASSES, first_seed=0):
    for number in range(count):
        name = classes[number % len(classes)]
        path = Path(folder, name, f"{number:03d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(first_seed + number, label=CLASSES.index(name) if name in CLASSES else 0).save(path)
    return Path(folder)


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def write_shards(folder, counts, first_seed=0, bad=()):
    """Plain tars with no manifest. Keys count through all shards; those in `bad` are no images."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    first = 0
    for shard, count in enumerate(counts):
        members = []
        for key in range(first, first + count):
            image = b"junk" if key in bad else encode(picture(first_seed + key, label=key))
            members += [(f"{key:04d}.png", image), (f"{key:04d}.cls", str(key % 3).encode())]
        Path(folder, f"{shard:03d}.tar").write_bytes(tar_bytes(members))
        first += count
    return Path(folder)


def write_parquet(path, images, labels=None, names=None, row_group_size=None, **columns):
    """As the Hugging Face hub keeps them. `images` are pairs of a path and its bytes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns["image"] = [{"bytes": content, "path": name} for name, content in images]
    table = pa.table(columns | ({} if labels is None else {"label": labels}))
    if names:
        features = {"label": {"names": list(names), "_type": "ClassLabel"}}
        hub = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": hub})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)
    return Path(path)
