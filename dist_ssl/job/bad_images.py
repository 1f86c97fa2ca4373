"""Images that cannot be read: each is named once, and too many stop the run."""

import numpy as np

from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.loader import Batch
from dist_ssl.errors import UserError

_ALWAYS_ALLOWED = 10


class BadImages:
    """Keeps `known`, the run's set of sample numbers. `usable` marks the shards that are read."""

    def __init__(
        self, known: set[int], dataset: Dataset, usable: np.ndarray, most_share: float
    ) -> None:
        numbers = np.array(sorted(known), np.int64)
        known.intersection_update(numbers[usable[dataset.shard_numbers(numbers)]].tolist())
        self.known, self.dataset, self.most_share = known, dataset, most_share

    def new_in(self, batch: Batch) -> dict[int, str]:
        return {index: fault for index, fault in batch.faults.items() if index not in self.known}

    def count(self, of_each_rank: list[dict[int, str]]) -> None:
        """Every rank must be given the same."""
        for index, fault in {
            key: fault for new in of_each_rank for key, fault in new.items()
        }.items():
            self.known.add(index)
            say(f"Bad image, replaced: {fault}.")
        bad, total = len(self.known), len(self.dataset)
        if bad > max(_ALWAYS_ALLOWED, self.most_share * total):
            skipping = "" if self.dataset.folders else ", or skip their shards (data.skip_shards)"
            raise UserError(
                f"{bad:,} of {total:,} images cannot be read, more than the "
                f"{100 * self.most_share:g}% that this run may replace. To go on with it, add "
                f"data.max_bad_share=1{skipping}. Mending or removing the files named above "
                "changes the data, and takes a new run_dir."
            ).on_all_ranks()
