"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

from pathlib import Path

from torch.profiler import profile

from dist_ssl.console import say
from dist_ssl.runs import folder

_STEPS = 3


class Tracer:
    """Records from the update numbered `first`, if that is not None."""

    def __init__(self, first: int | None, last_step: int, run_dir: Path) -> None:
        self.first, self.last_step, self.run_dir = first, last_step, run_dir
        self._profile: profile | None = None

    def before_step(self, done: int) -> None:
        if done + 1 == self.first:
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def after_step(self, done: int) -> None:
        if self._profile and self.first and done >= min(self.first + _STEPS - 1, self.last_step):
            self._profile.stop()
            path = self.run_dir / folder.PROFILE / f"step-{self.first:08d}.json"
            path.parent.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            say(f"Wrote the profiler trace {path}")
