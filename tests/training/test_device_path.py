"""What can be shown of the GPU path without a GPU."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.monitoring.health import projection_health
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import METHODS
from tests.rigs.steps import bare_step, random_batch

VIT = [
    "model.backbone=timm/test_vit",
    "views.size=32",
    "model.args={drop_path_rate: 0.3, depth: 2}",
]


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


def check_compiled(world, settings, backend):
    settings = [*settings, "train.precision=fp64", "optim.name=sgd"]
    eager = bare_step(world, *settings)
    expected = [eager(random_batch(eager)).loss for _ in range(3)]
    compiled, counter = bare_step(world, *settings), CompileCounterWithBackend(backend)
    compiled.compile(backend=counter, fullgraph=True, dynamic=False)
    losses = [compiled(random_batch(compiled)).loss]
    after_warmup = counter.frame_count
    losses += [compiled(random_batch(compiled)).loss for _ in range(2)]
    assert counter.frame_count == after_warmup >= 4
    assert_close(
        (losses, compiled.state.network.state_dict()),
        (expected, eager.state.network.state_dict()),
        rtol=0,
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("ranks", "settings", "backend"),
    [
        (1, ["views.solarize=[0.5,0.5]"], "inductor"),
        (2, ["method.name=mocov3", "train.chunk_size=8", "train.batch_size=16"], "aot_eager"),
        (1, [*VIT, "method.temperature=0.01"], "aot_eager"),
    ],
    ids=["inductor", "batch-norm-over-ranks", "vit"],
)
def test_compiled_parts_have_no_breaks_no_recompiles_and_eager_results(ranks, settings, backend):
    on_ranks(ranks, check_compiled, settings, backend)
