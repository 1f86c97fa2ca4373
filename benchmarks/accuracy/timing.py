"""One run as a user would start it, and the wall time at which it saved each milestone."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders import Layout
from benchmarks.subsets import Folders

TIMES = "times.json"


def time_run(
    folder: Path, recipe: list[str], data: Folders, layout: Layout, *, in_lightly: bool
) -> None:
    """`recipe` is a preset and overrides. Start-up, saving and the report count; scoring is off."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [sys.executable]
    if layout.ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={layout.ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if in_lightly:
        images = data.images / "train"
        command += ["-m", "benchmarks.accuracy.lightly_run", str(layout.workers), images]
    else:
        command += ["-m", "dist_ssl", "train"]
    command += [*recipe, f"run_dir={folder / 'run'}", f"data.train={data.shards / 'train'}"]
    command += [f"data.workers={layout.workers}", "eval.every_epochs=0", "wandb.mode=disabled"]
    environment = os.environ | {"OMP_NUM_THREADS": str(layout.threads)}
    started = time.time()
    with (folder / "log.txt").open("w") as log:
        done = subprocess.run(command, env=environment, stdout=log, stderr=log)
    seconds = time.time() - started
    if done.returncode:
        sys.exit(f"The run failed. See {folder / 'log.txt'}.")
    saved = sorted(folder.glob("run/checkpoints/step-*/model.safetensors"))
    milestones = {str(file.relative_to(folder)): file.stat().st_mtime - started for file in saved}
    result = {"recipe": recipe, "layout": str(layout), "seconds": seconds, "saved": milestones}
    (folder / TIMES).write_text(json.dumps(result, indent=1))
