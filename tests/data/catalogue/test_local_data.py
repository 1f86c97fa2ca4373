"""Training on shards and folders as they come, and as they go bad."""

import json
import re
import shlex
import shutil

import pytest
import webdataset

from dist_ssl.data.catalogue import tars
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.errors import UserError
from dist_ssl.runs import checkpoints
from tests.rigs import files
from tests.rigs.catalogue import dataset
from tests.rigs.jobs import Job, column, status, wait_for_step
from tests.rigs.runs import LONG, TINY, assert_same_state, contents, train


def advised_override(message):
    return shlex.split(re.search(r"adding (.*)", message)[1])[0]


def test_every_way_to_name_the_same_shards(tmp_path, shards):
    before = contents(shards)
    Job("index", shards, "--manifest", tmp_path / "set.json").succeeds()
    forms = [
        f"{shards}/*.tar",
        f"{shards}/{{000..003}}.tar",
        f"file://{shards}/",
        str(tmp_path / "set.json"),
    ]
    forms.append([f"{shards}/000.tar", f"{shards}/00[1-3].tar"])
    assert {dataset(form).fingerprint() for form in forms} == {dataset(str(shards)).fingerprint()}
    assert contents(shards) == before
    for form, words in (
        ([str(shards)] * 2, "listed twice"),
        ("s-{0..9999999999}.tar", "more than"),
    ):
        with pytest.raises(UserError, match=words):
            dataset(form)


@pytest.mark.parametrize("kind", ["manifest", "open_clip", "timm", "img2dataset", "indexed before"])
def test_known_counts_need_no_pass(tmp_path, monkeypatch, kind):
    counts = [3, 5, 4]
    files.write_shards(tmp_path, counts)
    if kind == "manifest":
        Job(
            "index",
            tmp_path,
            "--manifest",
            tmp_path / "manifest.json",
            env={"XDG_CACHE_HOME": "/dev/null"},
        ).succeeds()
    elif kind == "open_clip":
        (tmp_path / "sizes.json").write_text(
            json.dumps({f"{n:03d}.tar": str(count) for n, count in enumerate(counts)})
        )
    elif kind == "timm":
        split = {"filenames": ["002.tar", "000.tar", "001.tar"], "shard_lengths": [4, 3, 5]}
        (tmp_path / "_info.json").write_text(json.dumps({"splits": {"train": split, "val": {}}}))
    elif kind == "img2dataset":
        for number, count in enumerate(counts):
            (tmp_path / f"{number:03d}_stats.json").write_text(
                json.dumps({"count": 9, "successes": count})
            )
    else:
        dataset(str(tmp_path))
    scans, scan = [], tars.scan
    monkeypatch.setattr(tars, "scan", lambda *args: scans.append(1) or scan(*args))
    assert dataset(str(tmp_path)).counts.tolist() == counts
    assert len(scans) == (kind in ("open_clip", "timm", "img2dataset"))


def test_a_wrong_count_is_found_when_the_shard_arrives(tmp_path):
    data = files.write_shards(tmp_path / "data", [20, 20])
    (data / "sizes.json").write_text('{"000.tar": 20, "001.tar": 25}')
    message = train(tmp_path / "run", data).fails()
    assert "001.tar holds 20 samples where 25" in message and "dist-ssl index" in message


@pytest.mark.parametrize("counts", [[128], [5, 0, 17, 106]])
def test_few_or_uneven_shards_on_two_ranks_with_two_workers(tmp_path, counts):
    data = files.write_shards(tmp_path / "data", counts)
    settings = ["data.workers=2", "train.batch_size=16", "train.steps=16", "eval.every_epochs=0"]
    train(tmp_path / "run", data, *settings, ranks=2).succeeds()
    keys = [key for batch in column(tmp_path / "run", "keys") for key in batch]
    assert len(set(keys[:128])) == len(set(keys[128:])) == 128 and keys[:128] != keys[128:]


def test_webdatasets_own_shards_with_the_same_keys_in_each(tmp_path):
    for shard in range(2):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tgz")) as writer:
            for key in range(14):
                writer.write(
                    {"__key__": f"k{key}", "jpg": files.picture(20 * shard + key), "txt": "hi"}
                )
    train(
        tmp_path / "run", tmp_path / "*.tgz", "train.steps=2", f"data.cache_dir={tmp_path}/cache"
    ).succeeds()
    keys = [key for batch in column(tmp_path / "run", "keys") for key in batch]
    assert sorted(keys) == sorted(f"k{key}" for key in [*range(14)] * 2)


