"""What a backbone may hold, and still give the same run."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import dist_ssl
from dist_ssl import Mask, UserError
from dist_ssl.distributed.world import World
from dist_ssl.models.draws import KeyedDraws, Keys, keyed_uniform
from dist_ssl.models.repeated_blocks import are_mostly_equal, find_blocks
from dist_ssl.models.tokens import token_reader
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import METHODS, TINY, final_state
from tests.rigs.steps import bare_step, random_batch, trained

CPU = torch.device("cpu")
EXACT = ["train.precision=fp64", "optim.name=sgd", "optim.lr=0.01", "optim.warmup_epochs=0"]
QUIET = {"train.steps": 3, "eval.every_epochs": 0, "log.pictures": False}
DROPS = "drop_path_rate: 0.3, proj_drop_rate: 0.1, attn_drop_rate: 0.1"
VIT = ["model.backbone=timm/test_vit", "views.size=32"]
VIT += [f"model.args={{depth: 3, patch_size: 8, embed_dim: 16, {DROPS}}}"]
DINOV3 = ["model.backbone=timm/vit_small_patch16_dinov3", "views.size=32"]
DINOV3 += ["model.args={depth: 1, patch_size: 8, embed_dim: 16, num_heads: 2, init_values: 1}"]
HIDING = {
    "token_drop": ["views.token_drop=0.5"],
    "mae": METHODS["mae"],
    "dinov2": METHODS["dinov2"],
}


class Transformer(nn.Module):
    """Its 16 tokens are a whole number for each row of some passes, and not of others."""

    def __init__(self, batch_first=False, drops_tokens_first=False):
        super().__init__()
        self.stem, self.batch_first = nn.Conv2d(3, 8, 4, 4), batch_first
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=batch_first)
        self.drop = nn.Dropout(0.2 * drops_tokens_first)

    def forward(self, images):
        tokens = self.drop(self.stem(images).flatten(2).permute(2, 0, 1))
        if self.batch_first:
            return self.layer(tokens.transpose(0, 1)).mean(1)
        return self.layer(tokens).mean(0)


def transformers(world, *more):
    settings = [*EXACT, f"model.backbone={__name__}:Transformer", *more]
    steps = [
        bare_step(world, *settings, f"model.args.batch_first={flag}") for flag in (False, True)
    ]
    assert not any(step.state.network.depends_on_chunks for step in steps)
    return list(map(trained, steps))


def test_torchs_transformer_layers_draw_by_sample():
    whole = transformers(World(CPU))
    assert_close(transformers(World(CPU), "train.chunk_size=4"), whole, rtol=0, atol=1e-10)
    assert_close(on_ranks(2, transformers, "train.chunk_size=5"), [whole] * 2, rtol=0, atol=1e-10)


def test_draws_that_cannot_follow_the_sample_make_the_chunks_part_of_the_run():
    settings = [f"model.backbone={__name__}:Transformer", "model.args.drops_tokens_first=true"]
    assert bare_step(World(CPU), *settings).state.network.depends_on_chunks


@pytest.mark.parametrize(
    "options", [{}, {"add_bias_kv": True, "add_zero_attn": True, "kdim": 6, "vdim": 6}]
)
def test_keyed_attention_is_the_stock_layer_with_our_mask(options, monkeypatch):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(8, 2, dropout=0.3, **options).double()
    nn.init.normal_(layer.in_proj_bias)
    queries, others = torch.randn(5, 3, 8).double(), torch.randn(4, 3, layer.kdim).double()
    masks = {"key_padding_mask": torch.eye(3, 4).bool(), "attn_mask": torch.eye(5, 4).bool()}
    with KeyedDraws(Keys(torch.arange(3))):
        ours = layer(queries, others, others, **masks)

    def dropout(weights, p):
        kept = keyed_uniform(torch.arange(3), 1, weights.numel() // 3) >= p
        return weights * kept.view(weights.shape) / (1 - p)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    assert_close(ours, layer(queries, others, others, **masks))


def block_calls(step):
    calls, (block, *_) = [], find_blocks(step.state.network.backbone)
    next(block.children()).register_forward_pre_hook(lambda *_: calls.append(1))
    step(random_batch(step))
    return len(calls)


@pytest.mark.parametrize(
    "settings",
    [
        *([*hiding, *VIT] for hiding in HIDING.values()),
        ["model.backbone=timm/test_resnet", "train.chunk_size=5", *METHODS["dino"]],
    ],
    ids=[*HIDING, "batch norm"],
)
def test_checkpointed_blocks_run_again_and_give_the_same_run(settings):
    plain = bare_step(World(CPU), *settings, *EXACT)
    saving = bare_step(World(CPU), *settings, *EXACT, "model.grad_checkpointing=true")
    assert block_calls(saving) > block_calls(plain)
    assert_close(trained(saving, 1), trained(plain, 1), rtol=0, atol=1e-12)


def test_timms_own_switch_is_honoured(tmp_path, shards):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", depth=2, img_size=32, num_classes=0, proj_drop_rate=0.1)
    settings = QUIET | {"data.train": shards, "views.size": 32, "views.token_drop": 0.5}
    calls = []
    vit.blocks[0].norm1.register_forward_pre_hook(lambda *_: calls.append(1))
    counts = []
    for name in ("plain", "saving"):
        vit.set_grad_checkpointing(name == "saving")
        dist_ssl.train(TINY, settings | {"run_dir": tmp_path / name}, backbone=vit)
        counts.append(len(calls) - sum(counts))
    assert counts[1] >= counts[0] + 3 and vit.grad_checkpointing
    assert_close(final_state(tmp_path / "saving"), final_state(tmp_path / "plain"))


def test_which_backbones_are_compiled_block_by_block():
    with torch.device("meta"):
        names = ("vit_small_patch16_224", "convnext_tiny", "vit_small_patch16_dinov3", "resnet18")
        blocks = [find_blocks(timm.create_model(name)) for name in names]
    assert list(map(len, blocks)) == [12, 18, 12, 8]
    assert list(map(are_mostly_equal, blocks)) == [True, True, True, False]


@pytest.mark.parametrize(
    "name",
    ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "vit_small_patch16_rope_mixed_224"],
)
def test_rotations_follow_the_patches_that_are_kept(name):
    torch.manual_seed(0)
    size = {"depth": 2, "embed_dim": 16, "num_heads": 2, "patch_size": 8, "img_size": 24}
    eva = timm.create_model(name, num_classes=0, init_values=1.0, **size).double()
    for block in eva.blocks:
        nn.init.normal_(block.attn.qkv.weight)
    read, images = token_reader(eva, hides_patches=True), torch.randn(3, 3, 24, 24).double()
    prefix, order = eva.num_prefix_tokens, torch.rand(3, 9).argsort(1)
    unmasked = read(eva, images, None, Mask(torch.zeros(3, 9).bool(), torch.ones(16)))
    assert_close(unmasked, (eva(images), eva.forward_features(images)[:, prefix:]))
    # Keeping some patches is the same as letting no token attend to the others.
    visible = torch.ones(3, prefix + 9).bool().scatter(1, prefix + order[:, 4:], False)
    expected = eva.forward_features(images, attn_mask=visible[:, None, None])[:, prefix:]
    kept = read(eva, images, order[:, :4], None).tokens
    assert_close(kept, expected.take_along_dim(order[:, :4, None], 1))


@pytest.mark.parametrize("hiding", HIDING.values(), ids=HIDING)
def test_dinov3_may_have_patches_hidden(hiding):
    whole, chunked = (
        trained(bare_step(World(CPU), *hiding, *DINOV3, *EXACT, f"train.chunk_size={size}"))
        for size in (14, 5)
    )
    assert_close(chunked, whole, rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", ["mae", "dinov2"])
def test_patches_that_overlap_cannot_be_hidden(method):
    hybrid = ["model.backbone=timm/vit_tiny_r_s16_p8_224", "model.args={depth: 1}", "views.size=64"]
    with pytest.raises(UserError, match=r"those of model\.backbone overlap"):
        trained(bare_step(World(CPU), f"method.name={method}", *hybrid, "views.small_crops=0"), 1)


@pytest.mark.parametrize("rest_trains", [True, False])
def test_a_frozen_block_in_eval_mode_stays_as_it_is(tmp_path, shards, rest_trains):
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5))

    module = nn.Sequential(block(3), block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module.train(rest_trains)[0].requires_grad_(False).eval()
    before = copy.deepcopy(module.state_dict())
    settings = QUIET | {"run_dir": tmp_path, "data.train": shards, "method.name": "byol"}
    dist_ssl.train(TINY, settings | {"eval.every_epochs": 0.25}, backbone=module)
    for network in ("backbone", "teacher"):
        after = {key: final_state(tmp_path)[f"{network}.{key}"] for key in before}
        moved = {key for key in before if not torch.equal(before[key], after[key])}
        assert "1.1.running_mean" in moved and not any(key.startswith("0.") for key in moved)


def test_a_backbone_with_no_blocks_cannot_be_checkpointed():
    with pytest.raises(UserError, match="convnet has no list or chain of blocks"):
        bare_step(World(CPU), "model.grad_checkpointing=true")
