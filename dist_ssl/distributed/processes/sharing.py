"""Memory that a process shares with its workers, and objects sent to them through it."""

import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

_ALIGNMENT = 64


def _file_in_memory() -> BinaryIO:
    """With no name, so nothing is left of it however the processes end. On Linux it does not count
    against /dev/shm, which containers keep small.
    """
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("dist-ssl"), "w+b")
    return tempfile.TemporaryFile()


class SharedFile:
    """Zeroed memory that workers can map too."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            with _file_in_memory() as file:
                descriptor = os.dup(file.fileno())
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def grow(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def mapped(self, start: int, size: int) -> mmap.mmap:
        return mmap.mmap(self.descriptor, size, offset=start)


class _Pickler(cloudpickle.Pickler):
    """Sends what a script or a notebook defines by value, and keeps arrays out of the pickle."""

    def __init__(self, file: BinaryIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.descriptors: list[int] = []
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SharedFile):
            self.descriptors.append(value.descriptor)
            return SharedFile, (value.descriptor,)
        if type(value) in (np.ndarray, np.memmap):
            return _from_its_file(value) or np.asarray(value, order="C").__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.dtype in (torch.uint8, torch.float32):
            plain = value.is_cpu and value.layout == torch.strided and not value.requires_grad
            return (torch.from_numpy, (value.numpy(),)) if plain else NotImplemented
        return super().reducer_override(value)


def _from_its_file(array: np.ndarray) -> Any:
    """An array that is mapped from a file is mapped again: it may be larger than the memory."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not whole.filename:
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_file, (whole.filename, array.shape, array.dtype, start, array.strides)


def _map_file(path: str, shape: Any, dtype: np.dtype, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)


@contextmanager
def parcel(value: Any) -> Iterator[list[int]]:
    """Yield descriptors for workers to inherit. `unwrap` of the first gives a copy of `value`.

    The copies share their arrays' memory, for as long as they do not write to it.
    """
    with _file_in_memory() as file:
        pickler = _Pickler(file)
        with _script_by_value():
            pickler.dump(value)
        spans = []
        for buffer in pickler.buffers:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            spans.append((start, start + file.write(buffer.raw())))
        end = file.tell()
        file.write(pickle.dumps(spans) + end.to_bytes(8))
        file.flush()
        yield [file.fileno(), *pickler.descriptors]


def unwrap(descriptor: int) -> Any:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    spans = pickle.loads(memory[int.from_bytes(memory[-8:]) :])
    return pickle.loads(memory, buffers=[memory[start:end] for start, end in spans])


@contextmanager
def _script_by_value() -> Iterator[None]:
    """In a rank that multiprocessing has spawned, cloudpickle takes the script for a library."""
    script = sys.modules["__main__"]
    if script.__name__ != "__mp_main__":
        yield
        return
    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)
