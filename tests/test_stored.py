"""What users stored with each format version still opens, and goes on as the same run.

`stored/1` has shards with their manifest, a run paused at step 3, and the weights that the same
run had at its end. Never make it again: add a folder for a new version.
"""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from dist_ssl import load_backbone
from tests.rigs.jobs import Job
from tests.rigs.plugins import Small


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda it: it.name
)
def test_a_stored_run_resumes_to_the_same_end(tmp_path, stored):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert "paused" in Job("status", run).succeeds().stdout
    job = Job("train", run / "config.yaml", f"run_dir={run}", f"data.train={stored}/shards")
    assert "Resuming" in job.succeeds().stderr
    ours, theirs = (
        load_backbone(it, backbone=Small().double())[0]
        for it in (run, stored / "final.safetensors")
    )
    assert isinstance(load_backbone(run)[0], Small)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)
