"""What version 0.1.0 began keeps its samples, whatever else lies among its data.

`released/` holds what that version made of `write_data`: a manifest, a run paused at step 3, the
metrics of the same run unbroken, and an embedding folder less its last part. Only the paths in
them were shortened. Never make them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import dist_ssl
from tests.rigs import files
from tests.rigs.catalogue import dataset, images

RELEASED = Path(__file__).with_name("released")


def write_data(root):
    def image(seed):
        return b"P6 8 8 255\n" + bytes((seed * 37 + n * n * (seed + 1)) % 251 for n in range(192))

    (root / "shards").mkdir(parents=True)
    members = [("lone.npy", b"array"), ("scan.dcm", b"scan")]
    for n in range(6):
        members += [(f"{n}.image.ppm", image(n)), (f"{n}.mask.ppm", image(n + 6))]
        members += [(f"{n}.cls", b"%d" % (n % 2)), (f"{n}.npy", b"embedding")]
    (root / "shards/0.tar").write_bytes(files.tar_bytes(members))
    others = {"0/lone.npy": b"array", "1/scan.dcm": b"scan", "notes.parquet": b"PAR1"}
    others["metadata.csv"] = b"file_name,label\n0/0.ppm,b\n1/1.ppm,a\n"
    for name, content in ({f"{n % 2}/{n}.ppm": image(n + 12) for n in range(8)} | others).items():
        (root / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "folder" / name).write_bytes(content)
    return root / "folder", root / "shards"


def test_a_stored_run_and_embedding_folder_keep_their_samples_and_labels(tmp_path):
    folder, shards = write_data(tmp_path)
    stored = shutil.copytree(RELEASED, tmp_path / "stored")
    dist_ssl.embed(stored / "run", folder, stored / "vectors", {"eval.part_size": 5})
    table = pq.read_table(stored / "vectors").to_pydict()
    assert table["path"] == sorted(f"{n % 2}/{n}.ppm" for n in range(8))
    assert table["class_name"] == [path[0] for path in table["path"]]
    places = {"run_dir": stored / "run", "data.train": [folder, shards]}
    places |= {"eval.train": shards, "eval.test": folder}
    # The second launch starts from today's record.
    for pause in (4, None):
        run = dist_ssl.train(stored / "run/config.yaml", places | {"train.stop_at_step": pause})
    unbroken = list(map(json.loads, (RELEASED / "unbroken.jsonl").read_text().splitlines()))
    ours, theirs = ([row for row in rows if "loss" in row] for rows in (run.metrics, unbroken))
    assert [row["keys"] for row in ours] == [row["keys"] for row in theirs]
    np.testing.assert_allclose([row["loss"] for row in ours], [row["loss"] for row in theirs], 1e-6)
    ours, theirs = (
        [row for row in rows if "knn_top1" in row][-1] for rows in (run.metrics, unbroken)
    )
    assert (ours["step"], ours["knn_top1"]) == (theirs["step"], theirs["knn_top1"])


def test_a_stored_manifest_keeps_its_samples_until_a_member_is_named(tmp_path):
    _, shards = write_data(tmp_path)
    assert len(dataset(str(shards))) == 8  # All but the masks and the embeddings.
    shutil.copy(RELEASED / "manifest.json", shards)
    (entry,) = json.loads((shards / "manifest.json").read_text())["shards"]
    opened = dataset(str(shards), thorough=True)
    assert (len(images(opened)), opened.shards[0].digest) == (12, entry["digest"])
    assert dataset(str(shards), opened).fingerprint() == opened.fingerprint()
    assert len(images(dataset(str(shards), member="image.ppm"))) == 6
