import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    batch_norm,
    bucket,
    collectives,
    commands,
    conventions,
    decoding,
    distilling,
    finetuning,
    library,
    loss,
    muon,
    outcome,
    patches,
    saving,
    scale,
    scenes,
    search,
    soak,
    step,
    tables,
    training,
    two_towers,
    views,
)
from benchmarks.contenders import named_layout
from benchmarks.inputs import Inputs
from benchmarks.peers import PATIENCE, PEERS, is_installed
from tests.rigs.jobs import Job

BESIDE_PEERS = {
    "loss": loss.on_cpu,
    "views": views.run,
    "resnet18-32": training.resnet18_32,
    "resnet18-224": training.resnet18_224,
    "ranks": training.two_ranks,
}
OTHERS = {
    "conventions": conventions.run,
    "collectives": collectives.run,
    "batch-norm": batch_norm.run,
    "muon": muon.run,
    "launches": step.launches,
    "host-time": step.host_time,
    "compile-time": step.compile_time,
    "distill-speed": distilling.speed,
    "distill-accuracy": distilling.accuracy,
    "patch-memory": distilling.memory,
    "big-batch": scale.big_batch,
    "billion": scale.billion,
    "growth": scale.growth,
    "knn": scale.knn,
    "health": scale.health,
    "decoding": decoding.run,
    "tables": tables.run,
    "scene-growth": scenes.growth,
    "scene-speed": scenes.speed,
    "outcome": outcome.run,
    "search": search.run,
    "saving": saving.run,
    "library": library.run,
    "clip-loss": two_towers.losses,
    "clip-memory": two_towers.memory,
    "clip-step": two_towers.step,
    "clip-recall": two_towers.recall,
    "clip-gpu": two_towers.on_gpu,
    "patch-probe": patches.probe,
    "patch-probe-memory": patches.memory,
    "patch-adapt": patches.adapt,
    **finetuning.BENCHMARKS,
    "bucket": bucket.run,
    "soak": soak.on_a_disk,
    "bucket-soak": soak.in_a_bucket,
    "commands": commands.run,
    "gpu-idle": step.gpu_idle,
    "gpu": training.on_gpu,
}


def main() -> None:
    Job.patience = PATIENCE
    known = BESIDE_PEERS | OTHERS
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10's training images, in class folders")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos of ordinary size")
    parser.add_argument("--captions", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--masks", type=Path, help="holds train and test, with images and masks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--layout",
        type=named_layout,
        action="append",
        default=[],
        metavar="NAME=RANKSxTHREADS+WORKERS",
        help="skip the search for this contender's best layout, as in lightly-train=1x2+1",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if unknown := set(dict(options.layout)) - {"ours", "bare", *PEERS}:
        parser.error(f"no such contender: {', '.join(unknown)}")
    packages = ", ".join(
        f"{name} {version(name) if is_installed(name) else 'is absent'}"
        for name in ("torch", *PEERS)
    )
    print(f"{platform.machine()}, {os.cpu_count()} cores, {packages}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        inputs = Inputs(
            Path(scratch),
            options.cifar,
            options.photos,
            options.repeats,
            dict(options.layout),
            options.captions,
            options.masks,
        )
        for name in options.names or BESIDE_PEERS:
            print(f"\n## {name}", flush=True)
            known[name](inputs)


if __name__ == "__main__":
    main()
