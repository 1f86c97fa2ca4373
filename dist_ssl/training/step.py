"""One update. With several chunks, this is gradient caching cut at the backbone's output."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure
from dist_ssl.loading.loader import Batch
from dist_ssl.losses.tiles import compile_tiles
from dist_ssl.methods.base import Output
from dist_ssl.randomness import Purpose, mix
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.passes import Encoder, Inputs, ViewInput
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State

# torchrun kills a rank 30 s after a stop signal, and saving needs some of that.
_SECONDS_TO_END_A_STEP = 5.0


class Result(NamedTuple):
    """All on the device. The loss's average over ranks is that of the whole batch."""

    loss: Tensor
    grad_norm: Tensor
    projections: Tensor


class Step:
    """Making one is a collective, and so is each call."""

    def __init__(self, state: State, schedule: Schedule, hardware: Hardware, world: World) -> None:
        self.state, self.schedule, self.hardware, self.world = state, schedule, hardware, world
        config, network = state.config, state.network
        self.chunks = Chunks(
            config.train, world.share(config.train.batch_size), len(config.views.sizes)
        )
        self.inputs = Inputs(state, self.chunks, hardware)
        self._rows = [torch.from_numpy(rows).to(hardware.device) for rows in self.chunks.rows]
        self.encoder = Encoder(network.backbone, network.current_pass, hardware)
        self.teacher = (
            None
            if network.teacher is None
            else Encoder(network.teacher, network.current_pass, hardware)
        )
        # Two wrappers, because the heads get their gradient before the backbone's last pass.
        self._reducing_encoder = _reducing(self.encoder, world)
        self._reducing_method = _reducing(network.method, world)
        self._trained = [it for it in network.parameters() if it.requires_grad]
        followers = list(network.method.followers)
        if network.teacher is not None:
            followers.append((network.teacher, network.backbone))
        self._followers: list[Tensor] = [it for pair in followers for it in pair[0].parameters()]
        self._leaders: list[Tensor] = [it for pair in followers for it in pair[1].parameters()]
        if hardware.compiles:
            self.compile(dynamic=False)

    def compile(self, **options: Any) -> None:
        # Shapes are static but several: chunk lengths, crop sizes, with and without grad.
        torch._dynamo.config.recompile_limit = 64
        compile_tiles(**options)
        self.inputs.compile_parts(**options)
        for encoder in filter(None, (self.encoder, self.teacher)):
            encoder.compile_parts(**options)

    def __call__(self, batch: Batch) -> Result:
        state = self.state
        frozen = self.schedule.backbone_is_frozen(state.step)
        for encoder in filter(None, (self.encoder, self.teacher)):
            encoder.set_mode(frozen, state.config.model.freeze_batch_norm)
        state.optimizer.zero_grad()
        if self.chunks.count == 1 and not frozen:
            views = self.inputs.of_chunk(batch, 0, state.step)
            output = self._loss(self._reducing_encoder(views), self._teach(views))
            output.loss.backward()
        else:
            output = self._in_chunks(batch, frozen)
        grad_norm = self._update()
        state.step += 1
        is_new_fault = ~(output.loss.detach() + grad_norm).isfinite() & (state.diverged_at == 0)
        state.diverged_at.masked_fill_(is_new_fault, state.step)
        return Result(output.loss.detach(), grad_norm, output.projections.detach())

    def _in_chunks(self, batch: Batch, frozen: bool) -> Output:
        network = self.state.network
        rewind_all, rewind_backbone = _rewinder(network), _rewinder(network.backbone)
        try:
            features, teacher_features = self._features_without_graph(batch)
            output = self._loss(self._by_position(features), self._by_position(teacher_features))
            output.loss.backward()
            if not frozen:
                # The second pass must meet the first one's buffers, and move them only as it did.
                rewind_backbone()
                self._feed_gradients(batch, features)
        except Failure:
            rewind_all()
            raise
        return output

    def _features_without_graph(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """`(share, D)` for each view, in the order of the chunks."""
        student, teacher = [], []
        with torch.no_grad():
            for chunk in range(self.chunks.count):
                views = self._next_chunk(batch, chunk)
                student.append(self.encoder(views))
                teacher.append(self._teach(views))
        features = [torch.cat(parts).requires_grad_() for parts in zip(*student, strict=True)]
        return features, [torch.cat(parts) for parts in zip(*teacher, strict=True)]

    def _feed_gradients(self, batch: Batch, features: list[Tensor]) -> None:
        gradients = [torch.zeros_like(it) if it.grad is None else it.grad for it in features]
        for chunk in range(self.chunks.count):
            views = self._next_chunk(batch, chunk)
            own = [it[rows[chunk]] for it, rows in zip(gradients, self.chunks.slices, strict=True)]
            with _reducing_only_if(chunk == self.chunks.count - 1, self._reducing_encoder):
                torch.autograd.backward(self._reducing_encoder(views), own)

    def _next_chunk(self, batch: Batch, chunk: int) -> list[ViewInput]:
        if chunk:
            self.world.vote(stop_after=_SECONDS_TO_END_A_STEP)
        return self.inputs.of_chunk(batch, chunk, self.state.step)

    def _by_position(self, features: list[Tensor]) -> list[Tensor]:
        return [it.index_select(0, rows) for it, rows in zip(features, self._rows, strict=False)]

    @torch.no_grad()
    def _teach(self, views: list[ViewInput]) -> list[Tensor]:
        if self.teacher is None:
            return []
        return self.teacher([view._replace(depth_draws=None) for view in views[:2]])

    def _loss(self, features: list[Tensor], teacher_features: list[Tensor]) -> Output:
        step = self.state.step
        self.hardware.seed(int(mix(self.state.config.seed, Purpose.PASS, step, self.world.rank)[0]))
        with self.hardware.autocast():
            return Output(
                *self._reducing_method(features, teacher_features, self.schedule.clock(step))
            )

    @torch.no_grad()
    def _update(self) -> Tensor:
        """Return the gradient's norm before clipping."""
        state, schedule, method = self.state, self.schedule, self.state.network.method
        grad_norm = nn.utils.get_total_norm(
            [it.grad for it in self._trained if it.grad is not None]
        )
        if most := state.config.optim.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(self._trained, most, grad_norm)
        clock, lr = schedule.clock(state.step), schedule.lr(state.step)
        for group in state.optimizer.param_groups:
            head = group["head"]
            own = lr if head is None else method.learning_rate(head, clock, lr, schedule.peak_lr)
            group["lr"] = own * group["lr_scale"]
            group["weight_decay"] = schedule.weight_decay(state.step) * group["decays"]
        state.optimizer.step()
        if method.teacher_momentum is not None:
            momentum = clock.cosine(method.teacher_momentum, 1.0)
            torch._foreach_lerp_(self._followers, self._leaders, 1 - momentum)
        return grad_norm


def _reducing(module: nn.Module, world: World) -> nn.Module:
    if world.size == 1 or not any(it.requires_grad for it in module.parameters()):
        return module
    # The setting was renamed in torch 2.14.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffer_sync: dict[str, Any] = {
        "forward_sync_buffers" if renamed else "broadcast_buffers": False
    }
    # Looking for unused parameters stops DDP from rebuilding its buckets after a launch's first
    # step. That would change the order of sums, and break bit-for-bit resume on three ranks.
    return DistributedDataParallel(
        module, find_unused_parameters=True, gradient_as_bucket_view=True, **no_buffer_sync
    )


def _reducing_only_if(wanted: bool, module: nn.Module) -> AbstractContextManager[Any]:
    holds_back = isinstance(module, DistributedDataParallel) and not wanted
    return module.no_sync() if holds_back else nullcontext()  # type: ignore[operator]


def _rewinder(module: nn.Module) -> Callable[[], None]:
    """A function that puts the module's buffers back as they are now."""
    saved = {name: buffer.clone() for name, buffer in module.named_buffers()}

    def rewind() -> None:
        for name, buffer in module.named_buffers():
            buffer.copy_(saved[name])

    return rewind
