"""One launch of `train`, from claiming the run folder to the last word in its status."""

import os
import uuid
from pathlib import Path

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.hardware import is_out_of_memory
from dist_ssl.distributed.world import World, lost_contact
from dist_ssl.errors import Failure, Stopped, UserError, as_failure
from dist_ssl.files import remove_partial_files
from dist_ssl.job.feed import Feed
from dist_ssl.job.loop import Loop
from dist_ssl.job.origin import Origin, find_origin, open_training_data, with_run_dir
from dist_ssl.job.saver import Saver
from dist_ssl.job.setup import build_step, check_launch, out_of_memory
from dist_ssl.models.weights import Weights, host_copy
from dist_ssl.monitoring.evaluator import Evaluator
from dist_ssl.monitoring.gallery import Gallery
from dist_ssl.monitoring.profiling import Tracer
from dist_ssl.processes.signals import stop_request
from dist_ssl.reporting.reporter import Reporter
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.status import Owner
from dist_ssl.trained.export import write_safetensors
from dist_ssl.training.step import Step


def train(config: Config, name: str, world: World) -> None:
    """`name` goes into the default run folder's. A collective."""
    check_launch(config, world)
    launch = _Launch(with_run_dir(config, name, world), world)
    try:
        launch.run()
    except Exception as error:
        fault = _explain(error, config)
        launch.close("interrupted" if isinstance(fault, Stopped) else "failed", fault)
        raise fault from None


def _explain(error: Exception, config: Config) -> Failure:
    if is_out_of_memory(error):
        return out_of_memory(config)
    if "more than 1 value per channel" in str(error):
        return UserError("Batch norm got a chunk of one image. Raise train.chunk_size.")
    lost = None if isinstance(error, Failure) else lost_contact(error)
    if lost and stop_request.signal_number:
        return Stopped(stop_request.signal_number)
    return lost or as_failure(error)


class _Launch:
    def __init__(self, config: Config, world: World) -> None:
        assert config.run_dir
        self.config, self.world, self.run_dir = config, world, Path(config.run_dir)
        self.owner: Owner | None = None
        self.reporter: Reporter | None = None
        self.step: Step | None = None
        self.run_id = uuid.uuid4().hex[:12]

    def run(self) -> None:
        config, world = self.config, self.world
        newest = max(world.gather(checkpoints.newest_step_seen(self.run_dir)))
        origin = world.on_first(lambda: self._claim(newest))
        dataset = open_training_data(config, origin.checkpoint, world)
        if origin.finished:
            say(f"{self.run_dir} is already finished; there is nothing to do.")
            return
        order, step = build_step(config, dataset, origin.checkpoint, world)
        self.step = step
        world.on_first(lambda: self._begin(origin, dataset, step), stop_after=None)
        origin.checkpoint = None  # Its bytes are as large as the whole state.
        state, schedule = step.state, step.schedule
        saver = Saver(state, schedule, dataset.record(), world, self.owner, self.reporter)
        tracer = Tracer(
            config.log.profile_at_step if world.is_first else None, schedule.last_step, self.run_dir
        )
        with Feed(dataset, order, step) as feed:
            evaluator = Evaluator(step, dataset, order, self.run_dir)
            Loop(step, feed, evaluator, saver, tracer, self.owner, self.reporter).run()
        world.on_first(lambda: self._conclude(step), stop_after=None)

    def close(self, state: str, fault: Failure | None = None) -> None:
        error = str(fault) if fault and state == "failed" else None
        if not (self.owner and self.owner.has_begun):
            return
        if self.reporter and self.step and not self.owner.was_displaced():
            self.reporter.write_last_report(state, self.step.state.step, error)
        self.owner.end(state, error)
        if self.reporter:
            self.reporter.finish_tracking(state)

    def _claim(self, newest_on_any_node: int) -> Origin:
        self.owner = owner = folder.claim(self.run_dir)
        origin = find_origin(self.config, owner, newest_on_any_node)
        self.run_id = owner.previous.get("wandb_id") or self.run_id
        if os.environ.get("WANDB_SWEEP_ID"):
            self.run_id = os.environ.get("WANDB_RUN_ID", self.run_id)
        # A resume leaves the folder as it is until its settings and data have passed the checks.
        if not origin.resumes:
            owner.begin(step=0, total_steps=None, world_size=self.world.size, wandb_id=self.run_id)
        return origin

    def _begin(self, origin: Origin, dataset: Dataset, step: Step) -> None:
        assert self.owner
        config, world = self.config, self.world
        done, total = step.state.step, step.schedule.total_steps
        resumed_at = done if origin.resumes else None
        self.owner.begin(
            step=done,
            total_steps=total,
            world_size=world.size,
            wandb_id=self.run_id,
            checkpoint_step=resumed_at,
        )
        remove_partial_files(self.run_dir)
        folder.write_config(self.run_dir, config)
        if not origin.resumes:
            Gallery.discard(self.run_dir)
        self.reporter = Reporter(self.run_dir, config, total, resumed_at, self.run_id)
        say(f"Run folder: {self.run_dir}")
        say(
            f"{config.method.name} on {config.model.backbone}: {len(dataset):,} samples, "
            f"{total:,} steps of {config.train.batch_size:,} images in {step.chunks.count} "
            f"chunk(s), {world.size} rank(s) on {world.device.type} in {step.hardware.precision}."
        )
        if origin.checkpoint:
            say(f"{'Resuming' if origin.resumes else 'Branching'} from {origin.checkpoint.path}")

    def _conclude(self, step: Step) -> None:
        state = step.state
        weights = Weights(host_copy(state.network.evaluated), state.spec, self.config.eval.fit)
        write_safetensors(weights, self.run_dir / folder.BACKBONE)
        ending = "finished" if state.step == step.schedule.total_steps else "paused"
        self.close(ending)
        say(f"{ending.capitalize()} at step {state.step:,}. See {self.run_dir / folder.REPORT}")
