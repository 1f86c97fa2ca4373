"""`embed`: each image's features to a folder of Parquet files."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_ssl.evaluation.each_sample import Output, write_each_sample
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
from dist_ssl.evaluation.features import Block, Extractor
from dist_ssl.evaluation.of_run import Opened


class Embeddings(Output):
    command, contents, activity = "embed", "embeddings", "Embedding"

    def __init__(self, extractor: Extractor, opened: Opened, folder: EmbeddingFolder) -> None:
        super().__init__(extractor, opened, folder)
        self.schema = pa.schema({"embedding": pa.list_(pa.float32(), extractor.width)})

    def columns(self, block: Block) -> dict[str, Any]:
        features = block.features.numpy().astype(np.float32)
        return {"embedding": pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])}


embed = partial(write_each_sample, Embeddings)
