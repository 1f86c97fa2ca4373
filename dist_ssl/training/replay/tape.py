"""A record of dispatched operations that obeys the rules of a CUDA graph, on any device.

Like a graph it knows memory, and not tensors: an argument is a window on a storage. Storages that
were there before are held, those that it makes are made again, and numbers are constants.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from dist_ssl.training.replay.arguments import leaves, replaced
from dist_ssl.training.replay.rules import Rules

T = TypeVar("T")
aten = torch.ops.aten


class _Window:
    """Where a tensor lies in the storage of a slot."""

    __slots__ = ("dtype", "layout", "slot")

    def __init__(self, slot: int, tensor: Tensor) -> None:
        self.slot, self.dtype = slot, tensor.dtype
        self.layout: Any = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Window) and self._fields() == other._fields()

    def _fields(self) -> Any:
        return self.slot, self.dtype, self.layout

    def on(self, base: Tensor) -> Tensor:
        if base.dtype != self.dtype:
            base = _whole_storage(base, self.dtype)
        return base.as_strided(*self.layout)


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # For each result with a storage of its own: its place among the results, and its slot.
    made: list[tuple[int, int]]


class Tape(Generic[T]):
    """Making one runs `work`. `result` is what that gave, and `flaw` why no replay is faithful."""

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        rules = Rules(device)
        with rules.watching_python(), _Recorder(rules) as recorder:
            self.result = work()
        self.flaw = rules.flaw
        self._result = tree_map_only(Tensor, recorder.window, self.result)
        self._operations, self._held = recorder.operations, recorder.held
        last_use: dict[int, int] = {}
        for number, operation in enumerate(self._operations):
            slots = _slots_in([operation.args, operation.kwargs])
            last_use |= dict.fromkeys(slots + [slot for _, slot in operation.made], number)
        self._freed: list[list[int]] = [[] for _ in self._operations]
        for slot in last_use.keys() - set(_slots_in(tree_leaves(self._result))):
            self._freed[last_use[slot]].append(slot)

    def __len__(self) -> int:
        return len(self._operations)

    def difference(self, other: "Tape[T]") -> str | None:
        """None if both do the same to the same memory."""
        for ours, theirs in zip(self._operations, other._operations, strict=False):
            if _comparable(ours) != _comparable(theirs):
                return f"{ours.function} gets other numbers or shapes from step to step"
        if len(self) != len(other):
            return "it runs other operations from step to step"
        if _storages(self._held) != _storages(other._held):
            return "it reads a tensor that Python makes or replaces from step to step"
        return None

    @torch.no_grad()
    def replay(self) -> T:
        slots = dict(self._held)

        def tensor_in(window: _Window) -> Tensor:
            return window.on(slots[window.slot])

        for (function, args, kwargs, made), freed in zip(
            self._operations, self._freed, strict=True
        ):
            given, named = replaced(_Window, tensor_in, (args, kwargs))
            results = leaves(function(*given, **named))
            for place, slot in made:
                slots[slot] = results[place]
            if getattr(function, "namespace", None) == "c10d":
                _wait_for(results[-1])
            for slot in freed:
                del slots[slot]
        return tree_map_only(_Window, tensor_in, self._result)


def as_one_operation(function: Callable[..., T], *tensors: Tensor) -> T:
    """A tape takes this call whole, so `function` may look at its arguments' values."""
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, _Recorder):
        return function(*tensors)
    with _disable_current_modes():
        return recorder.take(function, tensors, {})


class _Recorder(TorchDispatchMode):
    # A call of compiled code is one of these.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules = rules
        self.operations: list[_Operation] = []
        self.held: dict[int, Tensor] = {}
        # A weak reference keeps the address from going to another storage.
        self._slots: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is aten.lift_fresh.default:
            self.rules.check_constant(args[0])
            return self.take(_constant, (args[0].tolist(), args[0].dtype, args[0].device), {})
        if _moves_no_data(function):
            return function(*args, **kwargs)
        with self.rules.checking(function, args, kwargs):
            return self.take(function, args, kwargs)

    def take(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given, named = replaced(Tensor, self.window, (tuple(args), kwargs))
        result, made = function(*args, **kwargs), []
        for place, leaf in enumerate(leaves(result)):
            if isinstance(leaf, Tensor) and self.rules.is_plain(leaf):
                storage = StorageWeakRef(leaf.untyped_storage())
                if storage not in self._slots:
                    made.append((place, self._slots.setdefault(storage, len(self._slots))))
        self.operations.append(_Operation(function, given, named, made))
        return result

    def window(self, tensor: Tensor) -> _Window | None:
        if not self.rules.is_plain(tensor):
            return None
        storage = StorageWeakRef(tensor.untyped_storage())
        if storage not in self._slots:
            slot = self._slots[storage] = len(self._slots)
            self.held[slot] = _whole_storage(tensor, tensor.dtype)
        return _Window(self._slots[storage], tensor)


def _moves_no_data(function: Any) -> bool:
    if function.namespace == "profiler":
        return True
    reshapes = torch.Tag.inplace_view in getattr(function, "tags", ())
    return getattr(function, "is_view", False) or (reshapes and "resize" not in str(function))


def _constant(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=dtype, device=device)


def _whole_storage(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _wait_for(work: Any) -> None:
    """Its callers' waiting is not dispatched."""
    if isinstance(work, torch.ScriptObject):
        torch.distributed.Work.unbox(work).wait()


def _slots_in(tree: Any) -> list[int]:
    return [leaf.slot for leaf in leaves(tree) if isinstance(leaf, _Window)]


def _comparable(operation: _Operation) -> list[Any]:
    """Process groups come in a new box each time, and NaN equals nothing."""
    arguments = leaves([operation.args, operation.kwargs])
    plain = [leaf for leaf in arguments if not isinstance(leaf, torch.ScriptObject)]
    return [operation.function, *(repr(v) if isinstance(v, float) else v for v in plain)]


def _storages(held: dict[int, Tensor]) -> dict[int, StorageWeakRef]:
    return {slot: StorageWeakRef(tensor.untyped_storage()) for slot, tensor in held.items()}
