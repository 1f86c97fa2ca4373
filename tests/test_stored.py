"""What users stored with each format version still opens, and goes on as the same run.

Each folder of `stored/` has a run paused at step 3, and the weights that the same run had at its
end, both written by the release of that version. Those without shards of their own use `1/shards`.
Never make one again: add a folder for a new version.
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
    shards = stored / "shards" if (stored / "shards").exists() else stored.with_name("1") / "shards"
    command = ["train", stored / "run/config.yaml", f"run_dir={run}", f"data.train={shards}"]
    # The second launch starts from a checkpoint in today's format.
    for pause in ("train.stop_at_step=5", "train.stop_at_step=null"):
        assert "Resuming" in Job(*command, pause).succeeds().stderr
    ours, theirs = (
        load_backbone(model, backbone=Small().double())[0]
        for model in (run, stored / "final.safetensors")
    )
    assert isinstance(load_backbone(run)[0], Small)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)
