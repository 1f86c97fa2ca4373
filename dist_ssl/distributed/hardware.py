"""How a device computes fastest, and how tensors reach it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Train

# Fewer do not win back the minutes that compiling takes: see docs/performance.md.
_PASSES_WORTH_COMPILING = 5000


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Hardware:
    """Weights are kept in `dtype`; bf16 is autocast on top of float32."""

    def __init__(self, settings: Train, device: torch.device) -> None:
        self.device = device
        native = "bf16" if has_native_bf16(device) else "fp32"
        self.precision = native if settings.precision == "auto" else settings.precision
        self.dtype = torch.float64 if self.precision == "fp64" else torch.float32
        self.is_cuda = device.type == "cuda"
        self._may_choose = settings.compile == "auto"
        self.compiles = self.is_cuda if self._may_choose else bool(settings.compile)
        self._copy_stream = torch.cuda.Stream(device) if self.is_cuda else None

    def expect(self, passes: int) -> None:
        """How often the whole run takes the backbone through each form that would be compiled."""
        if self._may_choose and passes < _PASSES_WORTH_COMPILING:
            self.compiles = False

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """The process-wide switches that suit this device and precision, for the block alone."""
        with _cuda_switches(self.precision) if self.is_cuda else _keeping_freed_memory():
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision != "bf16":
            return nullcontext()
        # The cache would have all passes share one bf16 copy of a weight, and add their gradients
        # in bf16.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def place(self, module: nn.Module) -> None:
        """Move it to the device, in the weights' type and with its filters channels last."""
        module.to(self.device, self.dtype)
        for parameter in module.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)

    def host_pixels(self, shape: tuple[int, ...]) -> Tensor:
        if not self.is_cuda:
            return torch.empty(shape, dtype=torch.uint8, device="cpu")
        # Loader threads call this, and a thread's current GPU is the first until it is set.
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy on a side stream. The host runs ahead, so the copy overlaps earlier kernels."""
        if self._copy_stream is None:
            return tensor.to(self.device)
        with torch.cuda.stream(self._copy_stream):
            copy = tensor.pin_memory().to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copy_stream)
        copy.record_stream(compute)
        return copy

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.is_cuda:
            torch.cuda.manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def _cuda_switches(precision: str) -> Iterator[None]:
    """TF32 keeps 10 bits of a float32, so only a run that is in bf16 anyway may use it."""
    cudnn, is_rough = torch.backends.cudnn, precision == "bf16"
    before = cudnn.benchmark, cudnn.allow_tf32, torch.get_float32_matmul_precision()
    cudnn.benchmark, cudnn.allow_tf32 = True, is_rough
    torch.set_float32_matmul_precision("high" if is_rough else "highest")
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before[:2]
        torch.set_float32_matmul_precision(before[2])


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 32 * 2**20)
    libc.mallopt(trim_threshold, 2**30)
    try:
        yield
    finally:
        # The settings cannot be read. These are where glibc moves them as large blocks are freed.
        libc.mallopt(trim_threshold, 64 * 2**20)
        libc.malloc_trim(0)
