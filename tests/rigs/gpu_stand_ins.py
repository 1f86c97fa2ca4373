"""Lets a CPU run the code around what only a GPU has. `make gpu-check` tests the real things."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

from dist_ssl.distributed import norm_kernels, normalising
from dist_ssl.training.replay.tape import Tape


def _wide(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _each_channel(values, like):
    return values.view(-1, *[1] * (like.dim() - 2))


def _all_but_channels(values):
    return [0, *range(2, values.dim())]


def _stats(input, eps):
    variance, mean = torch.var_mean(_wide(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _elemt(input, weight, bias, mean, inverse_std, eps, *, out):
    mean, scale, bias = (_each_channel(term, input) for term in (mean, weight * inverse_std, bias))
    return out.copy_((input - mean) * scale + bias)


def _backward_reduce(gradient, input, mean, inverse_std, weight, *wanted):
    plain = _wide(gradient).sum(_all_but_channels(input))
    centred = (gradient * (input - _each_channel(mean, input))).sum(_all_but_channels(input))
    return plain, centred, centred * inverse_std, plain.clone()


def _backward_elemt(gradient, input, mean, inverse_std, weight, plain, centred, count):
    assert count.dtype == torch.int32
    terms = mean, plain / count.sum(), centred * inverse_std**2 / count.sum(), weight * inverse_std
    mean, shift, slope, scale = (_each_channel(term, input) for term in terms)
    return ((gradient - shift - (input - mean) * slope) * scale).to(input.dtype)


@contextmanager
def cuda_kernels_on_a_cpu():
    """SyncBatchNorm's four operators get plain formulas, behind their real signatures."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm_stats", _stats, "CPU")
    library.impl("batch_norm_elemt.out", _elemt, "CPU")
    library.impl("batch_norm_backward_reduce", _backward_reduce, "CPU")
    library.impl("batch_norm_backward_elemt", _backward_elemt, "CPU")
    with patch.object(normalising, "kernels_for", lambda _: norm_kernels.CudaKernels):
        yield


class Graphs:
    """For `Replayer.graphs`. The capture numbered `fails_at` goes through its Python and raises.

    As on a GPU, a capture leaves `tensors()` as they were.
    """

    def __init__(self, tensors, fails_at=None):
        self.tensors, self.fails_at, self.captures = tensors, fails_at, 0

    own_stream = staticmethod(nullcontext)

    def start_afresh(self):
        pass

    def capture(self, work):
        before = [(tensor.data, tensor.detach().clone()) for tensor in self.tensors()]
        tape = Tape(work, torch.device("cpu"))
        for tensor, copy in before:
            tensor.copy_(copy)
        self.captures += 1
        if self.captures - 1 == self.fails_at:
            raise RuntimeError("operation not permitted when stream is capturing")
        return tape.replay
