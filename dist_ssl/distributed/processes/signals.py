"""Stop signals become a request that the ranks act on together."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@dataclass
class StopRequest:
    signal_number: int = 0
    received_at: float = 0.0

    def older_than(self, seconds: float) -> bool:
        return bool(self.signal_number) and time.monotonic() - self.received_at >= seconds

    def __call__(self, signal_number: int, _frame: object = None) -> None:
        if not self.signal_number:
            self.received_at = time.monotonic()
            self.signal_number = signal_number


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    """Inside another such block, this yields that one's request. Only the main thread hears any."""
    outer = signal.getsignal(signal.SIGTERM)
    if isinstance(outer, StopRequest):
        yield outer
        return
    request, before = StopRequest(), {}
    for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            before[number] = signal.signal(number, request)
    try:
        yield request
    finally:
        for number, handler in before.items():
            # None stands for a handler that was not set from Python.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def die_with(parent: int) -> None:
    """End this process when its parent is gone, even if that was killed with no warning."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
