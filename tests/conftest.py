import os

import pytest
from hypothesis import HealthCheck, settings

from dist_ssl.distributed.processes.collector import collect_old_objects_rarely
from tests.rigs import ENVIRONMENT, files, jobs, runs
from tests.rigs.buckets import minio, s3  # noqa: F401

collect_old_objects_rarely()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run tests/gpu's ranks on the CPU")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory, request):
    """No test sees the developer's keys, caches or, unless it asks for one, GPU."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        if name not in ENVIRONMENT:
            del os.environ[name]
    for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        os.environ[name] = str(home)
    os.environ |= {"NETRC": str(home / "netrc"), "PYTHONPATH": str(jobs.ROOT)}
    if request.config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """61 samples: four steps an epoch of the tiny config."""
    return files.write_shards(tmp_path_factory.mktemp("shards"), [13, 20, 7, 21])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return files.write_photos(tmp_path_factory.mktemp("photos"), 90)


@pytest.fixture(scope="session")
def test_photos(tmp_path_factory):
    return files.write_photos(tmp_path_factory.mktemp("test-photos"), 45, first_seed=1000)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, shards):
    """The tiny config's run, to compare with. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("unbroken")
    runs.train(run_dir, shards).succeeds()
    return run_dir
