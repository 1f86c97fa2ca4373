"""Runs a backbone over a data set, shared among the ranks."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.loader import Batch, Plan, Wrap, as_array
from dist_ssl.data.loading.opening import Demand, Node, open_loader
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.views.colour import Normalise
from dist_ssl.data.views.geometry import Cutter
from dist_ssl.distributed.hardware import Hardware, is_out_of_memory
from dist_ssl.distributed.processes.background import finished
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, UserError
from dist_ssl.evaluation.trained.opening import centre_crop
from dist_ssl.evaluation.trained.text import TextEncoder
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.task_heads import Head
from dist_ssl.models.tokens import patch_grid
from dist_ssl.progress import progress

T = TypeVar("T")
# Reading features back makes the host wait for a GPU, so it is done for many batches together.
_BATCHES_TO_A_READ = {"cpu": 1, "cuda": 16}
_BYTES_TO_A_READ = 2**26


def readable_blocks(dataset: Dataset, size: int) -> list[range]:
    """Runs of at most `size` sample indices, the same on any number of ranks."""
    blocks, start = [], 0
    skipped = [number for number, shard in enumerate(dataset.shards) if shard.skipped]
    for number in [*skipped, len(dataset.shards)]:
        stop = int(dataset.starts[number])
        blocks += [range(first, min(first + size, stop)) for first in range(start, stop, size)]
        start = int(dataset.starts[min(number + 1, len(dataset.shards))])
    return blocks


def own_blocks(dataset: Dataset, size: int, world: World) -> list[range]:
    """This rank's part of `readable_blocks`."""
    blocks = readable_blocks(dataset, size)
    return [blocks[number] for number in world.share(len(blocks))]


def read_batches(
    dataset: Dataset,
    own: Sequence[np.ndarray | range],
    cutter: Cutter,
    config: Config,
    world: World,
    label: str,
    *,
    describe: bool = True,
    wrap: Wrap = as_array,
) -> Generator[Batch, None, None]:
    """Load this rank's runs of indices. A collective: all ranks must run it to its end."""
    plans = (Plan(np.asarray(run, np.int64), np.zeros((len(run), 1))) for run in own)

    def wanted(turn: int) -> list[int]:
        now = np.unique(dataset.shard_numbers(np.asarray(own[turn], np.int64))).tolist()
        # Ranges go through the data in order, so they come to the next shard.
        goes_on = isinstance(own[-1], range) and dataset.starts[now[-1] + 1] < own[-1].stop
        return [*now, now[-1] + 1] if goes_on else now

    share, total = max(map(len, own), default=1) or 1, sum(map(len, own))
    unit = "images" if world.size == 1 else "images of this rank"
    with (
        open_loader(
            dataset,
            Demand(plans, share, wanted, total=total),
            cutter,
            config.data,
            Node(world.local_size, world.device.type == "cuda", world.on_each),
            describe=describe,
            label_field=config.eval.label_field,
            wrap=wrap,
        ) as loader,
        progress(label, total, unit=unit) as advance,
    ):
        for turn in range(max(world.gather(len(own)))):
            if turn >= len(own):
                world.wait_for(finished(None))
                continue
            check = partial(loader.check_alive, config.train.timeout)
            yield world.wait_for(loader.next(), check=check)
            advance(len(own[turn]))
    world.vote()  # For a fault in the work on the last batch.


@contextmanager
def faults_to_vote(world: World) -> Iterator[None]:
    """For work on a batch. All ranks raise its fault at their next vote."""
    try:
        yield
    except (OSError, Failure) as error:
        world.faults.append(error)


class Block(NamedTuple):
    """The samples that could be read."""

    indices: np.ndarray
    metadata: list[Metadata]
    features: Tensor  # (n, D) on the host
    fingerprints: np.ndarray  # (n,) int64, of the pixels; zeros unless they were asked for


