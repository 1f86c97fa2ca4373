"""`search`: exact, by cosine, in one pass over an `embed` folder for each query."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Config, Train
from dist_ssl.config.trees import Overrides, followed_by
from dist_ssl.console import still_working
from dist_ssl.data.decoding.given import Given
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.errors import UserError
from dist_ssl.evaluation import nearest
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder
from dist_ssl.evaluation.identity import is_model_of
from dist_ssl.evaluation.trained.opening import Model, Preprocess
from dist_ssl.evaluation.trained.sources import Place, find_source
from dist_ssl.losses.rows import unit_rows
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.initial import PixelStatistics, initial_weights
from dist_ssl.models.weights import Weights, spec_from_json
from dist_ssl.progress import progress

# Near-duplicates take a pass over the earlier rows for each such block.
_BYTES_OF_A_BLOCK = 2**26
_ROWS_AT_ONCE = 2048
_NAMES = ["path", "shard", "key"]


class Image(NamedTuple):
    """A row of the folder. `path` is None for other people's shards."""

    path: str | None
    shard: str
    key: str

    def __str__(self) -> str:
        name = self.path or f"{self.key} in {self.shard}"
        # A tile's or a slice's key adds its place to its file's name.
        stem = os.path.splitext(name.removesuffix(".gz"))[0]
        if self.path and self.key.startswith(f"{stem}_"):
            name += f" ({self.key[len(stem) + 1 :]})"
        return name.replace("\n", "\\n")


class Match(NamedTuple):
    cosine: float
    path: str | None
    shard: str
    key: str

    @property
    def image(self) -> Image:
        return Image(self.path, self.shard, self.key)


class Duplicate(NamedTuple):
    cosine: float
    image: Image
    # The nearest of the rows before it.
    earlier: Image


def search(
    model: Place,
    folder: EmbeddingFolder,
    overrides: Overrides,
    text: str | None,
    image: Given | None,
    count: int,
    backbone: nn.Module | None,
) -> list[Match]:
    """By `image` if there is one, and else by `text`."""
    as_photos = folder.finished_job().get("as_photos", False)
    with still_working("Opening the model"), torch.no_grad():
        opened = open_model_of(folder, model, overrides)
        if image is None:
            query = _of_text(opened, text or "")
        else:
            query = _of_image(opened, image, as_photos, backbone)
    return nearest_rows(folder, query, count)


def open_model_of(folder: EmbeddingFolder, model: Place, overrides: Overrides) -> Model:
    """At the size and with the pixels of the folder's job. Refuses any other model."""
    job = folder.finished_job()
    # Up to version 2, a job has only a digest of its model, so the user repeats the settings.
    made = spec_from_json(job["backbone"]) if "backbone" in job else None
    settings = {"eval.fit": job["settings"]["fit"]} | ({"views.size": made.size} if made else {})

    def start(config: Config) -> tuple[BackboneSpec, Weights | None]:
        if not made:
            return initial_weights(config)
        spec, weights = initial_weights(
            config, found=PixelStatistics(made.pixels, made.mean, made.std)
        )
        return replace(spec, pixels=made.pixels, mean=made.mean, std=made.std), weights

    source = find_source(model)
    config = source.config(settings | followed_by(overrides, {}))
    opened = Model(source, source.weights(config, start))
    if not is_model_of(job, opened) or config.eval.fit != settings["eval.fit"]:
        raise UserError(
            f"{folder} holds the vectors of {job['checkpoint']}, and {source.origin} has other "
            "weights or settings, so their cosines would mean nothing. Give that model, or embed "
            "the images again with this one."
        )
    return opened


def _of_text(model: Model, text: str) -> Tensor:
    """`(1, C)`."""
    encoder = model.text_encoder(Hardware(Train(precision="fp32"), torch.device("cpu")))
    if encoder is None:
        raise UserError(
            f"{model.source.origin} has no text tower, so it can search only by an image. For "
            "text, train it on captions (dist-ssl train captions), or embed with a two-tower model."
        )
    return encoder.encode([text])


