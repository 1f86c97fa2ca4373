import io
import json
import os
import signal
from pathlib import Path

import pytest
import webdataset
from PIL import Image

from dist_ssl.data.catalogue import pack as pack_module
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.errors import UserError
from tests.rigs import files, jobs
from tests.rigs.catalogue import dataset, images
from tests.rigs.jobs import Job
from tests.rigs.runs import contents


def by_webdataset(folder):
    return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False))


def test_webdataset_reads_original_bytes_paths_and_classes(tmp_path, photos):
    assert (
        "90 images into 3 shards"
        in Job("pack", photos, tmp_path, "--shard-size", 40).succeeds().stdout
    )
    samples = by_webdataset(tmp_path)
    meta = [json.loads(sample["json"]) for sample in samples]
    paths = [fields["path"] for fields in meta]
    assert (
        sorted(paths)
        == sorted(str(path.relative_to(photos)) for path in photos.rglob("*.png"))
        != paths
    )
    for sample, fields in zip(samples, meta, strict=True):
        assert sample["png"] == (photos / fields["path"]).read_bytes()
        assert files.CLASSES[int(sample["cls"])] == fields["class_name"] == fields["path"][:3]
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [shard["samples"] for shard in manifest["shards"]] == [40, 40, 10]
    assert "90 samples in 3 shards" in Job("index", tmp_path).succeeds().stdout


def test_the_same_bytes_alone_and_in_parallel(tmp_path, photos, monkeypatch):
    pack(photos, tmp_path / "alone", 25, None)
    monkeypatch.setattr(pack_module, "_BYTES_WORTH_A_WORKER", 1)
    pack(photos, tmp_path / "parallel", 25, None)
    alone, parallel = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("alone", "parallel")
    )
    assert alone == parallel and len(alone) == 5


def test_a_folder_as_people_have_it(tmp_path, capsys):
    folder, exif = tmp_path / "photos", Image.Exif()
    exif[0x0112] = 6
    small = files.encode(files.picture(0))
    for name, content in {
        "a/big.JPEG": files.encode(files.picture(1, (400, 200)), "JPEG", exif=exif),
        "a/deeper/really-a-png.jpg": small,
        os.fsdecode(b"b/caf\xe9.png"): small,
        "loose.png": small,
        "b/\x1b[31mempty.jpg": b"",
        "b/._fork.png": b"junk",
        "b/notes.txt": b"junk",
        ".hidden/x.png": small,
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "a/loop").symlink_to(folder)
    pack(folder, tmp_path / "out", 10, max_side=50)
    assert capsys.readouterr().err == "Left out b/\\x1b[31mempty.jpg: it is empty.\n"
    samples = {
        json.loads(sample["json"])["path"]: sample for sample in by_webdataset(tmp_path / "out")
    }
    assert len(samples) == 4 and "cls" not in samples["loose.png"]
    assert samples["a/deeper/really-a-png.jpg"]["png"] == small
    shrunk = Image.open(io.BytesIO(samples["a/big.JPEG"]["jpg"]))
    assert shrunk.size == (25, 50) and not shrunk.getexif()


def test_names_with_dots_stay_apart(tmp_path):
    names = ["v1.0/a.b.jpg", "v1.0/a.c.jpg", "v1.0/a.jpg", "v1.0/a.png", "v1.1/x.d/a.b.jpg"]
    originals = {name: files.encode(files.picture(seed)) for seed, name in enumerate(names)}
    for name, content in originals.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    pack(tmp_path / "in", tmp_path / "out.v2", 10, None)
    samples = {
        json.loads(sample["json"])["path"]: sample for sample in by_webdataset(tmp_path / "out.v2")
    }
    assert {name: sample["png"] for name, sample in samples.items()} == originals
    assert [int(samples[name]["cls"]) for name in names] == [0, 0, 0, 0, 1]
    assert json.loads(samples[names[-1]]["json"])["class_name"] == "v1.1"
    assert sorted(images(dataset(str(tmp_path / "out.v2")))) == sorted(originals.values())


def test_nothing_is_overwritten(tmp_path, photos):
    pack(photos, tmp_path, 50, None)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="already holds shards"):
        pack(photos, tmp_path, 10, None)
    assert contents(tmp_path) == before


def die_at_the_second_shard(*args):
    write = pack_module._write_shard

    def write_or_die(job, store):
        return os.kill(os.getpid(), signal.SIGKILL) if job.first_key else write(job, store)

    pack_module._write_shard = write_or_die
    jobs.run_cli(*args)


def test_an_interrupted_pack_does_not_pass_for_whole(tmp_path, photos):
    assert Job(
        "pack", photos, tmp_path, "--shard-size", 40, target=die_at_the_second_shard
    ).wait() == [-9]
    assert "has not finished" in Job("index", tmp_path).fails()
    assert [Path(shard.url).exists() for shard in pack(photos, tmp_path, 50, None)] == [True, True]
    assert len(list(tmp_path.iterdir())) == 3
