"""The shipped Dockerfile, built by buildah on a Debian base made here."""

import os
import re
import subprocess

import psutil
import pytest

from tests.rigs import ENVIRONMENT
from tests.rigs.jobs import ROOT, shell, status, wait_for_step

pytestmark = pytest.mark.cluster
STRANGER = "23456:23456"  # in no /etc/passwd


@pytest.fixture(scope="module")
def in_image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    buildah = ["buildah", "--root", folder / "store", "--runroot", folder / "run"]
    shell("debootstrap", "--variant=minbase", "bookworm", folder / "base")
    base = shell(*buildah, "from", "scratch").strip()
    shell(*buildah, "add", "--quiet", base, folder / "base", "/")
    shell(*buildah, "commit", "--rm", base, "localhost/base")
    build = [
        *buildah,
        "build",
        "--isolation=chroot",
        "--pull-never",
        "--build-arg=BASE=localhost/base",
    ]
    for name in ("PIP_CERT", "PIP_FIND_LINKS"):
        if os.path.exists(path := os.environ.get(name, "")):
            build += [f"--volume={path}:/run/{name}:ro", f"--build-arg={name}=/run/{name}"]
    shell(*build, "--file=docker/Dockerfile", "--tag=localhost/dist-ssl", ".", cwd=ROOT)
    container = shell(*buildah, "from", "--pull-never", "localhost/dist-ssl").strip()
    template = "{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}"
    entry_point = shell(*buildah, "inspect", "--format", template, container).split()
    runs = folder / "runs"
    runs.mkdir()
    runs.chmod(0o777)

    def command(*arguments, user=STRANGER, bucket=None):
        options = [f"--user={user}"] * bool(user) + [f"--volume={runs}:/runs"] * (not bucket)
        variables = ENVIRONMENT | (bucket.environment if bucket else {})
        options += [f"--env={name}={value}" for name, value in variables.items()]
        return [
            *buildah,
            "run",
            "--isolation=chroot",
            *options,
            container,
            "--",
            *entry_point,
            *arguments,
        ]

    command.runs = runs
    yield command
    shell(*buildah, "rm", "--all")
    shell(*buildah, "rmi", "--all", "--force")


def test_it_is_not_root_and_has_the_extras_and_no_build_settings(in_image):
    assert shell(*in_image("id", "-u", user=None)).strip() == "1000"
    shell(
        *in_image("python", "-c", "import s3fs, gcsfs, onnxscript, pillow_heif, wandb_workspaces")
    )
    assert "PIP_" not in shell(*in_image("env"))


def test_the_demo_and_then_the_entry_points_torchrun(in_image):
    before, after = map(float, re.findall(r"([\d.]+)%", shell(*in_image("demo", "/runs/demo"))))
    assert after > before + 3
    assert (in_image.runs / "demo/run/backbone.safetensors").stat().st_uid == 23456

    train = ["train", "demo", "data.train=/runs/demo/shards/train"]
    refused = subprocess.run(in_image(*train, "run_dir=/tmp/lost"), capture_output=True, text=True)
    assert refused.returncode != 0 and "would vanish" in refused.stderr

    with subprocess.Popen(in_image(*train, "run_dir=/runs/stopped")) as job:
        wait_for_step(in_image.runs / "stopped", 1)
        (init,) = [
            child
            for child in psutil.Process(job.pid).children(recursive=True)
            if child.name() == "tini"
        ]
        init.terminate()
        job.wait(60)
    assert status(in_image.runs / "stopped")["state"] == "interrupted"


def test_a_run_in_a_bucket_needs_no_volume(in_image, s3, shards):
    s3.upload(shards, "shards")
    train = ["train", "demo", "data.train=s3://bucket/shards", "run_dir=s3://bucket/run"]
    for launch, step in enumerate((4, 10)):
        own = [f"data.cache_dir=/tmp/disk-{launch}", f"train.stop_at_step={step}"]
        shell(*in_image(*train, *own, bucket=s3))
        assert status(s3.copy("run"))["checkpoint_step"] == step
    assert "finished" in shell(*in_image("compare", "s3://bucket", bucket=s3))
