"""best.safetensors, and the verdict on a run."""

import shutil

import pytest
import safetensors.torch
from torch.testing import assert_close

import dist_ssl
from dist_ssl.evaluation import sets
from dist_ssl.models.weights import Weights
from dist_ssl.runs.best import find_best
from dist_ssl.runs.reporting.verdict import verdict
from dist_ssl.training.step import Step
from tests.rigs.runs import TINY, contents


@pytest.fixture
def train(tmp_path, shards, test_photos, monkeypatch):
    """Real runs of six steps, whose evaluations at every second step give `scores` in turn."""
    knn_score = sets.knn_score

    def launch(scores, settings=(), name="run"):
        def scripted(*arguments):
            return knn_score(*arguments)._replace(top1=scores.pop(0), error=1.5)

        monkeypatch.setattr(sets, "knn_score", scripted)
        common = {"run_dir": tmp_path / name, "data.train": shards, "eval.train": test_photos}
        common |= {"train.steps": 6, "eval.every_epochs": 0.5, "log.pictures": False}
        common |= {"checkpoint.every_steps": 1, "checkpoint.keep": 9}
        run = dist_ssl.train(TINY, common | dict(settings))
        assert not scores
        return run.path

    return launch


def assert_best_is(run, step, score, name="best.safetensors"):
    found, best = find_best(run)
    assert (found, best.step, best.score) == (name, step, score)
    expected = dist_ssl.load_backbone(run / f"checkpoints/step-{step:08d}")[0].state_dict()
    assert_close(dist_ssl.load_backbone(run / name)[0].state_dict(), expected, rtol=0, atol=0)


def test_a_run_that_ends_worse_says_so_and_keeps_its_start(train, capsys):
    run = train([60, 50, 60, 40])
    last_line = capsys.readouterr().err.splitlines()[-1]
    for text in (last_line, (run / "report.html").read_text()):
        assert "(-20.0 ± 2.1 points): worse than the start." in text
        assert "best.safetensors (step 0, 60.0%) is better than backbone.safetensors" in text
    assert Weights.read(run / "best.safetensors").tensors["1.num_batches_tracked"] == 0


def test_the_best_outlives_a_resume_from_before_it_and_a_branch_has_its_own(train):
    run = train([30, 40, 70], {"train.stop_at_step": 4})
    kept = (run / "best.safetensors").read_bytes()
    for step in (2, 3, 4):
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    train([40], {"train.stop_at_step": 3})
    assert (run / "best.safetensors").read_bytes() == kept
    train([70, 50])
    assert_best_is(run, 4, 70)
    before = contents(run)
    branch = train([45, 55, 50], {"train.branch_from": run / "checkpoints/step-00000003"}, "branch")
    assert_best_is(branch, 4, 55)
    assert "from 45.0% at step 3" in (branch / "report.html").read_text()
    assert contents(run) == before


def test_a_start_from_nothing_forgets_an_earlier_best(tmp_path, train, monkeypatch):
    def crash(*_):
        raise KeyError

    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(Step, "__call__", crash)
        train([90])
    assert find_best(tmp_path / "run")[1].score == 90
    assert_best_is(train([10, 20, 15, 15], {"seed": 1}), 2, 20)


def test_scores_on_other_data_are_not_compared(train, photos, capsys):
    run = train([80, 90], {"train.stop_at_step": 2})
    kept = (run / "best.safetensors").read_bytes()
    assert_best_is(train([30, 40], {"eval.train": photos}), 6, 40)
    assert "from 30.0% at step 4 to 40.0% at step 6" in capsys.readouterr().err
    assert [file.read_bytes() for file in run.glob("best-*")] == [kept]


def test_the_users_own_file_is_never_lost(tmp_path, train):
    (tmp_path / "mine").mkdir()
    safetensors.torch.save_file({}, tmp_path / "mine/best.safetensors")
    with pytest.raises(dist_ssl.UserError, match=r"would overwrite its best\.safetensors"):
        train([], name="mine")
    run = train([], {"train.stop_at_step": 1, "eval.every_epochs": 0})
    own = shutil.copy(run / "backbone.safetensors", run / "best.safetensors").read_bytes()
    assert_best_is(train([10, 20, 40, 30]), 4, 40, "best.dist-ssl.safetensors")
    assert (run / "best.safetensors").read_bytes() == own


def test_a_fault_in_writing_it_does_not_stop_training(train, monkeypatch, capsys):
    as_bytes = Weights.as_bytes

    def disk_is_full(weights, description):
        if description.get("step") == 2:
            raise OSError(28, "No space left on device")
        return as_bytes(weights, description)

    monkeypatch.setattr(Weights, "as_bytes", disk_is_full)
    assert_best_is(train([10, 50, 30, 20]), 4, 30)
    assert "Keeping the best backbone failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ({"knn_top1": 60, "knn_error": 1}, "(+10.0 ± 1.4 points): better than the start."),
        ({"knn_top1": 49, "knn_error": 1}, "worse than the start, though by less than two"),
        ({"knn_top1": 50}, "(+0.0 points): the same as at the start."),
    ],
)
def test_the_verdict_on_rows_that_began_with_no_error(tmp_path, end, words):
    assert words in verdict(tmp_path, [{"step": 0, "knn_top1": 50}, {"step": 9, **end}])