@dataclass
class Extractor:
    """The backbone must be in eval mode. It runs at the precision of `hardware`."""

    backbone: nn.Module
    spec: BackboneSpec
    config: Config
    world: World
    hardware: Hardware
    text: TextEncoder | None = None
    # That of a fine-tuned model.
    head: Head | None = None

    def __post_init__(self) -> None:
        self.dtype = self.hardware.dtype
        spec = self.spec
        self.cutter = centre_crop(spec, self.config.eval.fit)
        self._normalise = Normalise(spec.mean, spec.std, self.world.device, self.dtype, spec.pixels)
        self._said: set[str] = set()

    @cached_property
    def width(self) -> int:
        return self.run(self._features, self._blank_image()).shape[1]

    @cached_property
    def patch_shape(self) -> torch.Size:
        """`(side, side, D)`. Raises UserError for a backbone that has no patch features."""
        return self.run(partial(patch_grid, self.backbone), self._blank_image()).shape[1:]

    def say_once(self, text: str, *, any_rank: bool = False) -> None:
        """A run evaluates many times, and what is said of its data stays true."""
        if text not in self._said:
            self._said.add(text)
            say(text, any_rank=any_rank)

    def encode(self, pixels: np.ndarray) -> Tensor:
        """`(N, S, S, bytes of a pixel)` uint8 to `(N, D)` on the host."""
        return self.run(self._features, torch.from_numpy(pixels)).cpu()

    def batches(
        self,
        dataset: Dataset,
        own: Sequence[np.ndarray | range],
        label: str,
        *,
        describe: bool = True,
        wrap: Wrap = as_array,
    ) -> Generator[Batch, None, None]:
        """As `read_batches`, with this model's view of each image."""
        return read_batches(
            dataset, own, self.cutter, self.config, self.world, label, describe=describe, wrap=wrap
        )

    def blocks(
        self,
        dataset: Dataset,
        own: Sequence[np.ndarray | range],
        label: str,
        *,
        fingerprints: bool = False,
    ) -> Generator[Block, None, None]:
        """As `batches`, but with features. Bad images are named and left out."""
        waiting: list[Block] = []
        together = _BATCHES_TO_A_READ[self.world.device.type]
        batches = self.batches(dataset, own, label, wrap=self.hardware.host_pixels)
        with closing(batches):
            for number, batch in enumerate(batches, 1):
                with faults_to_vote(self.world):
                    waiting.append(self._launch(batch, fingerprints))
                is_large = sum(block.features.nbytes for block in waiting) > _BYTES_TO_A_READ
                if waiting and (number % together == 0 or number == len(own) or is_large):
                    yield from _read_back(waiting)
                    waiting = []

    def usable_pixels(self, batch: Batch) -> Tensor:
        """Bad images are named, and their rows are zeros."""
        for row, meta in enumerate(batch.metadata):
            if meta.fault is not None:
                self.say_once(f"Left out {meta.fault}.", any_rank=True)
                batch.pixels[0][row] = 0
        return batch.pixels[0]

    def _blank_image(self) -> Tensor:
        size = self.spec.size
        return torch.zeros(1, size, size, self.spec.pixels.pixel_bytes, dtype=torch.uint8)

    def _launch(self, batch: Batch, fingerprints: bool) -> Block:
        """All of the batch's rows, with features that the device may still be working on."""
        pixels = self.usable_pixels(batch)
        features = self.run(self._features, pixels)
        digests = np.zeros(len(pixels), np.int64)
        if fingerprints:
            digests = fingerprints_of(pixels.numpy())
        return Block(batch.plan.indices, batch.metadata, features, digests)

    def _features(self, images: Tensor) -> Tensor:
        # A copy, since a ViT's output can be a view that holds on to all its tokens.
        return self.backbone(images).to(self.dtype, copy=True)

    @torch.no_grad()
    def run(self, network: Callable[[Tensor], T], pixels: Tensor) -> T:
        """`network` gets `(N, S, S, bytes of a pixel)` uint8 as normalised images on the device."""
        try:
            images = self._normalise(self.hardware.upload(pixels))
            with self.hardware.autocast():
                return network(images)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            way_out = f"Run the same command with eval.batch_size={len(pixels) // 2}."
            if len(pixels) == 1:
                way_out = "Even one image at a time (eval.batch_size) is too much: free the device."
            raise UserError(f"The device is out of memory in evaluation. {way_out}") from None


def join_on_first(rows: Tensor, world: World) -> Tensor:
    """All ranks' rows on the host, in rank order. The other ranks get none. A collective."""
    counts = world.gather(len(rows))
    if world.size == 1:
        return rows
    if not world.is_first:
        if len(rows):
            dist.send(rows.contiguous(), 0, group=world.groups.host)
        return rows[:0]
    joined = torch.empty(sum(counts), *rows.shape[1:], dtype=rows.dtype)
    joined[: len(rows)] = rows
    for rank, part in enumerate(joined.split(counts)):
        if rank and len(part):
            dist.recv(part, rank, group=world.groups.host)
    return joined


def fingerprints_of(pixels: np.ndarray) -> np.ndarray:
    """N views to `(N,)` int64. An image has the same one in any folder, shard or format."""
    return np.frombuffer(b"".join(hashlib.sha256(image).digest()[:8] for image in pixels), np.int64)


def _read_back(blocks: list[Block]) -> Generator[Block, None, None]:
    """With one copy from the device, and without the rows of bad images."""
    joined = torch.cat([block.features for block in blocks]).cpu()
    sizes = [len(block.metadata) for block in blocks]
    for block, features in zip(blocks, joined.split(sizes), strict=True):
        good = np.array([meta.fault is None for meta in block.metadata])
        metadata = [meta for meta in block.metadata if meta.fault is None]
        yield Block(block.indices[good], metadata, features[good], block.fingerprints[good])
