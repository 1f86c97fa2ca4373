"""Before any work, what reading the data comes to is checked and shown."""

import html
import shutil

import numpy as np
import pytest
from PIL import Image

import dist_ssl
from dist_ssl import UserError
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.evaluation import probe
from tests.rigs import files
from tests.rigs.catalogue import dataset
from tests.rigs.jobs import Job
from tests.rigs.pixels import checked, scenes
from tests.rigs.runs import TINY

QUICK = {"train.steps": 1, "train.batch_size": 4, "log.health": False}
SUPCON = {"method.name": "supcon", "log.pictures": False}


def train(run_dir, data, settings, **given):
    return dist_ssl.train(
        TINY, QUICK | {"run_dir": run_dir, "data.train": data} | settings, **given
    )


def write_arrays(folder, images):
    for number, image in enumerate(images):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / "ab"[number % 2] / f"{number}.npy", image)
    return folder


def test_the_log_and_the_reports_first_picture_show_how_the_data_was_read(tmp_path, capsys):
    folder = write_arrays(tmp_path / "<b>train", scenes(2))
    (folder / "notes.txt").touch()
    run = train(tmp_path / "run", folder, {})
    line = (
        f"Data: 16 images in {folder}; split train; 2 classes from sub-folders (a, b); "
        "passed over 1 .txt file."
    )
    page = (run.path / "report.html").read_text()
    assert line in capsys.readouterr().err and "<b>train" not in page
    first = html.unescape(page[: page.index("<img")])
    assert line in first and "Pixels: 2 channels of uint16; range " in first
    sheet = np.asarray(Image.open(run.path / "pictures/data.jpg"))
    assert sheet.shape[0] == 3 * 100 - 4 and sheet[100:196, :96].std() > 30


def test_flat_views_stop_every_command(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_LEAST_STEPS", 1)
    run = train(tmp_path / "run", write_arrays(tmp_path / "good", scenes(2)), {})
    dim = write_arrays(tmp_path / "dim", scenes(2, 0, 30))
    flat = r"flat in the range .*\.npy has values from .*data\.allow_flat=true"
    with pytest.raises(UserError, match=flat):
        dist_ssl.evaluate(run, {"eval.train": tmp_path / "good", "eval.test": dim})
    with pytest.raises(UserError, match=flat):
        dist_ssl.embed(run, dim, tmp_path / "vectors")
    assert dist_ssl.embed(run, dim, tmp_path / "vectors", {"data.allow_flat": True}).rows == 16
    with pytest.raises(UserError, match=flat):
        train(tmp_path / "more", dim, {"train.continue_from": run.path})
    doctor = Job("doctor", TINY, f"data.train={dim}", "data.value_range=[99,100]", cwd=tmp_path)
    assert "problem" in doctor.fails() and "are flat" in doctor.stdout


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data.member": ["jpg", "txt"], "data.pairs": True}, "data.member names txt"),
        ({"data.member": ["jpg", "pgn"]}, "data.member names pgn"),
        ({"data.pairs": True}, "no sample has two images"),
        ({"data.label_field": "kind"}, "simclr trains with no labels"),
        (SUPCON | {"data.label_field": "kind"}, "no image has a label in such"),
    ],
)
def test_an_input_that_would_go_unused_is_refused(tmp_path, settings, words):
    image = files.encode(files.picture(0))
    members = [(f"{key}.{ending}", image) for key in range(4) for ending in ("jpg", "txt")]
    (tmp_path / "a.tar").write_bytes(files.tar_bytes(members))
    data = {key[5:]: value for key, value in settings.items() if key.startswith("data.")}
    with pytest.raises(UserError, match=words):
        checked(dataset(f"{tmp_path}/a.tar", **data), settings)


def test_members_may_each_be_in_some_shards_only(tmp_path):
    for ending in ("jpg", "png"):
        members = [(f"0.{ending}", files.encode(files.picture(0)))]
        (tmp_path / f"{ending}.tar").write_bytes(files.tar_bytes(members))
    both = ["jpg", "png"]
    assert checked(dataset(str(tmp_path), member=both), {"data.member": both}).spec.pixels.photos


def test_eval_and_embed_refuse_what_a_folder_has_no_use_for(tmp_path, unbroken, photos):
    with pytest.raises(UserError, match=r"eval\.label_field is kind, and no image"):
        dist_ssl.evaluate(unbroken, {"eval.train": photos, "eval.label_field": "kind"})
    with pytest.raises(UserError, match=r"data\.member names image\.png, and DATA has no"):
        dist_ssl.embed(unbroken, photos, tmp_path, {"data.member": "image.png"})


def test_no_image_is_scored_if_its_label_is_trained_with(tmp_path, photos, test_photos):
    pack(photos, packed := tmp_path / "packed", 50, None)
    some = shutil.copytree(test_photos, tmp_path / "some")
    shutil.copy(photos / "bee/001.png", some / "bee/copy.png")
    own = [(path, path.parent.name) for path in sorted(photos.rglob("*.png"))]
    leak = "trains with the labels of images that eval.t.* would score"
    for data, settings, given in (
        (photos, SUPCON | {"eval.train": photos}, {}),
        (photos, {"data.pairs": True, "train.batch_size": 3, "eval.train": photos}, {}),
        (packed, SUPCON | {"eval.train": test_photos, "eval.test": packed}, {}),
        (packed, SUPCON | {"eval.train": packed, "eval.test": some}, {}),
        (None, SUPCON | {"eval.train": photos}, {"dataset": own}),
    ):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with pytest.raises(UserError, match=leak):
            train(tmp_path / "run", data, settings, **given)
    # An image may be trained on without its label, and the bank may be the training data.
    apart = SUPCON | {"eval.train": photos, "eval.test": test_photos}
    run = train(tmp_path / "apart", [photos, test_photos / "ant"], apart)
    assert "knn_top1" in run.metrics[-1]
    with pytest.raises(UserError, match=leak):
        dist_ssl.evaluate(run, {"eval.test": None})


def test_pairs_that_labels_do_not_make_may_be_scored(tmp_path):
    members = [(f"{key}.cls", b"%d" % (key % 2)) for key in range(6)]
    members += [(f"{n // 2}.{'ab'[n % 2]}.png", files.encode(files.picture(n))) for n in range(12)]
    (data := tmp_path / "a.tar").write_bytes(files.tar_bytes(members))
    run = train(tmp_path / "run", data, {"data.pairs": True, "eval.train": data})
    assert "knn_top1" in run.metrics[-1]


def test_a_distillations_last_line_has_the_teachers_score(tmp_path, unbroken, photos, capsys):
    settings = {"method.name": "distill", "method.teacher": unbroken, "eval.train": photos}
    settings |= {"method.teacher_pass": "once", "train.steps": 2, "log.pictures": False}
    settings["method.out_dim"] = None
    for pause in (1, None):
        run = train(tmp_path, photos, settings | {"train.stop_at_step": pause})
    expected = [row["teacher_knn_top1"] for row in run.metrics if "knn_top1" in row]
    assert f"The teacher has {expected[0]:.1f}%." in capsys.readouterr().err.splitlines()[-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_LEAST_STEPS", 1)
        assert expected == [dist_ssl.evaluate(unbroken, {"eval.train": photos})["knn_top1"]] * 2
