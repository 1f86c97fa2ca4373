"""The commands: parse, call, print. Each imports what it needs, so the light ones start fast."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import typer

from dist_ssl import api
from dist_ssl.config.fields import local_path, path_or_bucket
from dist_ssl.config.loading import build_data
from dist_ssl.console import SafeStream, count_bytes, counted, printable, say, show
from dist_ssl.distributed.processes.collector import collect_old_objects_rarely
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.distributed.processes.signals import catching_stop_signals, die_with
from dist_ssl.errors import Failure, Stopped, UserError, as_failure, met_by_every_rank

T = TypeVar("T")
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
Model = Annotated[
    str,
    typer.Argument(help="A run folder, a checkpoint, an export, or a name such as timm/resnet18."),
]
Source = Annotated[str, typer.Argument(help="Anything that data.train takes.")]


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("dist-ssl-demo")) -> None:
    """Train on the bundled sample, on two CPU ranks, and print kNN accuracy before and after."""
    from dist_ssl.demo import run_demo

    show(run_demo(local_path(folder, "DIR")))


@app.command()
def pack(
    source: Annotated[
        str, typer.Argument(help="Images whose first-level sub-folders are classes, or a table.")
    ],
    out: Annotated[str, typer.Argument(help="A folder or bucket URL with no shards in it.")],
    settings: Settings = None,
    shard_size: Annotated[int, typer.Option(min=1, help="Samples per shard.")] = 1000,
    max_side: Annotated[
        int | None, typer.Option(min=1, help="Shrink larger images to this.")
    ] = None,
    groups: Annotated[
        bool, typer.Option("--groups", help="Store each sub-folder or label as one sample.")
    ] = False,
    label_field: Annotated[
        str | None, typer.Option(help="A table's column of labels, if not label or class.")
    ] = None,
) -> None:
    """Turn a folder or table of images into shuffled WebDataset shards and a manifest."""
    from dist_ssl.data.catalogue.pack import pack as pack_images

    place, data = path_or_bucket(out, "OUT"), build_data(source, settings or [])
    source = (data.train or [source])[0]
    shards = pack_images(
        source, place, shard_size, max_side, groups=groups, label_field=label_field, settings=data
    )
    samples = counted(sum(shard.count or 0 for shard in shards), "group" if groups else "image")
    size = count_bytes(sum(shard.size or 0 for shard in shards))
    show(f"Packed {samples} into {counted(len(shards), 'shard')} ({size}) in {place}")


@app.command()
def index(
    shards: Source,
    settings: Settings = None,
    manifest: Annotated[
        Path | None, typer.Option(help="Also write a manifest to this file.")
    ] = None,
) -> None:
    """Check shards and count their samples. `train` does so itself when it must."""
    from dist_ssl.data.catalogue.indexing import Search, open_dataset
    from dist_ssl.data.catalogue.manifest import write_new

    data = build_data(shards, settings or [])
    manifest = manifest and local_path(manifest, "--manifest")
    dataset = open_dataset(Search(data.train or [], data, thorough=True, groups=True), Ranks())
    if manifest:
        write_new(manifest, [shard for shard in dataset.shards if not shard.skipped])
    show(f"{counted(len(dataset), 'sample')} in {counted(len(dataset.shards), 'shard')}")


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a preset such as cifar10/simclr.")],
    settings: Settings = None,
) -> None:
    """Train, or resume if the run folder holds a checkpoint. Also runs under torchrun."""
    _as_a_job(partial(api.train, config, settings))


@app.command()
def status(
    run_dir: str, as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False
) -> None:
    """Show a run's state, progress, speed, time left and latest metrics."""
    from dist_ssl.runs.reporting.summary import describe_status, gather_status
    from dist_ssl.storage.opening import open_store

    found = gather_status(open_store(path_or_bucket(run_dir, "RUN_DIR")))
    show(json.dumps(found) if as_json else describe_status(found))


@app.command()
def compare(
    paths: Annotated[list[str], typer.Argument(help="Run folders, or folders that hold them.")],
    as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Also write this page, with the runs' curves together.")
    ] = None,
) -> None:
    """Show a row for each run: its state, time and scores, and the settings that differ."""
    from dist_ssl.runs.reporting.comparison import compare_runs
    from dist_ssl.runs.reporting.comparison_views import as_text, write_page

    comparison = compare_runs(path_or_bucket(path, "PATH") for path in paths)
    if html:
        write_page(comparison, local_path(html, "--html"))
        say(f"Wrote {html}")
    show(json.dumps(comparison.rows, default=str) if as_json else as_text(comparison))


@app.command(name="eval")
def evaluate(model: Model, settings: Settings = None) -> None:
    """Score on labels, masks or captions, by probes or a fine-tuned head. Runs under torchrun."""
    show(json.dumps(_as_a_job(partial(api.evaluate, model, settings))))


