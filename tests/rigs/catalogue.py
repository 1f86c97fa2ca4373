"""Opening and reading a data set in the test's own process."""

from dist_ssl.catalogue.dataset import recorded_shards
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.config.loading import build_config
from dist_ssl.processes.ranks import Ranks


def settings(**data):
    return build_config({"data": data}).data


def dataset(sources, resuming=None, thorough=False, **data):
    chosen = settings(train=sources, **data)
    before = recorded_shards(resuming.record()) if resuming else []
    return open_dataset(Search(chosen.train, chosen, before, thorough=thorough), Ranks())


def images(opened, store=None, **data):
    store, found = store or ShardStore(settings(**data)), []
    for shard in opened.shards:
        with store.open(shard) as (descriptor, table):
            found += [table.read_image(descriptor, row) for row in range(len(table))]
    return found
