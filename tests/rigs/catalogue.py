"""Opening and reading a data set in the test's own process."""

import json
from pathlib import Path

import numpy as np

from dist_ssl.config.loading import build_config
from dist_ssl.data.catalogue.dataset import recorded_shards
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import CentreCrop
from dist_ssl.distributed.processes.ranks import Ranks


def settings(**data):
    return build_config({"data": data}).data


def dataset(sources, resuming=None, thorough=False, label_field=None, groups=True, **data):
    chosen = settings(train=str(sources) if isinstance(sources, Path) else sources, **data)
    before = recorded_shards(json.loads(json.dumps(resuming.record()))) if resuming else []
    search = Search(
        chosen.train, chosen, before, thorough=thorough, groups=groups, label_field=label_field
    )
    return open_dataset(search, Ranks())


def images(opened, store=None, **data):
    store, found = store or ShardStore(settings(**data)), []
    for shard in opened.shards:
        with store.open(shard) as (descriptor, table):
            found += [table.read_image(descriptor, row) for row in range(len(table.spans))]
    return found


def metadata(opened, label_field=None, **data):
    """What evaluation learns of each sample."""
    reader = Reader(ShardStore(settings(**data)), CentreCrop(4), True, label_field)
    count = len(opened)
    pixels = [np.empty((count, 4, 4, 3), np.uint8)]
    return reader.read(opened.samples(np.arange(count)), np.zeros((count, 1)), pixels)
