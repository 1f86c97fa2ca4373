"""How ranks find each other, and what they exchange on the host."""

import os
import resource
import socket
import time
from collections import Counter

import psutil
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from dist_ssl.config.loading import load_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed import network
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import joining
from dist_ssl.job.monitoring.monitor import Monitor
from dist_ssl.job.origin import Origin
from dist_ssl.job.setup import set_up
from dist_ssl.job.step_guard import StepGuard
from tests.rigs.jobs import Job, on_ranks
from tests.rigs.runs import METHODS, TINY, data_for
from tests.rigs.steps import feed_without_a_teachers_pass


def exchange(world):
    """Also: a rank that casts a vote does not wait for one that is late."""
    early_vote = world.early_vote()
    time.sleep(world.rank == 2)
    started = time.monotonic()
    early_vote.cast(world.rank == 3)
    seconds = time.monotonic() - started
    votes = world.vote(world.rank == 4, False)
    return votes, early_vote.saw_trouble(), world.gather("x" * world.rank), seconds < 0.5


def test_votes_and_gathers_on_five_ranks():
    texts = ["x" * rank for rank in range(5)]
    assert on_ranks(5, exchange) == [([True, False], True, texts, True)] * 5


class Collectives(TorchDispatchMode):
    """Counts this thread's calls, by group."""

    def __init__(self, names):
        super().__init__()
        self.names, self.calls = names, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = dist.ProcessGroup.unbox(
                next(argument for argument in args if hasattr(argument, "_type"))
            )
            self.calls[self.names.get(group.group_name, "host")] += 1
        return function(*args, **(kwargs or {}))


def calls_in_a_step(world, shards):
    counts, groups = {}, world.groups
    names = {groups.batch_norm.group_name: "batch norm", groups.device.group_name: "device"}
    resnet = ["model.backbone=resnet50", "train.batch_size=4", "train.precision=fp32"]
    for name, settings in {**METHODS, "chunks": ["train.chunk_size=5"], "resnet50": resnet}.items():
        data = data_for(settings, shards)
        config = load_config(TINY, [f"data.train={data}", "log.sample_keys=false", *settings])
        dataset = open_dataset(Search(config.data.train, config.data), world)
        order, step, fit, _ = set_up(
            config, dataset, Origin(), Hardware(config.train, world.device), world
        )
        take_step, monitor = StepGuard(step, fit, world), Monitor(step.state, step.schedule, world)
        with feed_without_a_teachers_pass(dataset, order, step, world) as feed:
            take_step(feed.next())
            with Collectives(names) as counted:
                batch = feed.next()
                monitor.row(take_step(batch), batch, 0)
        counts[name] = counted.calls
    return counts


def test_a_step_waits_for_no_collective_on_the_host(shards):
    counts, _ = on_ranks(2, calls_in_a_step, shards)
    assert all(calls["device"] and not calls["host"] for calls in counts.values()), counts
    # 53 layers and the head's 2, once each way.
    assert counts["resnet50"]["batch norm"] == 106 + 4


def join_three_times_with_few_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = psutil.Process().num_fds() + 8
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, most))
    before = dict(os.environ)
    for _ in range(3):
        with joining(60) as world:
            assert world.gather(os.environ["GLOO_SOCKET_IFNAME"]) == ["lo"] * 3
            assert os.environ["TORCH_GLOO_LAZY_INIT"] == "1"
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limit and dict(os.environ) == before
    assert not dist.is_initialized()


def test_ranks_start_under_a_low_limit_of_open_files_and_leave_no_setting():
    Job(ranks=3, target=join_three_times_with_few_files).succeeds()


def test_the_interface_is_the_one_by_which_other_nodes_reach_the_rendezvous(monkeypatch):
    """On the rendezvous's own node, Debian resolves its name to 127.0.1.1."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.1.1")
    assert network.interface_to_rendezvous(lambda own: own) == "lo"
    for name, addresses in psutil.net_if_addrs().items():
        for own in [entry.address for entry in addresses if entry.family == socket.AF_INET]:
            assert network.interface_to_rendezvous(lambda _, own=own: own) == name
