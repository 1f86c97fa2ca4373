"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

from pathlib import Path
from typing import Self

from torch.profiler import profile

from dist_ssl.console import say
from dist_ssl.runs import folder

_STEPS = 3


class Tracer:
    """Records from the update numbered `first`, if that is not None."""

    def __init__(self, first: int | None, last_step: int, run_dir: Path) -> None:
        self.first, self.last_step, self.run_dir = first, last_step, run_dir
        self._profile: profile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._profile:
            self._profile.stop()

    def before_step(self, done: int) -> None:
        if done + 1 == self.first:
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def after_step(self, done: int) -> None:
        if self._profile and self.first and done >= min(self.first + _STEPS - 1, self.last_step):
            profiled, self._profile = self._profile, None
            profiled.stop()
            path = self.run_dir / folder.PROFILE / f"step-{self.first:08d}.json"
            try:
                path.parent.mkdir(exist_ok=True)
                profiled.export_chrome_trace(str(path))
                say(f"Wrote the profiler trace {path}")
            except (OSError, RuntimeError) as error:
                say(f"Warning: Writing the profiler trace failed ({error}). Training goes on.")
