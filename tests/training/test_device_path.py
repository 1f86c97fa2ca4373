"""What can be shown of the GPU path without a GPU."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from dist_ssl.compiling import Compiler
from dist_ssl.config.schema import Train
from dist_ssl.distributed.batch_norm import Pass, spread_batch_norm
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.hardware import Hardware, _cuda_switches
from dist_ssl.distributed.normalising import Rows
from dist_ssl.distributed.world import World
from dist_ssl.models.backbones import ConvNet
from dist_ssl.monitoring.health import projection_health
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
        it.is_meta
        for it in (*results[-1], *health.values(), *step.state.network.state_dict().values())
    )


def collectives_so_far():
    """Of all groups, in the order in which this rank launched them."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    return [(it["process_group"][0], it["profiling_name"], it["input_sizes"]) for it in entries]


def compiled_run(world, settings, backend):
    step, counter = bare_step(world, *settings, *EXACT), CompileCounterWithBackend(backend)
    step.compiler, splitters = Compiler(backend=counter, fullgraph=True), []
    split = DDPOptimizer.compile_fn
    before = len(collectives_so_far())
    with patch.object(
        DDPOptimizer, "compile_fn", lambda *it: splitters.append(it[0]) or split(*it)
    ):
        trained(step, 1)
    graphs = counter.frame_count
    state = trained(step, 2)
    # With no loss across chunks, there are only the views, the backbone and the head.
    least = 3 if "method.name=mae" in settings else 5
    assert counter.frame_count == graphs >= least, f"{graphs} graphs, then {counter.frame_count}"
    parts = max((len(it.buckets) for it in splitters), default=0)
    return state, collectives_so_far()[before:], parts, bool((step.chunks.counts == 0).any())


@pytest.mark.parametrize(
    ("ranks", "method", "backend"), [(2, "byol", "inductor"), (3, "mocov3", QUICK_BACKEND)]
)
def test_compiled_ranks_equal_one_eager_process_and_keep_in_step(ranks, method, backend):
    settings = [*METHODS[method], *AWKWARD]
    expected = trained(bare_step(World(CPU), *settings, *EXACT), 3)
    states, collectives, parts, idle = zip(
        *on_ranks(ranks, compiled_run, settings, backend), strict=True
    )
    assert_close(states, [expected] * ranks, rtol=0, atol=1e-9)
    assert len(collectives[0]) > 100 and all(it == collectives[0] for it in collectives)
    assert min(parts) > 1 and any(idle)


@pytest.mark.parametrize(
    "settings",
    [
        ["views.solarize=[0.5,0.5]", "method.focal_gamma=0.5", "method.temperature=0.01"],
        [*METHODS["dino"], *VIT, "method.head_batch_norm=true"],
        [*VIT, "method.name=tests.rigs.plugins:FillsInAndContrasts"],
        *(METHODS[name] for name in ("lejepa", "supcon", "mae")),
    ],
    ids=["simclr", "dino", "own-passes", "lejepa", "supcon", "mae"],
)
def test_one_compiled_rank_has_no_breaks_no_recompiles_and_eager_results(settings):
    ((state, *_),) = on_ranks(1, compiled_run, settings, QUICK_BACKEND)
    assert_close(state, trained(bare_step(World(CPU), *settings, *EXACT), 3), rtol=0, atol=1e-9)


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
    spread_batch_norm(ours, Pass(Rows(2, torch.ones(2, 32, dtype=torch.bool), (32, 32))))
    with torch.autocast("cpu", torch.bfloat16):
        return [
            kept(torch.compile(it, backend=QUICK_BACKEND, dynamic=False)) for it in (ours, stock)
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
