import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import batch_norm, collectives, conventions, loss, scale, soak, training, views
from benchmarks.inputs import Inputs
from tests.rigs.jobs import Job

BESIDE_LIGHTLY = {
    "loss": loss.on_cpu,
    "views": views.run,
    "convnet-32": training.convnet_32,
    "convnet-224": training.convnet_224,
    "resnet18": training.resnet18,
    "ranks": training.two_ranks,
}
OTHERS = {
    "conventions": conventions.run,
    "collectives": collectives.run,
    "batch-norm": batch_norm.run,
    "big-batch": scale.big_batch,
    "billion": scale.billion,
    "growth": scale.growth,
    "knn": scale.knn,
    "health": scale.health,
    "soak": soak.run,
    "gpu": training.on_gpu,
}


def main() -> None:
    Job.patience = 1800
    known = BESIDE_LIGHTLY | OTHERS
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10's training images, in class folders")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos of ordinary size")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightly"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, {packages}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        inputs = Inputs(Path(scratch), options.cifar, options.photos, options.repeats)
        for name in options.names or BESIDE_LIGHTLY:
            print(f"\n## {name}", flush=True)
            known[name](inputs)


if __name__ == "__main__":
    main()
