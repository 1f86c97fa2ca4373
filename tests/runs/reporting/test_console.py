"""The console when nobody reads it, under a caller's process group, and in a notebook."""

import os
import pty
import subprocess
import sys

import nbclient
import nbformat
import pytest
import torch.distributed as dist

from dist_ssl import console, progress
from dist_ssl.console import say
from tests.rigs.jobs import Job, wait_until
from tests.rigs.runs import TINY

TALKER = """
import sys
from dist_ssl.console import say, show
from dist_ssl.progress import progress

with progress("Outer", 2) as advance:
    open(sys.argv[1], "w").close()
    sys.stdin.read()
    with progress("Inner", 2) as inner:
        inner()
        say("a message")
    advance(1, "a note")
say("a message")
show("a result")
"""


@pytest.mark.parametrize("kind", ["pipe", "terminal", "closed"])
def test_a_lost_reader_is_no_fault(tmp_path, kind):
    ours, theirs = pty.openpty() if kind == "terminal" else os.pipe()
    os.mkfifo(tmp_path / "ready")
    script = 'exec "$@" 2>&-' if kind == "closed" else 'exec "$@"'
    process = subprocess.Popen(
        ["sh", "-c", script, "-", sys.executable, "-c", TALKER, tmp_path / "ready"],
        stdin=subprocess.PIPE,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": ""},
    )
    (tmp_path / "ready").read_text()
    os.close(ours)
    os.close(theirs)
    process.communicate(timeout=60)
    assert process.returncode == 0


def speak_in_a_group_of_the_callers(store):
    rank = int(os.environ.pop("RANK"))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    say(f"I am rank {rank}")
    dist.barrier()


def test_the_first_rank_is_known_with_no_variable(tmp_path):
    job = Job(tmp_path / "store", ranks=2, target=speak_in_a_group_of_the_callers).succeeds()
    assert "I am rank 0" in job.stderr and "I am rank 1" not in job.stderr


CELL = """
from pathlib import Path
from dist_ssl import progress
from dist_ssl.config.loading import load_config
from dist_ssl.runs.reporting.reporter import Reporter
from dist_ssl.storage.disk import Disk

progress._SECONDS_BETWEEN_BARS = 1e-9
reporter = Reporter(Disk(Path()), load_config({tiny!r}, []), 3, None, "id")
with progress.progress("Training", 3, unit="steps") as advance:
    for step in (1, 2, 3):
        advance(1, "a note")
        reporter.log({{"step": step, "loss": 10 - step}})
reporter.write_last_report("finished", 3, None)
reporter.close()
"""


def test_a_notebook_gets_one_bar_and_one_set_of_curves_redrawn_in_place(tmp_path):
    drawn = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            drawn.append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, *rest)

    cell = nbformat.v4.new_code_cell(CELL.format(tiny=str(TINY)))
    notebook = nbformat.v4.new_notebook(cells=[cell])
    Watching(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    bar, curves = notebook.cells[0].outputs
    assert any("2/3 steps" in text and "a note" in text for text in drawn)
    assert bar.data == {"text/plain": ""} and "loss <b>7</b>" in curves.data["text/html"]


def test_silent_work_is_heard_of_by_its_innermost_name(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0.05)
    heard = []

    def hears(words):
        heard.append(capsys.readouterr().err)
        return words in "".join(heard)

    with progress.progress("Training", 1200, unit="steps", done=7):
        wait_until(lambda: hears("Training: 7/1,200 steps, 0:00:0"), 10)
        with console.still_working("Compiling"):
            wait_until(lambda: hears("Compiling: 0:00:0"), 10)
            heard.clear()
            wait_until(lambda: hears("Compiling"), 10)
            assert not hears("Training")


def test_a_count_has_its_noun_in_the_right_number():
    assert [console.counted(count, "shard") for count in (0, 1, 3000)] == [
        "0 shards",
        "1 shard",
        "3,000 shards",
    ]
    assert console.counted(2, "class", "classes") == "2 classes"


def test_work_within_work_shares_the_terminals_bar(monkeypatch):
    monkeypatch.setattr(progress, "shows_bar", lambda: True)
    with progress.progress("Training", 2):
        (bar,) = progress._open_bars
        for _ in progress.tracked("kNN", [1]):
            assert [task.description for task in bar.tasks] == ["Training", "kNN"]
        assert len(bar.tasks) == 1
    assert not progress._open_bars
