"""Functions that run through `torch.compile` inside a compiled step, and as they are elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
# Shapes are static but several: crop sizes, student and teacher, with and without a gradient.
_MOST_VARIANTS = 64
# Inductor's own random numbers follow how a graph is split, which DDP does in some passes only.
OPTIONS: dict[str, Any] = {"options": {"fallback_random": True}}

_current: ContextVar[Callable[[Any], Any] | None] = ContextVar("compiler", default=None)


class Compiler:
    """`options` are those of `torch.compile`."""

    def __init__(self, **options: Any) -> None:
        from torch._subclasses import FakeTensorMode

        # With no GPU, torch 2.11 keeps a pointer into the first thread that enters this mode, and
        # crashes once that thread has ended. Those that compile do end.
        with FakeTensorMode():
            pass
        self._compile = cache(partial(torch.compile, dynamic=False, **(options or OPTIONS)))

    @contextmanager
    def at_work(self) -> Iterator[None]:
        from torch._dynamo import config

        token = _current.set(self._compile)
        try:
            with config.patch(recompile_limit=_MOST_VARIANTS):
                yield
        finally:
            _current.reset(token)


def best_form(function: Callable[P, T]) -> Callable[P, T]:
    """Compiled if a compiler is at work. A backward pass may be on another thread: ask before."""
    compiler = None if torch.compiler.is_compiling() else _current.get()
    return compiler(function) if compiler else function


def fused(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return best_form(function)(*args, **kwargs)

    return call