def _of_image(model: Model, image: Given, as_photos: bool, backbone: nn.Module | None) -> Tensor:
    """`(1, C)`."""
    spec = replace(model.spec, pixels=model.spec.pixels.taking_any(as_photos))
    pixels = Preprocess(spec, model.weights.fit)(image)
    return model.build_copy(backbone, torch.float32)(pixels[None])


def nearest_rows(folder: EmbeddingFolder, query: Tensor, count: int) -> list[Match]:
    """`query` is `(1, C)`. A tie goes to the earlier row."""
    best = torch.empty((1, 0), dtype=torch.int64)
    images: dict[int, Image] = {}
    with still_working("Searching"):
        for part in _parts(folder.tables()):
            found = nearest.candidates(query, part.vectors, part.first, count)
            best = nearest.best_of([best, found], count)
            rows = nearest.rows_of(best)[0].tolist()
            images = {row: images.get(row) or part.image(row - part.first) for row in rows}
    cosines = nearest.cosines_of(best)[0].tolist()
    return [Match(cosine, *image) for cosine, image in zip(cosines, images.values(), strict=True)]


def near_duplicates(folder: EmbeddingFolder, least_cosine: float) -> Iterator[Duplicate]:
    """Each row whose nearest earlier row is that near, in the folder's order.

    So a thousand copies of one image are 999 pairs, and to drop them all leaves one.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = folder.count_rows()
    with progress("Comparing", rows * (rows + 1) // 2, unit="pairs") as advance:
        for block in _blocks(_parts(folder.tables())):
            queries = unit_rows(block.vectors.to(device))
            # Equal vectors can round to a cosine just below 1.
            cosines = queries.new_full((len(queries),), least_cosine - 1e-6)
            earlier: dict[int, Image] = {}
            end = block.first + len(queries)
            for part in _parts(folder.tables()):
                if part.first >= end:
                    break
                _take_nearer(queries, block.first, part, cosines, earlier)
            for row, cosine in zip(sorted(earlier), cosines[sorted(earlier)].tolist(), strict=True):
                yield Duplicate(min(cosine, 1.0), block.image(row), earlier[row])
            advance(len(queries) * (block.first + end + 1) // 2)


class _Rows(NamedTuple):
    # The number of the first in the whole folder.
    first: int
    names: pa.Table
    vectors: Tensor  # (n, C)

    def image(self, row: int) -> Image:
        return Image(*(column[row].as_py() for column in self.names.columns))


def _parts(tables: Iterable[pa.Table]) -> Iterator[_Rows]:
    first = 0
    for table in tables:
        for batch in table.to_batches(_ROWS_AT_ONCE):
            if len(batch):
                values = torch.tensor(batch["embedding"].flatten().to_numpy())
                names = pa.table(batch.select(_NAMES))
                yield _Rows(first, names, values.view(len(batch), -1))
                first += len(batch)


def _blocks(parts: Iterator[_Rows]) -> Iterator[_Rows]:
    for first in parts:
        block, size = [first], first.vectors.nbytes
        while size < _BYTES_OF_A_BLOCK and (part := next(parts, None)):
            block.append(part)
            size += part.vectors.nbytes
        names = pa.concat_tables(part.names for part in block)
        yield _Rows(first.first, names, torch.cat([part.vectors for part in block]))


def _take_nearer(
    queries: Tensor, first_query: int, part: _Rows, cosines: Tensor, earlier: dict[int, Image]
) -> None:
    """Update each query's entry in `cosines` and `earlier` by the part's rows before it."""
    rows = unit_rows(part.vectors.to(queries.device))
    for start in range(max(0, part.first - first_query), len(queries), _ROWS_AT_ONCE):
        tile = queries[start : start + _ROWS_AT_ONCE] @ rows.T
        ahead = first_query + start - part.first
        if ahead < len(rows):
            tile.masked_fill_(torch.ones_like(tile, dtype=torch.bool).triu_(ahead), -torch.inf)
        # Finding where a maximum lies costs several times as much as finding it.
        (nearer,) = torch.where(tile.amax(1) > cosines[start : start + len(tile)])
        cosines[start + nearer], columns = tile[nearer].max(1)
        for row, column in zip((start + nearer).tolist(), columns.tolist(), strict=True):
            earlier[row] = part.image(column)
