"""GPUs that this build of torch cannot use."""

import re

import torch

from dist_ssl.console import counted
from dist_ssl.errors import UserError


def check_no_gpu_is_idle() -> None:
    """Where CUDA does not start. The driver's own library still counts the visible GPUs."""
    if count := torch.cuda.device_count():
        raise UserError(
            f"This node has {counted(count, 'GPU')}, and torch cannot start CUDA "
            f"{torch.version.cuda}. Most often the driver is too old: nvidia-smi shows the newest "
            "CUDA that it takes. Upgrade it, or install torch for that CUDA. To run on the CPU, "
            "set CUDA_VISIBLE_DEVICES to nothing."
        )


def missing_kernels(device: torch.device) -> str | None:
    """Why torch cannot compute on this GPU, and what to do. None if it can."""
    card, builds = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    found = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", build) for build in builds]
    for kind, major, minor in (match.groups() for match in found if match):
        # Machine code serves its own generation, and the driver compiles PTX for any later one.
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return None
    if not any(found):  # Not a build for CUDA.
        return None
    wheels = "the cu126 wheels of torch" if card < (7, 5) else "a newer torch"
    return (
        f"This torch has no kernels for the {torch.cuda.get_device_name(device)} "
        f"(sm_{card[0]}{card[1]}), only for {', '.join(builds)}. Install {wheels}."
    )
