"""Stop signals become a request that the ranks act on together. Imports no torch."""

import os
import signal
import threading
import time
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclass
class StopRequest:
    signal_number: int = 0
    received_at: float = 0.0

    def older_than(self, seconds: float) -> bool:
        return bool(self.signal_number) and time.monotonic() - self.received_at >= seconds


stop_request = StopRequest()


def catch_stop_signals() -> None:
    def note(signal_number: int, _frame: object) -> None:
        if not stop_request.signal_number:
            stop_request.received_at = time.monotonic()
            stop_request.signal_number = signal_number

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, note)


def die_with(parent: int) -> None:
    """End this process when its parent is gone, even if that was killed with no warning."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
