"""The package away from its checkout, and the files that launch it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dist_ssl.config.loading import load_config, preset_names
from tests.rigs.jobs import ROOT, Job, shell, status
from tests.rigs.towers import write_captioned


def test_the_demo_and_the_presets_from_a_wheel(tmp_path):
    source = tmp_path / "source"
    for name in ("dist_ssl", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    shell(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    shell(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    presets = site / "dist_ssl/presets"
    assert (
        sorted(str(path.relative_to(presets))[:-5] for path in presets.rglob("*.yaml"))
        == preset_names()
    )
    # The installed copy's demo, cut to half its length.
    (presets / "demo.yaml").write_text(
        (presets / "demo.yaml").read_text().replace(" epochs: 10", " epochs: 5")
    )
    shown = shell(
        site / "bin/dist-ssl", "demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    before, after = map(float, re.findall(r"([\d.]+)%", shown))
    assert after > before + 2 and status(tmp_path / "dist-ssl-demo/run")["step"] == 115


@pytest.mark.parametrize("name", [name for name in preset_names() if "/" in name])
def test_a_preset_takes_a_step(tmp_path, shards, name):
    small = ["views.size=32", "train.batch_size=4", "train.steps=1", "optim.warmup_epochs=0"]
    small += ["views.small_size=16", "method.hidden_dim=32", "method.out_dim=16", "data.workers=0"]
    small += ["views.start_size=null"]
    if name.startswith("cc12m/"):
        shards = write_captioned(tmp_path / "data")
        small += ["method.text_model=tiny", "method.tokenizer=bytes"]
    assert (
        "images/s"
        in Job("doctor", name, f"data.train={shards}", *small, cwd=tmp_path).succeeds().stdout
    )


def test_the_image_pins_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = project["dependencies"] + [
        requirement for name in Requirement(*extras["all"]).extras for requirement in extras[name]
    ]
    lines = (ROOT / "docker/requirements.txt").read_text().splitlines()[1:]
    pins = {
        canonicalize_name(name): version for name, version in (line.split("==") for line in lines)
    }
    assert all(
        pins[canonicalize_name(requirement.name)] in requirement.specifier
        for requirement in map(Requirement, wanted)
    )


def test_the_docker_job_passes_the_key_by_name_only(tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "docker").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "WANDB_API_KEY": "s3cret"}
    environment |= {"DATA": str(tmp_path), "RUNS": str(tmp_path / "my runs")}
    environment |= {"RDZV_CONF": "a=1", "WANDB_PROJECT": "p", "WANDB_DIR": "/on/the/host"}
    environment |= {"RDMA_DEVICES": str(tmp_path)}
    script = [ROOT / "launch/docker.sh", "cifar10/simclr"]
    words = shell(*script, "run_dir=/runs/a", env=environment).splitlines()
    assert {"--gpus", "--shm-size", "WANDB_API_KEY", f"{tmp_path}/my runs:/runs"} <= set(words)
    assert words[-3:] == ["train", "cifar10/simclr", "run_dir=/runs/a"] and "s3cret" not in str(
        words
    )
    assert {"RDZV_CONF", "WANDB_PROJECT", "--device", "IPC_LOCK", "memlock=-1"} <= set(words)
    assert "WANDB_DIR" not in words
    assert (
        sum(bool(re.match(r"(TORCHINDUCTOR|TRITON)_CACHE_DIR=/runs/", word)) for word in words) == 2
    )
    no_rdma = environment | {"RDMA_DEVICES": str(tmp_path / "absent")}
    assert "--device" not in shell(*script, "run_dir=/runs/a", env=no_rdma)
    assert subprocess.run(script, env=environment, capture_output=True).returncode == 2
    bare = {"PATH": environment["PATH"], "AWS_SECRET_ACCESS_KEY": "s3cret"}
    words = shell(*script, "run_dir=s3://b/run", "data.train=s3://b/set", env=bare).splitlines()
    assert "--volume" not in words and "AWS_SECRET_ACCESS_KEY" in words
    assert "--restart" not in words and {"RELAUNCHES=3", "GRACE_SECONDS=170", "180"} <= set(words)

    (tmp_path / ".aws").mkdir()
    (bundle := tmp_path / "my ca.pem").touch()
    own = {"HOME": str(tmp_path), "AWS_PROFILE": "lab", "AWS_CA_BUNDLE": str(bundle)}
    words = shell(*script, "run_dir=s3://b/run", env=bare | own).splitlines()
    assert {f"{bundle}:/run/AWS_CA_BUNDLE:ro", "AWS_CA_BUNDLE=/run/AWS_CA_BUNDLE"} <= set(words)
    assert {f"{tmp_path}/.aws:/tmp/.aws:ro", "AWS_PROFILE"} <= set(words)
    assert "HOME=/tmp " in (ROOT / "docker/Dockerfile").read_text()


def test_the_kubernetes_job_hangs_together():
    service, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    environment = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert (
        environment["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    )
    assert (
        pod["subdomain"] == service["metadata"]["name"] and service["spec"]["clusterIP"] == "None"
    )
    assert int(environment["NNODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert 30 < int(environment["GRACE_SECONDS"]) < pod["terminationGracePeriodSeconds"]
    config = load_config(container["args"][1], container["args"][2:])
    assert config.run_dir.startswith("s3://") and all(
        "emptyDir" in volume for volume in pod["volumes"]
    )
    assert [mount["name"] for mount in container["volumeMounts"]] == [
        volume["name"] for volume in pod["volumes"]
    ]

    (scratch,) = [volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == "scratch"]
    requests = container["resources"]["requests"]
    assert config.data.cache_size < 0.9 * int(scratch["sizeLimit"].removesuffix("Gi")) * 2**30
    assert requests["ephemeral-storage"] == scratch["sizeLimit"] and {"cpu", "memory"} < {*requests}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_slurm_asks_for_memory_and_time_and_the_image_has_the_verbs_libraries():
    script = (ROOT / "launch/slurm.sh").read_text()
    grace, warning = (
        re.search(rf"{prefix}(\d+)", script)[1] for prefix in ("GRACE_SECONDS:-", "USR1@")
    )
    assert "\n#SBATCH --mem=0\n" in script and 30 < int(grace) < int(warning)
    words = (ROOT / "docker/Dockerfile").read_text().split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(words)


def test_slurm_sees_progress_in_a_bucket(tmp_path, s3, unbroken):
    """With Slurm's own programs as stand-ins. `make test-cluster` has the real ones."""
    s3.upload(unbroken, "run")
    (work := tmp_path / "work").mkdir()
    (tmp_path / "srun").symlink_to(shutil.which("true"))
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
    }
    environment |= {f"SLURM_{name}": "1" for name in ("JOB_ID", "JOB_NUM_NODES", "CPUS_ON_NODE")}
    script = ["bash", ROOT / "launch/slurm.sh", "demo", "run_dir=s3://bucket/run"]
    shell(*script, cwd=work, env=environment | {"MASTER_ADDR": "127.0.0.1"})
    (launches,) = work.iterdir()
    assert launches.read_text().split() == ["from", "checkpoint", "step", "10"]
