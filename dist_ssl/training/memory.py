"""Finds chunks that fit, by rehearsing one: on this rank alone, uncompiled, changing nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dist_ssl.distributed.collectives import Shares, as_if_alone
from dist_ssl.distributed.hardware import Hardware, is_out_of_memory
from dist_ssl.errors import UserError
from dist_ssl.methods.base import Encoded
from dist_ssl.models.buffers import Buffers
from dist_ssl.models.weights import host_copy
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.inputs import Inputs
from dist_ssl.training.made_up import made_up_batch
from dist_ssl.training.method_runner import MethodRunner
from dist_ssl.training.numbers import stage_numbers, staged_clock
from dist_ssl.training.replay.fixed import Fixed
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State

# Of the node's memory, for the activations of CPU ranks. Past its end, Linux kills with no word.
_SHARE_OF_HOST_MEMORY = 1 / 3


def fits(
    state: State, chunks: Chunks, schedule: Schedule, hardware: Hardware, node_ranks: int
) -> bool:
    with ExitStack() as stack:
        stack.enter_context(as_if_alone())
        stack.callback(Buffers(state.network).save())
        # A method may move parameters of its own in `forward`.
        stack.callback(state.network.method.load_state_dict, host_copy(state.network.method))
        stack.callback(state.network.zero_grad)
        stack.enter_context(nullcontext() if hardware.is_cuda else _host_limit(node_ranks))
        try:
            _rehearse(state, chunks, schedule, hardware)
        except UserError:
            raise
        except Exception as error:
            # A method may not take these made-up rows. A real fault shows in the first step.
            return not is_out_of_memory(error)
    return True


def _rehearse(state: State, real: Chunks, schedule: Schedule, hardware: Hardware) -> None:
    """One chunk's passes, then the heads and the loss on as many rows as this rank's share."""
    network, view_sizes = state.network, state.view_sizes(schedule.total_steps)
    largest = schedule.total_steps - 1
    sizes = view_sizes.cut_at(largest)
    length, share = max(2, real.length), max(2, *real.shares.counts)
    trained = sum(weight.nbytes for weight in network.parameters() if weight.requires_grad)
    # The optimizer's moments, if they are not there yet, and DDP's buckets.
    copies = 0 if state.optimizer.state else 2
    if len(real.shares.counts) > 1:
        copies += 1
    ballast = torch.empty(copies * trained, dtype=torch.uint8, device=hardware.device)
    clock = schedule.clock(state.step, Shares((share,), 0))
    numbers = stage_numbers(state, schedule, clock, Fixed(hardware.device), hardware)

    def runner_of(count: int, sizes: list[int]) -> MethodRunner:
        chunks = Chunks(Shares((count,), 0), 1, len(sizes), apart=False)
        inputs = Inputs(state, chunks, view_sizes, hardware)
        inputs.stage(made_up_batch(state, count, sizes, hardware), largest)
        return MethodRunner(network, inputs, staged_clock(clock, numbers, inputs), 0, hardware)

    runner = runner_of(length, sizes)
    runner.inputs.stage_chunk(0)
    network.set_mode(frozen=False)
    with _refusing_batch_norm(network.method):
        encoded = runner.encode()
    if runner.spans_chunks:
        rows = torch.arange(share, device=hardware.device) % length
        views, teacher_views, losses = ([of_view[rows] for of_view in part] for part in encoded[:3])
        whole = Encoded(views, teacher_views, losses)
        # For the share's labels and keys. It needs no pixels.
        loss = runner_of(share, [0] * len(sizes)).loss(whole).loss
    else:
        loss = runner.loss_of_images(encoded)
    loss.backward()
    del ballast


def _host_limit(node_ranks: int) -> AbstractContextManager[Any]:
    """By all of the memory and not what is free, so that each launch on a machine chooses alike."""
    quota = Path("/sys/fs/cgroup/memory.max")
    limit = quota.read_text().strip() if quota.exists() else "max"
    memory = min(psutil.virtual_memory().total, float("inf" if limit == "max" else limit))
    room = memory * _SHARE_OF_HOST_MEMORY / node_ranks
    seen: set[int] = set()

    def count(tensor: Tensor) -> Tensor:
        nonlocal room
        if tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            room -= tensor.nbytes
        if room < 0:
            raise torch.OutOfMemoryError
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)


@contextmanager
def _refusing_batch_norm(method: nn.Module) -> Iterator[None]:
    def refuse(layer: nn.Module, _: Any) -> None:
        if layer.training:
            raise UserError(
                f"{type(method).__name__}.encode runs a head with batch norm, whose statistics "
                "would follow the layout. Use layer norm there, or run that head in forward."
            )

    with ExitStack() as stack:
        for layer in method.modules():
            if isinstance(layer, _BatchNorm):
                stack.enter_context(layer.register_forward_pre_hook(refuse))
        yield