def test_bad_images_are_counted_named_once_and_replaced_alike(tmp_path):
    data = files.write_shards(tmp_path / "data", [28, 28], bad={3, 40})
    log = train(tmp_path / "one", data, "train.precision=fp64").succeeds().stderr
    assert log.count("0003 in 000.tar") == log.count("0040 in 001.tar") == 1
    train(
        tmp_path / "two",
        data,
        "train.precision=fp64",
        "train.stop_at_step=5",
        "data.workers=1",
        ranks=2,
    ).succeeds()
    assert (
        "0003"
        not in train(tmp_path / "two", data, "train.precision=fp64", ranks=3).succeeds().stderr
    )
    for name in ("keys", "bad_samples"):
        assert column(tmp_path / "one", name) == column(tmp_path / "two", name)
    assert column(tmp_path / "one", "bad_samples")[-1] == 2
    assert_same_state(tmp_path / "one", tmp_path / "two", 1e-8)
    for name, bad in (("many", range(11)), ("all", range(56))):
        data = files.write_shards(tmp_path / name, [28, 28], bad=set(bad))
        assert "1%" in train(tmp_path / f"{name}-run", data, ranks=2).fails()


@pytest.mark.parametrize("harm", ["gone", "cut", "replaced"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_shard_goes_bad_on_day_three(tmp_path, photos, harm, packed):
    data, run = tmp_path / "data", tmp_path / "run"
    pack(photos, data, 30, None) if packed else files.write_shards(data, [30] * 3)
    first, victim, _ = sorted(data.glob("*.tar"))
    lost = {sample["__key__"] for sample in webdataset.WebDataset(str(victim), shardshuffle=False)}
    with train(run, data, *LONG, ranks=2) as job:
        wait_for_step(run, 3)
        if harm == "gone":
            victim.unlink()
        else:
            victim.write_bytes(first.read_bytes()[: 10240 if harm == "cut" else None])
        override = advised_override(job.fails())
    step = status(run)["step"]
    assert override == f"data.skip_shards=[{victim.name}]" and list(checkpoints.saved(run)) == [
        step
    ]
    assert advised_override(train(run, data, *LONG).fails()) == override
    train(run, data, *LONG, override, f"train.stop_at_step={step + 7}").succeeds()
    later = column(run, "keys")[step:]
    assert list(map(len, later)) == [14] * 7 and not lost & {
        key for batch in later for key in batch
    }


def test_skipping_a_shard_keeps_the_places_of_the_others(tmp_path, shards, unbroken):
    train(tmp_path, shards, "data.skip_shards=[002.tar]").succeeds()
    pairs = zip(*(sum(column(run, "keys"), []) for run in (unbroken, tmp_path)), strict=True)  # noqa: RUF017
    assert all((before == after) != (33 <= int(before) < 40) for before, after in pairs)


def test_a_damaged_shard_can_be_skipped_from_the_start(tmp_path):
    data = files.write_shards(tmp_path / "data", [9, 20])
    (data / "000.tar").write_bytes(b"junk")
    override = advised_override(train(tmp_path / "run", data).fails())
    assert "20 samples" in train(tmp_path / "run", data, override).succeeds().stderr


def test_photos_beside_a_tar_are_not_silently_passed_over(tmp_path):
    files.write_shards(files.write_photos(tmp_path, 11), [1])
    with pytest.raises(UserError, match="both shards and images"):
        dataset(str(tmp_path))


def test_a_plain_folder_is_mixed_and_a_change_is_noticed(tmp_path, photos):
    folder = shutil.copytree(photos, tmp_path / "photos")
    command = ["train", TINY, f"data.train={folder}", "data.lanes=1"]
    Job(*command, "train.stop_at_step=4", cwd=tmp_path).succeeds()
    (run,) = (tmp_path / "runs").iterdir()
    assert all(len({key[:3] for key in batch}) > 1 for batch in column(run, "keys"))
    files.picture(999).save(folder / "ant/000.png")
    assert "data.train is not the data" in Job(*command, cwd=tmp_path).fails()
    train(run, photos, "data.lanes=1").succeeds()
    with train(tmp_path / "live", folder, *LONG) as job:
        wait_for_step(tmp_path / "live", 1)
        (folder / "bee/001.png").unlink()
        assert "bee/001.png was changed or removed" in job.fails()
