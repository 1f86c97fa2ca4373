"""Takes a step so that a stop signal, a rank that compiles or one out of memory hangs nobody."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from dist_ssl.console import say, still_working
from dist_ssl.data.loading.loader import Batch
from dist_ssl.distributed.hardware import is_out_of_memory
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure
from dist_ssl.job.fitting import Fit
from dist_ssl.job.watchdog import watching_ranks
from dist_ssl.training.step import Result, Step

# torchrun kills a rank 30 s after a stop signal, and saving needs some of that.
_SECONDS_TO_END_A_STEP = 5.0


class StepGuard:
    def __init__(self, step: Step, fit: Fit, world: World) -> None:
        self._step, self._fit, self._world = step, fit, world
        self._proven: set[tuple[bool, int]] = set()
        self._early_vote = world.early_vote()

    @property
    def is_cancellable(self) -> bool:
        """Whether the next step runs beside the votes. A stop then leaves no state to save."""
        is_proven = self._fit.is_sure or self._step.form_of_next in self._proven
        return self._step.compiles_next or not is_proven

    @property
    def compiles_next(self) -> bool:
        return self._step.compiles_next

    @contextmanager
    def at_work(self, report: Callable[[Failure], None] = lambda _: None) -> Iterator[None]:
        """Around all steps. `report` is told why, if a lost rank makes this process exit."""
        with watching_ranks(self._world, report):
            try:
                yield
            finally:
                self._step.replayer.forget()

    def __call__(self, batch: Batch) -> Result:
        """A collective."""
        if not self.is_cancellable:
            return self._take(batch, heeds_stops=True)
        if compiles := self._step.compiles_next:
            say("Compiling. With a cold cache, this takes some minutes.")
        form = self._step.form_of_next
        with still_working("Compiling") if compiles else nullcontext():
            result = self._world.together(lambda: self._take(batch, heeds_stops=False))
        self._proven.add(form)
        return result

    def _take(self, batch: Batch, *, heeds_stops: bool) -> Result:
        try:
            return self._step(batch, self._heed_stop) if heeds_stops else self._step(batch)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise self._fit.out_of_memory() from None
            raise

    def _heed_stop(self) -> None:
        if self._early_vote.saw_trouble():
            self._world.vote(stop_after=_SECONDS_TO_END_A_STEP)
        self._early_vote.cast(self._world.stop.older_than(_SECONDS_TO_END_A_STEP))
