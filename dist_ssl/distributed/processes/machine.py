"""Tells this machine and process from others that share a disk or a bucket."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any


def this_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


def this_process() -> dict[str, Any]:
    """Containers on one machine can share its name, and still count their processes apart."""
    namespace = None
    with suppress(OSError):
        namespace = f"{this_machine()} {os.readlink('/proc/self/ns/pid')}"
    return {"pid": os.getpid(), "namespace": namespace}


def has_ended(process: dict[str, Any]) -> bool:
    """Of what `this_process` gave. False if that cannot be seen from here."""
    if (namespace := process.get("namespace")) and namespace == this_process()["namespace"]:
        try:
            os.kill(process["pid"], 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
