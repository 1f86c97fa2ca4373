"""The chunks that a launch uses, and what to tell the user if memory runs out."""

from typing import NamedTuple

from dist_ssl.console import say
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.memory import fits
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State

_SMALLEST_CHUNK = 2


class Fit(NamedTuple):
    chunks: Chunks
    # False if a rehearsal of these chunks ran out of memory. Compiled, they may still fit.
    is_sure: bool
    advice: str

    def out_of_memory(self) -> UserError:
        return UserError(f"The device is out of memory. {self.advice}")


def fit_chunks(state: State, schedule: Schedule, hardware: Hardware, world: World) -> Fit:
    """Smaller than those asked for, if those do not fit and only rounding changes. A collective."""
    config, shares = state.config, world.shares(schedule.batch_size)
    matters = state.network.depends_on_chunks

    def chunks_of(size: int) -> Chunks:
        return Chunks(shares, -(-shares.total // size), len(config.views.sizes), apart=matters)

    def largest_that_fits(size: int) -> int:
        while not fits(state, chunks_of(size), schedule, hardware, world.local_size):
            if size <= max(_SMALLEST_CHUNK, world.size):
                return 0
            size = -(-size // 2)
        return size

    asked = chunks_of(config.train.chunk_size or shares.total)
    size = min(world.gather(world.on_each(lambda: largest_that_fits(asked.size))))
    if size == asked.size:
        return Fit(asked, True, _advice(max(_SMALLEST_CHUNK, size // 2), matters))
    if not size:
        lower = "views.size, method.out_dim, method.hidden_dim or train.batch_size"
        fit = Fit(
            asked, False, f"No train.chunk_size is small enough: lower {lower}, or add ranks."
        )
    elif matters or (hardware.compiles and config.train.chunk_size):
        fit = Fit(
            asked, False, f"Chunks of {size:,} were measured to fit. {_advice(size, matters)}"
        )
    else:
        say(f"To fit in memory, chunks hold {size:,} images. That changes only rounding.")
        return Fit(chunks_of(size), True, _advice(max(_SMALLEST_CHUNK, size // 2), matters))
    if not hardware.is_cuda:
        say(
            f"Memory may run out, and the system would then end this run with no word. {fit.advice}"
        )
    elif config.views.start_size:
        say(f"Memory may run out once the views have grown. {fit.advice}")
    return fit


def _advice(size: int, matters: bool) -> str:
    advice = (
        f"Run the same command with train.chunk_size={size}: the run resumes, with the same batch "
        "and all its negatives."
    )
    caveat = " With batch norm, the chunk size is part of the recipe: keep it in runs to compare."
    return advice + caveat if matters else advice
