"""Whether a data set's samples are tiles or slices."""

import numpy as np

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue.cut_folder import CutFolder
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import NoViews
from dist_ssl.storage.locations import parent_of

_SAMPLES_SEEN, _FOLDERS_SEEN = 256, 4


def has_places(dataset: Dataset, settings: Data) -> bool:
    """In a folder of shards, some samples of the first speak for all."""
    folders = dataset.folders
    if any(isinstance(folder, CutFolder) and folder.is_cut for folder in folders.values()):
        return True
    if isinstance(dataset, OwnData) or not dataset.selection.cuts_files:
        return False
    firsts: dict[str, np.ndarray] = {}
    for start, shard in zip(dataset.starts.tolist(), dataset.shards, strict=False):
        is_tar = shard.url not in folders and not shard.is_parquet
        if is_tar and shard.count and not shard.skipped and len(firsts) < _FOLDERS_SEEN:
            firsts.setdefault(
                parent_of(shard.url), start + np.arange(min(shard.count, _SAMPLES_SEEN))
            )
    reader = Reader(ShardStore(settings), NoViews(), describe=True)
    return any(
        meta.place and meta.place.suffix
        for indices in firsts.values()
        for meta in reader.read(dataset.samples(indices), np.zeros((len(indices), 1), int), [])
    )
