from itertools import islice

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from dist_ssl.data.loading.order import Order
from dist_ssl.distributed.processes.ranks import Ranks

shard_sizes = st.lists(st.integers(0, 60), min_size=1, max_size=12).map(np.array)


def share(batch, rank, ranks):
    return Ranks(rank=rank, size=ranks).share(batch)


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    return [order.indices(step, range(order.batch_size)) for step in steps]


@given(
    shard_sizes,
    st.integers(2, 40),
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(0, 2**63 - 1),
)
def test_the_rules_of_the_order(counts, batch, lanes, ranks, seed):
    assume(counts.sum() >= batch >= ranks)
    order = Order(counts, seed, batch, lanes)
    batches = epoch(order, 1)
    seen = np.concatenate(batches)
    assert len(seen) == len(set(seen)) == counts.sum() // batch * batch
    assert 0 <= seen.min() <= seen.max() < counts.sum()
    shares = [share(batch, rank, ranks) for rank in range(ranks)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for step in {0, len(batches) // 2, len(batches) - 1}:
        # A new object, as after a resume, gives each rank its part of the same batch.
        fresh, at = Order(counts, seed, batch, lanes), len(batches) + step
        assert np.array_equal(
            np.concatenate([fresh.indices(at, share) for share in shares]), batches[step]
        )
        ahead = fresh.shards_ahead(at, shares[-1], last_step=10**6)
        assert len(ahead) <= 2 * len(set(fresh.lanes_of(shares[-1]))) and counts[ahead].all()


@given(shard_sizes, st.data())
def test_a_stand_in_depends_on_its_place_and_is_from_a_usable_shard(counts, data):
    usable = (counts > 0) & data.draw(
        st.lists(st.booleans(), min_size=len(counts), max_size=len(counts))
    )
    assume(usable.any() and counts.sum() >= 2)
    index = data.draw(st.integers(0, counts.sum() - 1))
    first, again = (
        list(islice(Order(counts, 0, 2, 2).stand_ins(0, index, usable), 9)) for _ in range(2)
    )
    assert first == again and usable[np.searchsorted(counts.cumsum(), first, side="right")].all()


def test_each_epoch_has_a_new_order_and_new_views():
    order = Order(np.array([5, 0, 17, 106]), 0, 16, 32)
    assert not np.array_equal(epoch(order, 0), epoch(order, 1))
    seeds = [order.view_seeds(step, np.arange(128), 2) for step in (0, 8)]
    assert len(np.unique(seeds)) == 2 * 128 * 2


def test_shards_of_one_class_each_are_well_mixed():
    batches = epoch(Order(np.full(16, 100), 0, 32, 32), 0)
    assert np.mean([len(set(batch // 100)) for batch in batches]) >= 12


def test_each_of_two_nodes_reads_half_of_512_shards():
    order = Order(np.full(512, 64), 0, 256, 32)
    for node in range(2):
        own = share(256, node, 2)
        ahead = {
            shard for step in range(128) for shard in order.shards_ahead(step, own, last_step=128)
        }
        read = {index // 64 for step in range(128) for index in order.indices(step, own)}
        assert ahead == read and len(read) == 256
