"""Contenders take turns, so that a machine's drift hits them alike."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

Rates = dict[str, list[float]]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: list[float], digits: int = 0) -> str:
    middle, least, most = (f"{statistic(values):,.{digits}f}" for statistic in (median, min, max))
    return f"{middle} ({least} to {most})"


def interleave(contenders: dict[str, Callable[[], float]], repeats: int, unit: str) -> Rates:
    """Each contender returns a rate. Prints medians, with the least and the most."""
    rates: Rates = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            rates[name].append(contender())
    for name, values in rates.items():
        print(f"{name}: {spread(values)} {unit}", flush=True)
    return rates


def ratio(rates: Rates, ours: str, theirs: str, target: float | None = None) -> None:
    ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
    outcome = f"; target {target}: {verdict(median(ratios) >= target)}" if target else ""
    print(f"=> {ours} / {theirs} = {spread(ratios, 2)}{outcome}", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def memory_mb(field: str) -> float:
    """Linux's `VmRSS` (now) or `VmHWM` (peak) of this process."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def added_memory_mb(work: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_mb("VmRSS")
    work()
    return memory_mb("VmHWM") - before
