"""What a recorded operation may not do, because a CUDA graph could not repeat it."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from dist_ssl.training.replay.arguments import leaves

aten = torch.ops.aten
_READS = "it reads a tensor's values into Python"
_UPLOADS = "it makes a tensor from values in Python"
# These reach a CPU tensor's memory with no operation.
_DIRECT_READS = ("tolist", "numpy")
_PLUMBING = {"torch", "dist_ssl", *sys.stdlib_module_names}


def with_place(flaw: str) -> str:
    """Adds the innermost line of the step that is neither ours nor torch's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "dist_ssl.training.step":
            break
        if module.partition(".")[0] not in _PLUMBING:
            return f"{flaw} ({Path(frame.f_code.co_filename).name}, line {line})"
    return flaw


class Rules:
    """Notes the first flaw, and lets the work go on."""

    def __init__(self, device: torch.device) -> None:
        self.flaw: str | None = None
        self._device = device

    def is_plain(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj():
            self._note("it uses a sparse, nested or conjugate tensor")
            return False
        return True

    def check_constant(self, tensor: Tensor) -> None:
        if tensor.dim():
            self._note(_UPLOADS)

    @contextmanager
    def checking(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Around one operation."""
        arguments = leaves((args, kwargs))
        if _needs_values(function, args, kwargs):
            self._note(_READS)
        if self._device.type != "cpu" and function.namespace == "aten":
            self._check_devices(function, arguments, kwargs)
        # Attention is tagged even with no dropout, and compiled code has no tags.
        may_draw = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        may_draw |= function.namespace == "higher_order"
        before = self._generator_state() if may_draw else None
        yield
        has_drawn = before is not None and not torch.equal(before, self._generator_state())
        if has_drawn or any(isinstance(leaf, torch.Generator) for leaf in arguments):
            self._note("it draws from a generator, which is seeded from Python")

    @contextmanager
    def watching_python(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in _DIRECT_READS:
                setattr(Tensor, name, self._watched(getattr(Tensor, name)))
                stack.callback(delattr, Tensor, name)
            yield

    def _watched(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            # Other threads, and calls that a tape takes whole, are outside its mode.
            if _get_current_dispatch_mode() is not None:
                self._note(_READS)
            return read(*args, **kwargs)

        return watched

    def _check_devices(self, function: Any, arguments: list[Any], kwargs: dict[str, Any]) -> None:
        tensors = [leaf for leaf in arguments if isinstance(leaf, Tensor)]
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        target = kwargs.get("device") or (tensors[0].device if tensors else self._device)
        if target.type == "cpu" and len(on_host) < len(tensors) and tensors[0].dim():
            self._note(_READS)
        elif target.type != "cpu" and any(tensor.dim() for tensor in on_host):
            self._note(_UPLOADS)

    def _generator_state(self) -> Tensor:
        if self._device.type == "cuda":
            return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state(self._device)])
        return torch.get_rng_state()

    def _note(self, flaw: str) -> None:
        self.flaw = self.flaw or with_place(flaw)


def _needs_values(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """For its result, or for that result's shape."""
    if function in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        is_masked = any(index is not None and index.dtype == torch.bool for index in args[1])
        # One number under a mask is a fill.
        return is_masked and (function is aten.index.Tensor or args[2].dim() > 0)
    if function is aten._linalg_check_errors.default:
        return True
    tags = getattr(function, "tags", ())
    has_open_shape = torch.Tag.dynamic_output_shape in tags and not kwargs.get("output_size")
    return has_open_shape or torch.Tag.data_dependent_output in tags
