"""`clip` and `siglip` give the same run on any layout, in any chunks, replayed and resumed."""

import shutil

import numpy as np
import pytest
import torch

import dist_ssl
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.loading.tokens import draw_captions
from dist_ssl.losses import clip_loss
from dist_ssl.models import tokenizer
from dist_ssl.models.weights import host_copy
from dist_ssl.runs import folder
from tests.rigs.files import picture
from tests.rigs.jobs import on_ranks, wait_until
from tests.rigs.runs import TINY, assert_same_state, final_state, train
from tests.rigs.steps import bare_step, trained
from tests.rigs.towers import SCRATCH, write_bert, write_captioned

SMALL = ["model.backbone=tests.rigs.plugins:Unnormed", "train.batch_size=7", "train.steps=6"]
SMALL += ["train.precision=fp64", "eval.every_epochs=0"]
SMALL += ["views.min_scale=0.9", "views.blur=[0, 0]"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    place = write_bert(tmp_path_factory.mktemp("bert"))
    return [f"method.text_model={place}", "method.context_length=12"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_captioned(tmp_path_factory.mktemp("captioned"))


def run(place, table, *settings):
    return dist_ssl.train(TINY, [f"run_dir={place}", f"data.train={table}", *SMALL, *settings])


def states(world, bert, *variants):
    """For each method and variant, after five steps with dropout in the text tower."""
    found, plain = {}, [*SMALL, *bert, "method.head_dropout=0.2"]
    for name in ("clip", "siglip"):
        for number, settings in enumerate(variants):
            step = bare_step(world, f"method.name={name}", *plain, *settings)
            first, last = host_copy(step.state.network), trained(step, 5)
            assert bool(step.replayer.replayed_steps) == ("train.replay=true" in settings)
            assert first["method.logit_scale"] != last["method.logit_scale"]
            found[name, number] = {key: value.numpy() for key, value in last.items()}
    return found


def test_layouts_chunks_replay_and_checkpointed_blocks_change_nothing(bert):
    chunks, replay = ["train.chunk_size=3"], ["train.chunk_size=3", "train.replay=true"]
    blocks = ["model.grad_checkpointing=true", "model.backbone=timm/test_vit"]
    blocks += ["model.args={depth: 1, patch_size: 8, embed_dim: 16}"]
    (alone,) = on_ranks(1, states, bert, [], chunks, replay, blocks, blocks[1:])
    spread = on_ranks(3, states, bert, chunks, replay)[0]
    for name in ("clip", "siglip"):
        for other in (alone[name, 1], spread[name, 0]):
            torch.testing.assert_close(other, alone[name, 0], rtol=0, atol=1e-9)
        for first, second in ((alone, (1, 2)), (spread, (0, 1)), (alone, (3, 4))):
            torch.testing.assert_close(*(first[name, n] for n in second), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "lock"), [("clip", "none"), ("siglip", "both")])
def test_a_killed_run_resumes_on_other_ranks_without_its_text_model(tmp_path, table, name, lock):
    source = write_bert(tmp_path / "bert")
    settings = [f"method.name={name}", f"method.lock={lock}", f"method.text_model={source}"]
    settings += ["method.context_length=12", "train.steps=30", "checkpoint.every_steps=2"]
    whole = run(tmp_path / "whole", table, *settings)
    assert 0 < np.mean([row["captions_cut"] for row in whole.metrics]) < 30
    job = train(tmp_path / "cut", table, *SMALL, *settings, "data.workers=1", ranks=2)
    wait_until(lambda: list((tmp_path / "cut").glob("checkpoints/step-*/checksums.json")))
    job.kill()
    assert not (tmp_path / "cut" / folder.BACKBONE).exists()
    shutil.rmtree(source)
    run(tmp_path / "cut", table, *settings, "train.chunk_size=4")
    assert_same_state(tmp_path / "whole", tmp_path / "cut", 1e-8)
    assert not (tmp_path / "cut" / folder.TEACHER_FEATURES).exists()


@pytest.mark.parametrize("lock", ["image", "text", "both"])
def test_a_locked_tower_stays_and_gives_the_same_run_from_stored_features(
    tmp_path, table, bert, lock
):
    settings = ["method.name=clip", f"method.lock={lock}", *bert]
    run(tmp_path / "once", table, *settings, "train.stop_at_step=1")
    first = final_state(tmp_path / "once")
    run(tmp_path / "once", table, *settings)
    last = final_state(tmp_path / "once")
    moved = {key.partition(".")[0] for key in last if not torch.equal(first[key], last[key])}
    assert moved == {"method", *{"image": ["text"], "text": ["backbone"], "both": []}[lock]}
    if lock == "text":  # A locked image tower that runs in each step sees other crops.
        run(tmp_path / "each", table, *settings, "method.locked_pass=each_step")
        assert_same_state(tmp_path / "once", tmp_path / "each", 1e-9)


def test_a_bad_image_is_replaced_also_where_no_step_reads_images(tmp_path):
    table = write_captioned(tmp_path / "data", 14)
    (tmp_path / "data/3.png").write_bytes(b"no image")
    settings = ["method.name=clip", *SCRATCH, "data.max_bad_share=0.2"]
    rows = [
        run(tmp_path / lock, table, *settings, f"method.lock={lock}").metrics
        for lock in ("none", "image")
    ]
    assert [row["keys"] for row in rows[0]] == [row["keys"] for row in rows[1]]
    assert rows[1][-1]["bad_samples"] == 1


def test_each_caption_is_drawn_and_long_ones_are_cut():
    metadata, words = [Metadata("", captions=("a", "b", "c" * 9))] * 600, tokenizer.of_bytes(4)
    drawn = draw_captions(metadata, np.arange(600), words)
    assert np.bincount(drawn.numbers).min() > 160 and (drawn.is_cut == (drawn.numbers == 2)).all()
    assert (drawn.tokens == words(metadata[0].captions).ids[drawn.numbers]).all()
    assert (
        draw_captions(metadata[:9], np.arange(50, 59), words).tokens == drawn.tokens[50:59]
    ).all()


def test_each_setting_shows_in_the_run(tmp_path, table, bert):
    plain = ["method.name=clip", *SCRATCH, "train.steps=2"]
    changes = ["method.hidden_dim=null", "method.out_dim=5", "method.context_length=8"]
    changes += ["method.head_lr_scale=3", "method.lock=text", "optim.layer_decay=0.5"]
    changes += ["method.head_dropout=0.5", "method.first_scale=3"]
    variants = [[], *([change] for change in changes), [*bert, "method.tokenizer=null"]]
    variants.append([bert[0].replace("text_model", "tokenizer"), "optim.freeze_backbone_epochs=1"])
    losses = {
        run(tmp_path / str(number), table, *plain, *settings).metrics[-1]["loss"]
        for number, settings in enumerate(variants)
    }
    assert len(losses) == len(variants)


def test_settings_that_cannot_work_are_refused(tmp_path, table, bert):
    for number, (settings, words) in enumerate(
        [
            ([*bert, "method.tokenizer=bytes"], "method.tokenizer would have no effect"),
            ([*bert, "method.context_length=17"], "Lower method.context_length"),
            ([f"method.text_model={table.parent}"], "could not open"),
            ([*SCRATCH, "method.locked_pass=each_step"], "method.lock is none"),
            ([*SCRATCH, "method.lock=image", "views.flip=0.5"], "views.flip would have no effect"),
        ]
    ):
        with pytest.raises(dist_ssl.UserError, match=words):
            run(tmp_path / str(number), table, "method.name=clip", *settings)


class FixedScale(dist_ssl.TwoTowers):
    def loss(self, images, texts, clock):
        return clip_loss(images, texts, 14.29, gather=clock.shares)


def test_a_users_loss_on_a_python_data_set(tmp_path):
    pairs = [(picture(number), [f"{number} cats", "a dog"]) for number in range(14)]
    first, second = (
        dist_ssl.train(
            TINY,
            [f"run_dir={tmp_path}/{run}", f"method.name={name}", *SMALL, *SCRATCH],
            dataset=pairs,
        ).metrics
        for run, name in enumerate(["clip", f"{__name__}:FixedScale"])
    )
    assert first[0]["loss"] == pytest.approx(second[0]["loss"])
    assert first[-1]["scale"] != second[-1]["scale"] == second[0]["scale"]
