"""Does random things to a run in a bucket, and checks after each that nothing has been lost."""

import json
import os
import random
import re
import resource
import shutil
import signal
import time
from collections import Counter

from dist_ssl.job.outputs import Outputs
from dist_ssl.runs import checkpoints, mirror
from dist_ssl.runs.best import find_best
from dist_ssl.storage import lease
from tests.rigs import jobs
from tests.rigs.files import write_photos
from tests.rigs.jobs import rows, wait_until
from tests.rigs.runs import assert_same_state, train

URL = "s3://bucket/run"
_SETTINGS = [
    *("method.name=byol", "train.steps=100000", "optim.warmup_epochs=10", "eval.every_epochs=1"),
    *("checkpoint.every_steps=2", "checkpoint.milestones=4000", "log.sample_keys=false"),
    *("data.retries=1", "data.stall_seconds=1", "log.pictures=false"),
]


def in_a_hurry(*arguments):
    """The command line, with the lease's and the uploads' clocks run fast."""
    lease._RENEWAL_SECONDS, lease._VALID_SECONDS = 0.3, 2.0
    lease._TAKEOVER_SECONDS, lease._POLL_SECONDS = 3.0, 0.1
    mirror._SECONDS_BETWEEN_ROUNDS, mirror._SECONDS_AFTER_A_FAULT = (0.5, 0.5), 0.2
    jobs.run_cli(*arguments)


def with_slow_steps(*arguments):
    """As a GPU's, they leave the cores to the uploads. The run to compare with is then short."""
    reached = Outputs.reached
    Outputs.reached = lambda *args, **kwargs: (time.sleep(0.1), reached(*args, **kwargs))
    in_a_hurry(*arguments)


def saved_steps(names):
    found = (re.fullmatch(r"checkpoints/step-(\d+)/checksums.json", name) for name in names)
    return {int(match[1]) for match in found if match}


