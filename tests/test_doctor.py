import re

from tests.rigs.jobs import Job
from tests.rigs.runs import TINY


def test_no_gpu_and_no_login_are_notes(tmp_path):
    shown = Job("doctor", cwd=tmp_path).succeeds().stdout
    assert re.search(r"note +devices +No GPU", shown) and re.search(r"note +W&B", shown)
    assert all(word in shown for word in ("torch", "shared memory", "disk"))


def test_a_config_on_two_ranks_leaves_nothing_behind(tmp_path, shards):
    shown = Job("doctor", TINY, f"data.train={shards}", ranks=2, cwd=tmp_path).succeeds().stdout
    assert "2 ranks is right" in shown and "61 samples in 4 shards" in shown
    assert re.search(r"one step .* images/s .* peak memory", shown) and not list(tmp_path.iterdir())


def test_problems_come_with_their_fixes(tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        node.mkdir()
    job = Job("doctor", TINY, "data.train=/nowhere", ranks=2, cwd=nodes)
    assert "2 problem" in job.fails()
    assert "Put run_dir on a shared disk" in job.stdout and "/nowhere does not exist" in job.stdout
