import pytest

from tests.cluster.conftest import SETTINGS, kill_all_in
from tests.rigs.jobs import Torchrun, column, shell, status, wait_for_step, wait_until
from tests.rigs.runs import arguments, assert_same_state

pytestmark = pytest.mark.cluster


def test_a_job_shrinks_and_grows_and_ends_as_one_process_does(
    tmp_path, shards, new_namespace, one_process
):
    nodes, run, slow = [new_namespace(), new_namespace()], tmp_path / "run", tmp_path / "slow"
    shell(
        "ip",
        "link",
        "add",
        "eth0",
        "netns",
        nodes[0],
        "type",
        "veth",
        "peer",
        "eth0",
        "netns",
        nodes[1],
    )
    for number, node in enumerate(nodes):
        shell("ip", "-n", node, "addr", "add", f"10.77.0.{number + 1}/24", "dev", "eth0")
        shell("ip", "-n", node, "link", "set", "eth0", "up")

    def start(number):
        environment = {
            "NNODES": "1:2",
            "MASTER_ADDR": "10.77.0.1",
            "NODE_RANK": str(number),
            "NODE_ADDR": f"10.77.0.{number + 1}",
            "RDZV_CONF": "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=5",
            "SLOW_WHILE": str(slow),
        }
        prefix = ["ip", "netns", "exec", nodes[number]]
        return Torchrun(
            *arguments(run, shards, *SETTINGS, "checkpoint.every_steps=1"),
            ranks=1,
            env=environment,
            prefix=prefix,
        )

    def trains_on(ranks):
        wait_until(
            lambda: status(run).get("world_size") == ranks and status(run)["state"] == "running",
            150,
        )
        wait_for_step(run, status(run)["step"] + 3)

    slow.touch()
    with start(0) as first, start(1):
        trains_on(2)
        kill_all_in(nodes[1])
        trains_on(1)
        with start(1) as returned:
            trains_on(2)
            slow.unlink()
            assert [first.process.wait(240), returned.process.wait(60)] == [0, 0], first.output
    assert (status(run)["state"], status(run)["world_size"]) == ("finished", 2)
    assert column(run, "keys") == column(one_process, "keys")
    assert_same_state(run, one_process, 1e-8)
