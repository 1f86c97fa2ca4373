"""Decides whether each part of a step runs as it is, is audited, is recorded or is replayed.

A form's first step runs as it is, and compiles. Its next two run under tapes, as an audit: they
must do the same to the same memory, and leave Python as it was. Later steps are replays.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from torch import nn

from dist_ssl.console import say
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.training.replay.cuda_graph import CudaGraphs
from dist_ssl.training.replay.python_state import attributes, first_change, python_state
from dist_ssl.training.replay.rules import with_place
from dist_ssl.training.replay.tape import Tape

T = TypeVar("T")
STEPS_BEFORE_A_REPLAY = 3
# DDP times its first ten passes, and waits for the device to do so.
_STEPS_BEFORE_A_GRAPH_WITH_DDP = 12


class RecordingFailed(Exception):
    """On all ranks. Nothing of the part has run, and the replayer has turned itself off."""


class Replayer:
    """For a network whose `method` is also called between steps. Off, it runs every part as it is.

    If it `insists`, a step that cannot be replayed is refused.
    """

    def __init__(
        self,
        network: nn.Module,
        method: nn.Module,
        world: World,
        *,
        is_on: bool,
        insists: bool,
    ) -> None:
        self._network, self._method, self._world = network, method, world
        self.is_on, self._insists = is_on, insists
        self.graphs = CudaGraphs(world.device) if is_on and world.device.type == "cuda" else None
        self.replayed_steps = 0
        self._form: Hashable = None
        self._steps = self._steps_of_form = 0
        self._tapes: dict[Hashable, Tape[Any]] = {}
        self._replays: dict[Hashable, Callable[[], Any]] = {}
        self._method_attributes: dict[str, Any] = {}
        self._flaw: str | None = None
        self._is_replay = False
        # Whether some part of this step has gone through its own code, and not only been replayed.
        self.has_run_python = False

    @property
    def keeps_places(self) -> bool:
        """Whether all tensors that outlive a part must stay where they are."""
        return self.is_on and self._steps_of_form > 0

    def own_stream(self) -> AbstractContextManager[None]:
        return self.graphs.own_stream() if self.graphs else nullcontext()

    @contextmanager
    def step(self, form: Hashable) -> Iterator[None]:
        """Around the parts of one step. Steps of one `form` have the same. A collective."""
        if self._flaw:
            self._give_up(self._flaw)
        if form != self._form:
            self.forget()
            self._form = form
        is_proven = self._steps_of_form >= STEPS_BEFORE_A_REPLAY
        # `learning_rate` and `step_values` still run, and could set what a pass goes by.
        is_checked = is_proven and self.is_on
        if is_checked and (name := first_change(self._method_attributes, attributes(self._method))):
            self._give_up(f"it keeps state in Python ({name})")
        waits = (
            self.graphs and self._world.size > 1 and self._steps < _STEPS_BEFORE_A_GRAPH_WITH_DDP
        )
        self._is_replay, self.has_run_python = self.is_on and is_proven and not waits, False
        before = python_state(self._network) if self.keeps_places and not is_proven else None
        yield
        if before is not None and (name := first_change(before, python_state(self._network))):
            # It says more than the difference between two tapes that it causes.
            self._flaw = f"it keeps state in Python ({name})"
        if self.is_on and not is_proven:
            self._flaw = self._world.first_message(self._flaw)
            self._method_attributes = attributes(self._method)
        self._steps += 1
        self._steps_of_form += 1
        if self._is_replay:
            if not self.replayed_steps:
                say(f"Steps are now replayed from {'CUDA graphs' if self.graphs else 'tapes'}.")
            self.replayed_steps += 1

    def run(self, key: Hashable, work: Callable[[], T]) -> T:
        """Parts of one `key` do the same to the same tensors. Copy what you keep of the result
        before the next part runs.
        """
        if self._is_replay:
            if key not in self._replays:
                self._replays[key] = self._record(key, work)
            return self._replays[key]()
        self.has_run_python = True
        if not self.keeps_places or self._steps_of_form >= STEPS_BEFORE_A_REPLAY:
            return work()
        tape = Tape(work, self._world.device)
        first = self._tapes.setdefault(key, tape)
        self._flaw = self._flaw or tape.flaw
        if tape is not first:
            self._flaw = self._flaw or first.difference(tape)
        result, tape.result = tape.result, None  # type: ignore[assignment]
        return result

    def note_clock_read(self) -> None:
        if self.is_on and not self._flaw:
            self._flaw = with_place("it reads the clock from Python")

    def forget(self) -> None:
        """Free the recordings. A process group cannot be closed while a graph holds it."""
        self._tapes.clear()
        self._replays.clear()
        self._steps_of_form = 0
        if self.graphs:
            self.graphs.start_afresh()

    def _record(self, key: Hashable, work: Callable[[], T]) -> Callable[[], T]:
        tape = self._tapes[key]
        if not self.graphs:
            return tape.replay
        fault, replay = None, tape.replay
        try:
            # CUDA warns of an empty graph.
            replay = self.graphs.capture(work) if len(tape) else replay
        except RuntimeError as error:
            fault = str(error).partition("\n")[0]
        self.has_run_python = True
        # All ranks must capture a collective, or none.
        if fault := self._world.first_message(fault):
            say(f"The step could not be recorded ({fault}). It goes on without replays.")
            self._turn_off()
            raise RecordingFailed
        return replay

    def _give_up(self, flaw: str) -> None:
        if self._insists:
            raise UserError(
                f"train.replay: this step cannot be replayed, since {flaw}. Run the same command "
                "with train.replay=false to go on, or see docs/replay.md."
            ).on_all_ranks()
        say(f"The step is not replayed, since {flaw}.")
        self._turn_off()

    def _turn_off(self) -> None:
        self.is_on, self._is_replay, self._flaw = False, False, None
        self.forget()
