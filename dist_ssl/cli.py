"""The commands: parse, call, print. Each imports what it needs, so the light ones start fast."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dist_ssl.console import count_bytes, is_first_rank, printable, say
from dist_ssl.errors import Failure, UserError, as_failure
from dist_ssl.processes.signals import catch_stop_signals, die_with

if TYPE_CHECKING:
    from dist_ssl.distributed.world import World

app = typer.Typer(
    help="Learn image features without labels: the same run on any number of GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as optim.lr=1e-3."),
]
RunDir = Annotated[Path, typer.Argument(help="A run folder, or one of its checkpoints.")]
Source = Annotated[str, typer.Argument(help="Anything that data.train takes.")]
_DEFAULT_TIMEOUT = 600


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("dist-ssl-demo")) -> None:
    """Train on the bundled sample, on two CPU ranks, and print kNN accuracy before and after."""
    from dist_ssl.demo import run_demo

    _print(run_demo(folder))


@app.command()
def pack(
    folder: Annotated[Path, typer.Argument(help="Images; first-level sub-folders are classes.")],
    out: Annotated[Path, typer.Argument(help="A folder with no shards in it.")],
    shard_size: Annotated[int, typer.Option(min=1, help="Samples per shard.")] = 1000,
    max_side: Annotated[
        int | None, typer.Option(min=1, help="Shrink larger images to this.")
    ] = None,
) -> None:
    """Turn a folder of images into shuffled WebDataset shards and a manifest."""
    from dist_ssl.catalogue.pack import pack as pack_folder

    shards = pack_folder(folder.expanduser(), out.expanduser(), shard_size, max_side)
    samples, size = sum(it.count or 0 for it in shards), sum(it.size or 0 for it in shards)
    _print(f"Packed {samples:,} images into {len(shards):,} shards ({count_bytes(size)}) in {out}")


@app.command()
def index(
    shards: Source,
    settings: Settings = None,
    manifest: Annotated[
        Path | None, typer.Option(help="Also write a manifest to this file.")
    ] = None,
) -> None:
    """Check shards and count their samples. `train` does so itself when it must."""
    from dist_ssl.catalogue.indexing import Alone, Search, open_dataset
    from dist_ssl.catalogue.manifest import write_new
    from dist_ssl.config.loading import build_config

    data = build_config({"data": {"train": shards}}, settings or []).data
    dataset = open_dataset(Search(data.train or [], data, thorough=True), Alone())
    if manifest:
        write_new(manifest, [shard for shard in dataset.shards if not shard.skipped])
    _print(f"{len(dataset)} samples in {len(dataset.shards)} shards")


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a preset such as cifar10/simclr.")],
    settings: Settings = None,
) -> None:
    """Train, or resume if the run folder holds a checkpoint. Also runs under torchrun."""
    catch_stop_signals()
    from dist_ssl.config.loading import config_name, load_config

    with _checked_on_each_node():
        loaded = load_config(config, settings or [])
    with _ranks(loaded.train.timeout) as world:
        from dist_ssl.job.launch import train as launch

        launch(loaded, config_name(config), world)


@app.command()
def status(
    run_dir: Path, as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False
) -> None:
    """Show a run's state, progress, speed, time left and latest metrics."""
    from dist_ssl.reporting.summary import describe_status, gather_status

    found = gather_status(run_dir)
    _print(json.dumps(found) if as_json else describe_status(found))


@app.command(name="eval")
def evaluate(run_dir: RunDir, settings: Settings = None) -> None:
    """Score the features by kNN and a linear probe. Also runs under torchrun."""
    with _ranks(_DEFAULT_TIMEOUT) as world:
        from dist_ssl.evaluation.scoring import score

        scores = score(run_dir, settings or [], world)
        if world.is_first:
            print(json.dumps(scores))


@app.command()
def embed(run_dir: RunDir, data: Source, out_dir: Path, settings: Settings = None) -> None:
    """Write each image's features to Parquet files. Also runs under torchrun."""
    from dist_ssl.config.loading import build_config

    with _checked_on_each_node():
        sources = build_config({"data": {"train": data}}).data.train or []
    with _ranks(_DEFAULT_TIMEOUT) as world:
        from dist_ssl.evaluation.embed import embed as write_embeddings

        write_embeddings(run_dir, sources[0], out_dir, settings or [], world)


@app.command()
def export(run_dir: RunDir, file: Path) -> None:
    """Write the backbone as .safetensors or .onnx."""
    from dist_ssl.trained.export import export as write_backbone

    _print(f"Wrote {file} from {write_backbone(run_dir, file).path}")


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(help="Also check this config, and run a step.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Check this machine or, under torchrun, the cluster, before a long job."""
    from dist_ssl.config.loading import load_config

    with _checked_on_each_node():
        loaded = load_config(config, settings or []) if config else None
    with _ranks(loaded.train.timeout if loaded else 120) as world:
        from dist_ssl.doctor import examine

        examine(loaded, world, _print)


@app.command()
def dashboard(entity: str, project: Annotated[str, typer.Argument()] = "dist-ssl") -> None:
    """Create a W&B workspace with charts of loss, kNN, health and speed."""
    from dist_ssl.reporting.dashboard import create_dashboard

    _print(create_dashboard(entity, project))


def _print(text: str) -> None:
    if is_first_rank():
        print(printable(text), flush=True)


@contextmanager
def _checked_on_each_node() -> Iterator[None]:
    """Before the ranks can talk, a node's first rank speaks for the others."""
    try:
        yield
    except UserError:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # torchrun ends them all as soon as one ends.
            time.sleep(3)
            sys.exit(UserError.exit_status)
        raise


@contextmanager
def _ranks(timeout: float) -> Iterator["World"]:
    """Run the block as one rank of a job, then end the process."""
    catch_stop_signals()
    # Else every rank advises against a DDP setting that exact resume depends on.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from dist_ssl.distributed.world import World, lost_contact

    world, exit_status, together = None, 0, True
    try:
        world = World.join(timeout)
        yield world
    except Exception as error:
        fault = error if isinstance(error, Failure) else lost_contact(error) or as_failure(error)
        exit_status, together = _report(fault), fault.shared
    if world and together:
        world.leave()
    sys.stdout.flush()
    # Threads that wait for a dead peer or a stalled server would block a normal exit.
    os._exit(exit_status)


def _report(fault: Failure) -> int:
    say(str(fault) if fault.exit_status > 128 else f"Error: {fault}", any_rank=not fault.shared)
    # torchrun hides our exit status, so launch scripts learn from this file not to try again.
    if fault.lasting and (path := os.environ.get("DIST_SSL_MISTAKE_FILE")):
        with suppress(OSError):
            Path(path).write_text(printable(str(fault)) + "\n")
    return fault.exit_status


def main() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with(os.getppid())
    try:
        app(prog_name="dist-ssl")
    except Exception as error:
        sys.exit(_report(as_failure(error)))
