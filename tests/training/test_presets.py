"""Each preset takes compiled steps, as on a GPU, with its own heads, views and optimizer."""

from torch._dynamo.testing import CompileCounterWithBackend

from dist_ssl.compiling import Compiler
from dist_ssl.config.loading import load_config, preset_names
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import TEACHER
from tests.rigs.steps import QUICK_BACKEND, bare_step, random_batch


def small_parts(config):
    """Only the backbone, the batch and MAE's depth shrink. The compiler shares what is equal."""
    settings = ["train.batch_size=2", "model.init=null", "model.args={}", "train.precision=fp32"]
    settings += ["model.zero_init_residual=false", "model.freeze_patch_embedding=false"]
    settings += ["optim.warmup_epochs=0", "optim.freeze_backbone_epochs=0", "views.start_size=null"]
    if config.method.name == "distill":
        settings.append(f"method.teacher={TEACHER}")
    if config.method.name == "mae":
        settings.append("method.decoder_depth=1")
    if config.method.name not in ("mae", "dinov2"):
        return [*settings, "model.backbone=tests.rigs.plugins:Unnormed"]
    patch = 16 if config.views.sizes[-1] % 16 == 0 else 14
    vit = f"model.args={{depth: 1, embed_dim: 8, num_heads: 1, patch_size: {patch}}}"
    return [*settings, "model.backbone=timm/test_vit", vit]


def compiled_steps(world):
    counter, seen = CompileCounterWithBackend(QUICK_BACKEND), {}
    compiler = Compiler(backend=counter, fullgraph=True)
    for name in preset_names():
        shipped = load_config(name)
        step = bare_step(world, *small_parts(shipped), config=name)
        step.compiler, config = compiler, step.state.config
        assert config.views.sizes == shipped.views.sizes
        first, graphs = step(random_batch(step)), counter.frame_count
        second = step(random_batch(step))
        assert counter.frame_count == graphs, name
        seen[name] = all((result.loss + result.grad_norm).isfinite() for result in (first, second))
    return seen, counter.frame_count


def test_every_preset_takes_compiled_steps():
    ((seen, graphs),) = on_ranks(1, compiled_steps)
    assert seen == dict.fromkeys(preset_names(), True) and graphs > len(seen)
