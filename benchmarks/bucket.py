"""Training with its run in a slow bucket, against the same run on a disk."""

from functools import partial
from pathlib import Path
from statistics import harmonic_mean

from benchmarks.inputs import Inputs
from benchmarks.measure import interleave, ratio
from tests.rigs.buckets import S3
from tests.rigs.jobs import Job, column

_SECONDS_TO_ANSWER = 0.1
# A checkpoint about every ten seconds, where the default is ten minutes.
_SETTINGS = ["train.steps=200", "checkpoint.every_steps=100", "checkpoint.milestones=0"]
_SETTINGS += ["data.workers=0", "eval.every_epochs=0", "wandb.mode=disabled"]


def _rate(inputs: Inputs, s3: S3, *, in_bucket: bool) -> float:
    folder = inputs.new_folder()
    run_dir = f"s3://bucket/{folder.name}" if in_bucket else folder
    own = [f"run_dir={run_dir}", f"data.train={inputs.small.shards}", *_SETTINGS]
    Job("train", "cifar10/quick", *own, env=s3.environment).succeeds()
    rows: Path = s3.folder / folder.name if in_bucket else folder
    return harmonic_mean(column(rows, "images_per_s")[2:])


def run(inputs: Inputs) -> None:
    """The job computes on one core, and the server has the other."""
    with S3(inputs.new_folder()) as s3:
        s3.delay = _SECONDS_TO_ANSWER
        field = {
            it: partial(_rate, inputs, s3, in_bucket=it == "bucket") for it in ("bucket", "disk")
        }
        ratio(interleave(field, inputs.repeats, "images/s"), "bucket", "disk", 0.97)
