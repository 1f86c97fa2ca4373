"""One launch of a run, from claiming its folder to the last word in its status."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.console import counted, say, still_working
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.distributed.driver import missing_kernels
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.errors import Stopped, UserError, as_failure
from dist_ssl.evaluation.data_check import check_training
from dist_ssl.evaluation.features import Extractor
from dist_ssl.job.checks import check_launch, check_new_run
from dist_ssl.job.classes import fit_head
from dist_ssl.job.feed import open_feed
from dist_ssl.job.locked_pass import run_locked_towers
from dist_ssl.job.loop import Loop
from dist_ssl.job.monitoring.alarms import Alarms
from dist_ssl.job.monitoring.evaluator import Evaluator, ScoredSets, evaluation_config
from dist_ssl.job.monitoring.gallery import open_gallery
from dist_ssl.job.monitoring.monitor import Monitor
from dist_ssl.job.monitoring.profiling import Tracer
from dist_ssl.job.origin import Origin, open_own_data, open_training_data, with_run_dir
from dist_ssl.job.outputs import Outputs
from dist_ssl.job.run import Run
from dist_ssl.job.saver import Saver
from dist_ssl.job.setup import Setup, set_up
from dist_ssl.job.step_guard import StepGuard
from dist_ssl.job.teacher_pass import consult_teacher
from dist_ssl.methods.needs import Needs
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.metrics import read_rows
from dist_ssl.runs.reporting.verdict import too_short


def launch(
    config: Config, name: str, world: World, module: nn.Module | None = None, items: Any = None
) -> Run:
    """`name` goes into the default run folder's. `module` and `items` are the user's own backbone
    and data set. A collective.
    """
    check_launch(config, world, has_own_data=items is not None)
    world.on_each(lambda: _check_kernels(world.device))
    needs = world.on_each(lambda: Needs.of(config.method))
    own_data = None if items is None else open_own_data(items, world, needs)
    config = with_run_dir(config, name, own_data, world)
    with Outputs(config, world) as outputs:
        try:
            return _launch(config, module, own_data, outputs, world)
        except BaseException as error:
            fault = as_failure(world.explain(error))
            outputs.end("interrupted" if isinstance(fault, Stopped) else "failed", fault)
            raise


def _launch(
    config: Config,
    module: nn.Module | None,
    own_data: Dataset | None,
    outputs: Outputs,
    world: World,
) -> Run:
    store = outputs.store
    # A bucket is the same for all nodes.
    seen = world.gather(-1 if is_url(str(config.run_dir)) else checkpoints.newest_step_seen(store))
    origin = world.on_first(lambda: outputs.claim(max(seen)))
    if not origin.checkpoint:
        world.on_first(lambda: check_new_run(config))
    dataset = open_training_data(config, origin, own_data, world)
    if origin.finished:
        say(f"{store} is already finished; there is nothing to do.")
        return world.on_first(lambda: Run.at(store.home), stop_after=None)
    labelled = ScoredSets(
        evaluation_config(config, dataset),
        world,
        resumes=origin.resumes,
        trained_on=dataset,
    )
    hardware = Hardware(config.train, world.device)
    with hardware.tuned():
        with still_working("Preparing the model"):
            setup = set_up(config, dataset, origin, hardware, world, module)
        _check_has_steps_left(setup, origin)
        _introduce(setup, origin, len(dataset), store.location, world)
        _train(setup, dataset, labelled, origin, outputs, world)
    state = setup.step.state
    ending = "finished" if state.step == setup.step.schedule.total_steps else "paused"
    world.on_first(lambda: outputs.write_backbone(state), stop_after=None)
    if ending == "finished" and (state.network.frozen_teacher or state.network.text_spec):
        is_keeper = world.local_rank == 0
        world.on_each(store.remove_features if is_keeper else lambda: None, stop_after=None)
    world.on_first(lambda: outputs.end(ending), stop_after=None)
    reached = f"{ending.capitalize()} at step {state.step:,}. {outputs.verdict(ending)}"
    say(f"{reached.rstrip()} See {store.place(folder.REPORT)}")
    return world.on_first(lambda: Run.at(store), stop_after=None)


def _check_kernels(device: torch.device) -> None:
    if device.type == "cuda" and (fault := missing_kernels(device)):
        raise UserError(fault)


def _check_has_steps_left(setup: Setup, origin: Origin) -> None:
    step, total_steps = setup.step.state.step, setup.step.schedule.total_steps
    if step >= total_steps and not origin.resumes:
        raise UserError(
            f"train.branch_from is at step {step:,}, where this run would end. Its length counts "
            "from step 0: raise train.epochs or train.steps."
        ).on_all_ranks()


def _introduce(setup: Setup, origin: Origin, samples: int, run_dir: str, world: World) -> None:
    step, config = setup.step, setup.step.state.config
    say(f"Run folder: {run_dir}")
    say(
        f"{config.method.name} on {config.model.backbone}: {samples:,} samples, "
        f"{counted(step.schedule.total_steps, 'step')} of {step.schedule.batch_size:,} images in "
        f"{counted(step.chunks.count, 'chunk')}, {counted(world.size, 'rank')} on "
        f"{world.device.type} in {step.hardware.precision}."
    )
    if advice := too_short(config, step.schedule.total_steps):
        say(advice)
    if size := step.state.weight_size:
        say(
            f"optim.relative_lr: the backbone's weights are about {size:g} in size, so its rate "
            f"peaks at {step.schedule.peak_lr * size:.2g}."
        )
    for line in config.inherited_settings():
        say(line)
    if origin.checkpoint:
        say(f"{origin.verb} from {origin.checkpoint.path}")


def _train(
    setup: Setup,
    dataset: Dataset,
    labelled: ScoredSets,
    origin: Origin,
    outputs: Outputs,
    world: World,
) -> None:
    order, step, fit, survey = setup
    state, schedule, config = step.state, step.schedule, step.state.config
    sheet = None
    if not origin.checkpoint or origin.continues:
        sheet = check_training(dataset, order, state.spec, config, world)
    last_evaluated = world.on_first(lambda: outputs.begin(state, schedule), stop_after=None)
    if sheet:
        outputs.picture("data", "data.jpg", lambda: sheet)
    if survey and state.network.head and not origin.checkpoint:
        fit_head(state, dataset, survey, step.hardware, world)
    labelled.score_teacher(state.network.frozen_teacher)  # Before its pass releases its weights.
    if state.network.frozen_teacher:
        stores = consult_teacher(step, dataset, outputs.store, world, is_new=not origin.checkpoint)
    else:
        stores = run_locked_towers(step, dataset, outputs.store, world)
    extractor = Extractor(
        state.network.evaluated,
        state.spec,
        evaluation_config(config, dataset),
        world,
        step.hardware,
        state.network.text_encoder(step.hardware),
        head=state.network.head,
    )
    wants_gallery = config.log.pictures or (config.log.health and not labelled.sets)
    profile_at = config.log.profile_at_step if world.is_first else None
    with ExitStack() as stack:
        feed = stack.enter_context(open_feed(dataset, order, step, world, stores))
        gallery = None
        if config.eval.every_epochs and wants_gallery:
            gallery = open_gallery(outputs.store, dataset, order, extractor)
        earlier_rows = read_rows(outputs.store) if world.is_first else ()
        Loop(
            state,
            schedule,
            feed,
            StepGuard(step, fit, world),
            Monitor(state, schedule, world),
            Evaluator(extractor, labelled, gallery),
            Alarms(schedule, feed.workers, step.hardware.is_cuda, earlier_rows),
            stack.enter_context(Tracer(profile_at, schedule.last_step, outputs.run_dir)),
            Saver(state, schedule, dataset.record(), world, outputs),
            outputs,
        ).run(last_evaluated)