class Trial:
    """Each public method but `run` is one fault."""

    FAULTS = ("kill", "stop", "outage", "stall", "clear_cache", "fill_cache", "second_launch")

    def __init__(self, s3, folder, shards, seed):
        self._s3, self._folder, self._shards = s3, folder, shards
        # The images say nothing of these classes, so most scores are worse than the best.
        labelled = write_photos(folder / "labelled", 45, classes="xyz")
        self._settings = [*_SETTINGS, f"eval.train={labelled}"]
        self._chance, self._disk = random.Random(seed), folder / "disk"
        self._newest, self._milestones, self._best = 0, set(), (-1.0, 0)
        self.counts = Counter()

    def run(self, count):
        """Every kind comes once in each round. Return the step that the run reached."""
        kinds = []
        self._job = self._launch()
        try:
            for _ in range(count):
                kinds = kinds or self._chance.sample(self.FAULTS, len(self.FAULTS))
                if not self._job.processes[0].is_alive():
                    self._launch_again()
                self._wait_for_a_save()
                time.sleep(self._chance.uniform(0, 0.3))
                self.counts[kinds[-1]] += 1
                getattr(self, kinds.pop())()
                self._check_what_is_listed()
        finally:
            self._job.kill()
        self._check_everything()
        return self._compare_with_an_unbroken_run()

    def kill(self):
        def is_uploading():
            sent = [
                request for request in self._s3.requests if re.match("PUT .*/checkpoints/", request)
            ]
            return not sent[-1].endswith("checksums.json")

        if self._chance.random() < 0.6:
            wait_until(is_uploading)
        self._job.kill()
        self.counts["kills in an upload"] += is_uploading()
        if self._chance.random() < 0.3:  # And once more, in the start-up.
            self._launch_again()
            time.sleep(self._chance.uniform(0, 1.5))
            self._job.kill()

    def stop(self):
        os.kill(self._job.pids[0], signal.SIGTERM)
        assert self._job.wait() == [128 + signal.SIGTERM], self._job.last_words
        status = json.loads(self._s3.direct.cat_file("bucket/run/status.json"))
        assert status["state"] == "interrupted", self._job.last_words
        assert status["step"] == max(saved_steps(self._s3.names("run")))

    def outage(self):
        self._s3.is_down = True
        time.sleep(self._chance.uniform(0.2, 1.5))
        if self._chance.random() < 0.3:
            self._job.kill()
        self._s3.is_down = False

    def stall(self):
        faults = self._s3.faults["PUT /bucket/run/checkpoints"] = [self._chance.randrange(2000)]
        wait_until(lambda: not faults)

    def clear_cache(self):
        self._s3.is_down = self._chance.random() < 0.5  # So that some of it is unsent.
        time.sleep(0.5 if self._s3.is_down else 0)
        shutil.rmtree(self._disk, ignore_errors=True)
        self._s3.is_down = False
        cleared_at = self._job.stderr.count("kNN")
        wait_until(lambda: self._job.stderr.count("kNN") > cleared_at)
        self._wait_for_a_save()

    def fill_cache(self):
        """No file may grow past this size, which any checkpoint does."""
        size = self._chance.randrange(20_000, 200_000)
        resource.prlimit(self._job.pids[0], resource.RLIMIT_FSIZE, (size, size))
        assert self._job.wait(30) == [1], self._job.last_words
        status = json.loads(self._s3.direct.cat_file("bucket/run/status.json"))
        assert status["state"] == "failed" and "too large" in status["error"], status

    def second_launch(self):
        disk = self._chance.choice([self._disk, self._folder / "second"])
        assert "is in use by a running job" in self._launch(disk=disk).fails()
        assert self._job.processes[0].is_alive(), self._job.last_words

    def _launch(self, *more, disk=None, run_dir=URL, target=with_slow_steps):
        own = [f"data.cache_dir={disk or self._disk}", *more]
        return train(run_dir, self._shards, *self._settings, *own, target=target)

    def _launch_again(self):
        self._check_everything()
        if self._chance.random() < 0.5:  # On another node.
            shutil.rmtree(self._disk, ignore_errors=True)
        self._job = self._launch()

    def _wait_for_a_save(self):
        def has_saved():
            assert self._job.processes[0].is_alive(), self._job.last_words
            time.sleep(0.05)
            return self._check_what_is_listed() > before and "loss" in self._job.stderr

        before = self._check_what_is_listed()
        wait_until(has_saved)

    def _check_what_is_listed(self):
        # A listing is no snapshot: it can pass the new checkpoint early, and the pruned ones late.
        for _ in range(3):
            names = self._s3.names("run")
            if max(steps := saved_steps(names), default=0) >= self._newest:
                break
        assert max(steps, default=0) >= self._newest and self._milestones <= steps
        if "best.safetensors" in names or self._newest:
            content = self._s3.direct.cat_file("bucket/run/best.safetensors")
            (self._folder / "best.safetensors").write_bytes(content)
            best = find_best(self._folder)[1]
            assert (best.score, -best.step) >= self._best  # Of a tie, the earliest stays.
            self._best = best.score, -best.step
        self._newest = max(steps, default=0)
        self._milestones |= {
            step for step in steps if f"{checkpoints.name_of(step)}/milestone" in names
        }
        return self._newest

    def _check_everything(self):
        """While no job runs."""
        time.sleep(0.1)  # For a request that was on its way.
        newest, direct = self._check_what_is_listed(), self._s3.direct
        assert checkpoints.read(f"{URL}/{checkpoints.name_of(newest)}").step == newest
        lines = direct.cat_file("bucket/run/metrics.jsonl").split(b"\n")[:-1]
        stored = list(map(json.loads, lines))
        assert [row["step"] for row in stored if "loss" in row][:newest] == [*range(1, newest + 1)]
        assert self._best[0] >= max(row.get("knn_top1", 0) for row in stored)

    def _compare_with_an_unbroken_run(self):
        # Past all that any launch has scored.
        last, whole = self._newest + 30, self._folder / "whole"
        for run_dir in (URL, whole):
            self._launch(
                f"train.stop_at_step={last}", run_dir=run_dir, target=in_a_hurry
            ).succeeds()
        copy = self._s3.copy("run")
        assert_same_state(copy, whole)
        assert (copy / "best.safetensors").read_bytes() == (whole / "best.safetensors").read_bytes()
        for name in ("loss", "knn_top1"):
            ours, theirs = (
                [(row["step"], row[name]) for row in rows(run, name)] for run in (copy, whole)
            )
            assert ours == theirs
        assert checkpoints.saved(copy).keys() >= set(range(25, last, 25))
        assert not list(copy.glob(".leases/*[0-9a-f]")) and not list(copy.glob("*/damaged-*"))
        return last
