import pytest

from tests.rigs.wandb_server import WandbServer


@pytest.fixture
def service():
    with WandbServer() as server:
        yield server
