"""`predict`: each image's class and probabilities to Parquet files, or its mask to a PNG file."""

import json
import os
from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.decoding.masks import prediction_png
from dist_ssl.errors import UserError
from dist_ssl.evaluation.confusion import predicted_mask
from dist_ssl.evaluation.each_sample import Output, as_utf8, write_each_sample
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
from dist_ssl.evaluation.features import Block, Extractor
from dist_ssl.evaluation.of_run import Opened
from dist_ssl.loading.own_data import OwnData
from dist_ssl.loading.reading import About
from dist_ssl.models.task_heads import Predictor
from dist_ssl.models.text import digest_of_tensors
from dist_ssl.storage.store import at_once

MASKS = "masks"


class Predictions(Output):
    """The `features` of its blocks are the head's probabilities."""

    command, contents, activity = "predict", "predictions", "Predicting"

    def __init__(self, extractor: Extractor, opened: Opened, folder: EmbeddingFolder) -> None:
        assert extractor.head
        self.classes, config = extractor.head.spec.classes, extractor.config
        settings = config.eval.model_copy(update={"fit": opened.model.weights.fit_of_head})
        predictor = replace(
            extractor,
            backbone=Predictor(extractor.backbone, extractor.head),
            config=config.model_copy(update={"eval": settings}),
        )
        super().__init__(predictor, opened, folder)
        self.schema = pa.schema(self._fields(), {"classes": json.dumps(self.classes.names)})

    def identity(self) -> dict[str, Any]:
        known, head = super().identity(), self.model.weights.head
        assert head
        about = json.dumps([known["weights"], self.classes.saved()])
        return known | {"weights": digest_of_tensors(head.tensors, about)}

    def columns(self, block: Block) -> dict[str, Any]:
        for about, row in zip(block.abouts, block.features, strict=True):
            if not row.isfinite().all():
                name = about.path or about.key
                raise UserError(f"The model's output for {name} is not finite. Check its weights.")
        return self._values(block)

    def _fields(self) -> dict[str, pa.DataType]:
        probabilities = pa.list_(pa.float32(), len(self.classes))
        return {"prediction": pa.string(), "probabilities": probabilities}

    def _values(self, block: Block) -> dict[str, Any]:
        numbers = block.features.argmax(1).tolist()
        flat = block.features.numpy().astype(np.float32).ravel()
        return {
            "prediction": [as_utf8(self.classes.names[number]) for number in numbers],
            "probabilities": pa.FixedSizeListArray.from_arrays(flat, len(self.classes)),
        }


class PredictedMasks(Predictions):
    """Each is at its image's own size, and holds the values or colours that were trained on."""

    def __init__(self, extractor: Extractor, opened: Opened, folder: EmbeddingFolder) -> None:
        super().__init__(extractor, opened, folder)
        self._repeated_keys = lru_cache(2)(self._find_repeated_keys)

    def check_folder(self) -> None:
        if self.folder.store.holds(MASKS) and not self.folder.has_begun:
            taken = self.folder.store.place(MASKS)
            raise UserError(f"{taken} exists, and would be overwritten. Choose an empty folder.")
        out = Path(os.path.realpath(self.folder.store.place()))
        for shard in self.dataset.shards:
            source = os.path.realpath(shard.location)
            if os.path.isdir(source) and out.is_relative_to(source):
                raise UserError(
                    f"{self.folder} lies in {shard.location}, so its masks would become part of "
                    "that data. Choose a folder outside it."
                )

    def _fields(self) -> dict[str, pa.DataType]:
        return {"mask": pa.string()}

    def _values(self, block: Block) -> dict[str, Any]:
        names = list(map(self._file_name, block.indices.tolist(), block.abouts))
        files = zip(names, map(self._png, block.features, block.abouts), strict=True)
        at_once(lambda file: self.folder.store.put(*file), files)
        return {"mask": names}

    def _png(self, probabilities: Tensor, about: About) -> bytes:
        assert about.size and self.classes.masks
        on_device = probabilities.to(self.extractor.world.device)
        numbers = predicted_mask(on_device, about.size[::-1]).cpu().numpy()
        return prediction_png(numbers, self.classes.masks)

    def _file_name(self, index: int, about: About) -> str:
        """The image's own, with its shard's in front if there are several."""
        number, name = int(self.dataset.shard_numbers(np.array(index))), about.key
        if name.casefold() in self._repeated_keys(number):
            name += f"~{index}"
        if len(self.dataset.shards) > 1:
            name = f"{self.dataset.shards[number].name}/{name}"
        # A table or a tar may name a place outside the folder.
        parts = ["__" if part == ".." else part for part in PurePosixPath(name.lstrip("/")).parts]
        return f"{MASKS}/{as_utf8('/'.join(parts))}.png"

    def _find_repeated_keys(self, shard_number: int) -> set[str]:
        """As `a.jpg` beside `A.png` has. Some disks take no notice of case."""
        dataset, shard = self.dataset, self.dataset.shards[shard_number]
        if isinstance(dataset, OwnData):
            return set()
        if folder := dataset.folders.get(shard.url):
            keys = [folder.image(row).key for row in range(len(folder.files))]
        else:
            with ShardStore(self.extractor.config.data).reading(shard) as (_, table):
                keys = [table.keys[row] for row in range(len(table.spans))]
        return {key for key, count in Counter(map(str.casefold, keys)).items() if count > 1}


def _output(extractor: Extractor, opened: Opened, folder: EmbeddingFolder) -> Output:
    if not extractor.head:
        raise UserError(
            f"{opened.model.source.origin} has no head, so it cannot predict. Give it one with: "
            "dist-ssl train finetune model.backbone=MODEL data.train=LABELLED_DATA"
        )
    if not extractor.head.spec.classes.masks:
        return Predictions(extractor, opened, folder)
    output = PredictedMasks(extractor, opened, folder)
    output.check_folder()
    return output


predict = partial(write_each_sample, _output)
