"""What can be shown of the GPU path without a GPU."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from dist_ssl.compiling import Compiler
from dist_ssl.config.schema import Train
from dist_ssl.distributed.batch_norm import PassContext, spread_batch_norm
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.hardware import Hardware, _cuda_switches
from dist_ssl.distributed.normalising import Rows
from dist_ssl.distributed.world import World
from dist_ssl.job.monitoring.health import projection_health
from dist_ssl.models.backbones import ConvNet
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import METHODS
from tests.rigs.steps import AWKWARD, QUICK_BACKEND, bare_step, random_batch, trained

CPU = torch.device("cpu")
EXACT = ["train.precision=fp64", "optim.name=sgd", "optim.lr=0.05"]
VIT = ["model.backbone=timm/test_vit", "views.size=32"]
VIT += ["model.args={drop_path_rate: 0.3, proj_drop_rate: 0.1, depth: 2}"]


@pytest.mark.parametrize("extra", [[], ["train.chunk_size=5", *VIT]], ids=["whole", "chunked-vit"])
@pytest.mark.parametrize("method", METHODS)
def test_a_step_on_meta_leaves_nothing_on_the_cpu_and_reads_nothing(method, extra):
    """The meta device raises on any read, and on any operation with a CPU tensor."""
    step = bare_step(
        World(torch.device("meta")), *METHODS[method], *extra, "views.solarize=[0.1,0.1]"
    )
    results = [step(random_batch(step)) for _ in range(2)]
    health = projection_health(results[-1].projections, Shares((14,), 0), contrastive=True)
    assert all(
        tensor.is_meta
        for tensor in tree_leaves([results[-1], health, step.state.network.state_dict()])
    )


def collectives_so_far():
    """Of all groups, in the order in which this rank launched them."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    return [
        (entry["process_group"][0], entry["profiling_name"], entry["input_sizes"])
        for entry in entries
    ]


def compiled_run(world, settings, backend, steps):
    """From the fourth step on, it is replayed."""
    step = bare_step(world, *settings, *EXACT, f"train.replay={steps > 3}")
    counter, splitters, split = CompileCounterWithBackend(backend), [], DDPOptimizer.compile_fn
    step.compiler = Compiler(backend=counter, fullgraph=True)
    before = len(collectives_so_far())
    with patch.object(
        DDPOptimizer, "compile_fn", lambda *it: splitters.append(it[0]) or split(*it)
    ):
        trained(step, 1)
    graphs = counter.frame_count
    state = trained(step, steps - 1)
    assert counter.frame_count == graphs >= 3, f"{graphs} graphs, then {counter.frame_count}"
    assert step.replayer.replayed_steps == max(0, steps - 3)
    parts = max((len(splitter.buckets) for splitter in splitters), default=0)
    return state, collectives_so_far()[before:], parts, bool((step.chunks.counts == 0).any())


def with_inductor(world, settings):
    # Plain loops take the C++ compiler a fraction of the time.
    quick = {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}
    with torch._inductor.config.patch(quick | {"wrap_inductor_compiled_regions": True}):
        return compiled_run(world, settings, "inductor", 5)


@pytest.mark.parametrize(("ranks", "method"), [(2, "byol"), (3, "mocov3")])
def test_compiled_and_replayed_ranks_equal_one_eager_process_and_keep_in_step(ranks, method):
    settings = [*METHODS[method], *AWKWARD]
    expected = trained(bare_step(World(CPU), *settings, *EXACT), 5)
    run = (with_inductor, settings) if ranks == 2 else (compiled_run, settings, QUICK_BACKEND, 5)
    states, collectives, parts, idle = zip(*on_ranks(ranks, *run), strict=True)
    assert_close(states, [expected] * ranks, rtol=0, atol=1e-9)
    assert len(collectives[0]) > 100 and all(calls == collectives[0] for calls in collectives)
    assert min(parts) > 1 and any(idle)


ON_ONE_RANK = [
    ["views.solarize=[0.5,0.5]", "method.focal_gamma=0.5", "method.temperature=0.01"],
    [*METHODS["dino"], *VIT, "method.head_batch_norm=true"],
    [*VIT, "method.name=tests.rigs.plugins:FillsInAndContrasts"],
    [
        "model.backbone=tests.training.test_backbones:Transformer",
        "method.name=tests.rigs.plugins:Dropping",
    ],
    *(METHODS[name] for name in ("lejepa", "supcon", "mae", "dinov2")),
]


# torch 2.11 tells compiled code that it is being exported. timm then takes a ViT's positions
# through float32 even at their own size, which is a rounding that only fp64 shows.
@patch("timm.layers.pos_embed.is_exporting", lambda: False)
def check_one_rank(world):
    for settings in ON_ONE_RANK:
        step = bare_step(world, *settings, *EXACT)
        state, *_ = compiled_run(world, settings, QUICK_BACKEND, 3)
        assert_close(state, trained(step, 3), rtol=0, atol=1e-9)


def test_one_compiled_rank_has_no_breaks_no_recompiles_and_eager_results():
    on_ranks(1, check_one_rank)


def graphs_by_depth(world):
    backend, counts = CompileCounterWithBackend("eager"), []
    for depth, checkpoints in ((3, False), (6, False), (3, True)):
        more = f"model.args.depth={depth}", f"model.grad_checkpointing={checkpoints}"
        eager, step = (bare_step(world, *VIT, *EXACT, *more) for _ in range(2))
        step.compiler = Compiler(backend=backend, fullgraph=True)
        assert_close(trained(step), trained(eager), rtol=0, atol=1e-12)
        counts.append(sum("scaled_dot_product" in graph.code for graph in backend.graphs))
    return counts


def test_equal_blocks_are_compiled_once_with_their_dropout_and_stochastic_depth():
    assert on_ranks(1, graphs_by_depth) == [[1, 2, 2]]  # One graph for each depth of model.


def test_only_a_run_in_bf16_may_use_tf32():
    def allowed():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before = allowed()
    for precision in ("fp32", "fp64", "bf16"):
        with _cuda_switches(precision):
            assert allowed() == (precision == "bf16",) * 2
        assert allowed() == before


def bytes_kept_for_the_backward_pass(world):
    def kept(model):
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: sizes.update({it.data_ptr(): it.nbytes}) or it, lambda it: it
        ):
            model(images)
        return sum(sizes.values())

    stock, images = ConvNet(), torch.randn(64, 3, 32, 32)
    ours = copy.deepcopy(stock)
    spread_batch_norm(ours, PassContext(Rows(2, torch.ones(2, 32, dtype=torch.bool), (32, 32))))
    with torch.autocast("cpu", torch.bfloat16):
        return [
            kept(torch.compile(model, backend=QUICK_BACKEND, dynamic=False))
            for model in (ours, stock)
        ]


def test_compiled_batch_norm_over_ranks_keeps_about_what_the_stock_layer_does():
    (ours, stock), _ = on_ranks(2, bytes_kept_for_the_backward_pass)
    assert ours < 1.05 * stock


def test_auto_compiles_only_a_long_run():
    def compiles(setting, passes):
        hardware = Hardware(Train(compile=setting), torch.device("cpu"))
        hardware.compiles = True  # As on a GPU.
        hardware.expect(passes)
        return hardware.compiles

    assert compiles("auto", 5000) and compiles(True, 1) and not compiles("auto", 4999)
