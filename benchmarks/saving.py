"""What saving and resuming a state of 1 GB add to the peak memory of each of two ranks."""

from pathlib import Path
from unittest.mock import patch

from torch import nn

import dist_ssl
from benchmarks.inputs import Inputs
from benchmarks.measure import memory_mb, verdict
from dist_ssl.distributed.processes.background import finished
from dist_ssl.job.outputs import Outputs
from tests.rigs.files import write_shards
from tests.rigs.jobs import Job
from tests.rigs.runs import TINY


class Heavy(nn.Sequential):
    """85 million weights. With AdamW's two moments, that is 1 GB."""

    def __init__(self) -> None:
        layers = (nn.Linear(2048, 2048) for _ in range(20))
        super().__init__(nn.Flatten(), nn.Linear(3 * 16 * 16, 2048), *layers)


def _print_peak(settings: dict, saves: bool) -> None:
    if not saves:
        nothing = {"save": lambda *_: finished(None), "write_backbone": lambda *_: None}
        patch.multiple(Outputs, **nothing).start()
    dist_ssl.train(TINY, settings)
    print(memory_mb("VmHWM"), flush=True)


def run(inputs: Inputs) -> None:
    shards, run_dir = write_shards(inputs.new_folder(), [30, 30]), inputs.new_folder()

    def peak(folder: Path, last_step: int, *, saves: bool = True) -> float:
        settings = {"run_dir": folder, "data.train": shards, "train.stop_at_step": last_step}
        settings |= {"model.backbone": "benchmarks.saving:Heavy", "checkpoint.every_steps": 2}
        job = Job(settings | {"eval.every_epochs": 0}, saves, ranks=2, target=_print_peak)
        return max(map(float, job.succeeds().stdout.split()))

    plain = peak(inputs.new_folder(), 4, saves=False)
    added = {"saving": peak(run_dir, 4) - plain, "resuming and saving": peak(run_dir, 8) - plain}
    size = sum(file.stat().st_size for file in run_dir.glob("checkpoints/step-00000008/*")) / 1e6
    print(f"state {size:,.0f} MB; peak of a rank that never saves {plain:,.0f} MB")
    for name, more in added.items():
        outcome = verdict(more <= 1.5 * size)
        print(f"=> {name} adds {more:,.0f} MB, {more / size:.2f} x; limit 1.5: {outcome}")