@app.command()
def embed(model: Model, data: Source, out_dir: str, settings: Settings = None) -> None:
    """Write each image's features to Parquet files. Also runs under torchrun."""
    _as_a_job(partial(api.embed, model, data, out_dir, settings))


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A fine-tuned run, or an export of one.")],
    data: Source,
    out_dir: str,
    settings: Settings = None,
) -> None:
    """Write each image's class to Parquet files, or its mask as a PNG. Also runs under torchrun."""
    _as_a_job(partial(api.predict, model, data, out_dir, settings))


@app.command()
def search(
    model: Model,
    vectors: Annotated[str, typer.Argument(help="A folder that embed wrote with that model.")],
    settings: Settings = None,
    text: Annotated[str | None, typer.Option(help="Find the images nearest to this.")] = None,
    image: Annotated[Path | None, typer.Option(help="Find the images nearest to this.")] = None,
    top: Annotated[int | None, typer.Option(help="How many.", show_default=str(api.TOP))] = None,
    duplicates: Annotated[
        bool, typer.Option("--duplicates", help="List each image that is near an earlier one.")
    ] = False,
    cosine: Annotated[
        float | None, typer.Option(help="How near.", show_default=str(api.NEAR))
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each.")] = False,
) -> None:
    """Find the nearest images to a text or an image, or near-duplicates, with their cosines."""
    if [text is not None, image is not None, duplicates].count(True) != 1:
        raise UserError("search needs one of --text, --image and --duplicates.")
    if (top if duplicates else cosine) is not None:
        raise UserError("--top goes with --text and --image, and --cosine with --duplicates.")
    if duplicates:
        least = api.NEAR if cosine is None else cosine
        for near, later, earlier in api.near_duplicates(model, vectors, settings, cosine=least):
            fields = {"cosine": near, "image": later._asdict(), "earlier": earlier._asdict()}
            show(json.dumps(fields) if as_json else f"{near:.4f}  {later}  {earlier}")
        return
    file, count = image and local_path(image, "--image"), api.TOP if top is None else top
    for match in api.search(model, vectors, settings, text=text, image=file, top=count):
        show(json.dumps(match._asdict()) if as_json else f"{match.cosine:.4f}  {match.image}")


@app.command()
def export(
    model: Model,
    out: Annotated[str, typer.Argument(help="NAME.safetensors, NAME.onnx or FOLDER/.")],
    settings: Settings = None,
) -> None:
    """Write the backbone, with its head if it is fine-tuned, as a file or a folder for timm."""
    show(f"Wrote {api.export(model, out, settings)}")


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(help="Also check this config, and run a step.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Check this machine or, under torchrun, the cluster, before a long job."""

    def check() -> None:
        with met_by_every_rank():
            loaded = api.load_anywhere(config, settings or []) if config else None
        with api.as_a_rank(loaded.train.timeout if loaded else 120) as world:
            from dist_ssl.doctor import examine

            if config and loaded:
                loaded = api.with_implied_settings(loaded, config, settings or [], world)
            examine(loaded, world, show)

    _as_a_job(check)


@app.command()
def dashboard(
    entity: str,
    project: Annotated[str, typer.Argument()] = "dist-ssl",
    captions: Annotated[
        bool, typer.Option("--captions", help="Add recall and zero-shot accuracy.")
    ] = False,
) -> None:
    """Create a W&B workspace with charts of loss, kNN, health and speed."""
    from dist_ssl.runs.reporting.dashboard import create_dashboard

    show(create_dashboard(entity, project, captions=captions))


def _as_a_job(work: Callable[[], T]) -> T:
    """torchrun signals every rank as soon as one ends, so signals stay caught up to our own end."""
    # Else every rank advises against a DDP setting that exact resume depends on, and on GPUs
    # buries our message on a lost rank under C++ stack traces. Faults are raised all the same.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    with catching_stop_signals():
        try:
            return work()
        except Exception as error:
            _end(as_failure(error))
        except (KeyboardInterrupt, SystemExit) as ending:
            if not isinstance(ending.__cause__, Stopped):
                raise
            _end(ending.__cause__)


def _end(fault: Failure) -> NoReturn:
    if fault.on_every_node and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(3)  # The node's first rank speaks for the others.
    else:
        is_stop = isinstance(fault, Stopped)
        say(str(fault) if is_stop else f"Error: {fault}", any_rank=not fault.shared)
        _tell_the_launch_script(fault)
    with suppress(AttributeError, OSError):
        sys.stdout.flush()
    # Threads that wait for a dead peer or a stalled server would block a normal exit.
    os._exit(fault.exit_status)


def _tell_the_launch_script(fault: Failure) -> None:
    """torchrun hides our exit status, so the script learns from this file not to try again."""
    by_hand = isinstance(fault, Stopped) and fault.signal_number == signal.SIGINT
    if (fault.lasting or by_hand) and (path := os.environ.get("DIST_SSL_MISTAKE_FILE")):
        with suppress(OSError):
            Path(path).write_text(("stopped" if by_hand else printable(str(fault))) + "\n")


def main() -> None:
    collect_old_objects_rarely()
    if not SafeStream(sys.stderr).isatty():  # The hub would draw its bars into a job's log.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with(os.getppid())
    try:
        app(prog_name="dist-ssl")
    except Exception as error:
        _end(as_failure(error))
