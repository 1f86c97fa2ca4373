"""`predict`: each image's class and probabilities to Parquet files, or its mask to a file."""

import json
from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
from torch import Tensor

from dist_ssl.console import still_working
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.decoding.masks import prediction_png
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.errors import UserError
from dist_ssl.evaluation import whole_masks
from dist_ssl.evaluation.confusion import predicted_mask
from dist_ssl.evaluation.each_sample import Output, write_each_sample
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder, as_lists, as_utf8
from dist_ssl.evaluation.features import Block, Extractor
from dist_ssl.evaluation.mosaics import Mosaic, Mosaics, check_is_outside, inside_folder
from dist_ssl.evaluation.trained.opening import Model
from dist_ssl.models.task_heads import Predictor
from dist_ssl.models.text import digest_of_tensors
from dist_ssl.storage.store import at_once

# pyarrow passes over names that start with _, and so reads the whole folder as one table.
MASKS = "_masks"


class Predictions(Output):
    """The `features` of its blocks are the head's probabilities."""

    command, contents, activity = "predict", "predictions", "Predicting"

    def prepare(self) -> pa.Schema:
        extractor, head = self.extractor, self.extractor.head
        assert head
        self.classes = head.spec.classes
        config = extractor.config.replacing("eval", fit=self.model.weights.fit_of_head)
        self.extractor = replace(
            extractor, backbone=Predictor(extractor.backbone, head), config=config
        )
        return pa.schema(self._fields(), {"classes": json.dumps(self.classes.names)})

    def identity(self) -> dict[str, Any]:
        known, head = super().identity(), self.model.weights.head
        assert head
        meta = json.dumps([known["weights"], self.classes.saved()])
        return known | {"weights": digest_of_tensors(head.tensors, meta)}

    def columns(self, block: Block) -> dict[str, Any]:
        for meta, row in zip(block.metadata, block.features, strict=True):
            if not row.isfinite().all():
                name = meta.path or meta.key
                raise UserError(f"The model's output for {name} is not finite. Check its weights.")
        return self._values(block)

    def _fields(self) -> dict[str, pa.DataType]:
        probabilities = pa.list_(pa.float32(), len(self.classes))
        return {"prediction": pa.string(), "probabilities": probabilities}

    def _values(self, block: Block) -> dict[str, Any]:
        numbers = block.features.argmax(1).tolist()
        return {
            "prediction": [as_utf8(self.classes.names[number]) for number in numbers],
            "probabilities": as_lists(block.features.numpy()),
        }


class PredictedMasks(Predictions):
    """Each is at its image's own size, and holds the values or colours that were trained on."""

    def prepare(self) -> pa.Schema:
        store = self.folder.store
        if store.holds(MASKS) and not self.folder.has_begun:
            taken = store.place(MASKS)
            raise UserError(f"{taken} exists, and would be overwritten. Choose an empty folder.")
        check_is_outside(store, self.dataset, "masks")
        self._mosaics = Mosaics(self.dataset)
        self._repeated_keys = lru_cache(2)(self._find_repeated_keys)
        return super().prepare()

    def finish(self) -> None:
        if not self._mosaics:
            return
        assert self.classes.masks
        store, reader = self.folder.store, PieceReader(ShardStore(self.extractor.config.data))
        with still_working("Putting the masks together"), store.stage() as stage:
            for mosaic, rows in self._mosaics.rows(self.folder, whole_masks.COLUMN):
                whole_masks.write_mask(stage / "mask", mosaic, rows, self.classes.masks, reader)
                store.move_in(_name_of_whole(mosaic), stage / "mask")

    def _fields(self) -> dict[str, pa.DataType]:
        return {"mask": pa.string()} | ({whole_masks.COLUMN: pa.binary()} if self._mosaics else {})

    def _values(self, block: Block) -> dict[str, Any]:
        """A tile's or a slice's mask stays in its row, until its scene or volume is complete."""
        names, files = [], []
        in_rows: list[bytes | None] = []
        shards = self.dataset.shard_numbers(block.indices).tolist()
        rows = zip(shards, block.indices.tolist(), block.metadata, block.features, strict=True)
        for shard, index, meta, probabilities in rows:
            png = self._png(probabilities, meta)
            if mosaic := self._mosaics.of(self.dataset.shards[shard].name, meta.path):
                names.append(_name_of_whole(mosaic))
                in_rows.append(png)
            else:
                names.append(self._file_name(shard, index, meta))
                in_rows.append(None)
                files.append((names[-1], png))
        at_once(lambda file: self.folder.store.put(*file), files)
        return {"mask": names} | ({whole_masks.COLUMN: in_rows} if self._mosaics else {})

    def _png(self, probabilities: Tensor, meta: Metadata) -> bytes:
        assert meta.size and self.classes.masks
        on_device = probabilities.to(self.extractor.world.device)
        numbers = predicted_mask(on_device, meta.size[::-1]).cpu().numpy()
        return prediction_png(numbers, self.classes.masks)

    def _file_name(self, shard_number: int, index: int, meta: Metadata) -> str:
        """The image's own, with its shard's in front if there are several."""
        name = meta.key
        if name.casefold() in self._repeated_keys(shard_number):
            name += f"~{index}"
        if len(self.dataset.shards) > 1:
            name = f"{self.dataset.shards[shard_number].name}/{name}"
        return f"{MASKS}/{inside_folder(name)}.png"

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


def _name_of_whole(mosaic: Mosaic) -> str:
    return f"{MASKS}/{mosaic.name}{whole_masks.ending_of(mosaic)}"


def _output(
    extractor: Extractor, model: Model, dataset: Dataset, folder: EmbeddingFolder
) -> Output:
    if not extractor.head:
        raise UserError(
            f"{model.source.origin} has no head, so it cannot predict. Give it one with: "
            "dist-ssl train finetune model.backbone=MODEL data.train=LABELLED_DATA"
        )
    kind = PredictedMasks if extractor.head.spec.classes.masks else Predictions
    return kind(extractor, model, dataset, folder)


predict = partial(write_each_sample, _output)
