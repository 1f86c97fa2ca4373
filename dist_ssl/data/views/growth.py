"""The stages in which the main views grow. Each has shapes of its own, and so is compiled anew."""

import math
from dataclasses import dataclass

from dist_ssl.config.schema import Views

_LARGEST_SIZE_IN_FINE_STEPS = 64


@dataclass(frozen=True)
class ViewSizes:
    """The side of each view over a run. A `step` counts the updates done so far."""

    by_stage: list[list[int]]
    total_steps: int
    main_crops: int
    # The side at which a frozen teacher sees the main views. They are cut no smaller than that.
    teacher_size: int = 0

    def at(self, step: int) -> list[int]:
        """As the student gets them. The stages are equal parts of the run."""
        stages = len(self.by_stage)
        stage = math.ceil((step + 1) * stages / self.total_steps)
        return self.by_stage[min(stage, stages) - 1]

    def cut_at(self, step: int) -> list[int]:
        """As the loader cuts them."""
        sizes, main = self.at(step), self.main_crops
        return [max(size, self.teacher_size) for size in sizes[:main]] + sizes[main:]


def sizes_by_stage(views: Views, patch: int | None) -> list[list[int]]:
    """The side of each view in each stage: the start, about halfway in whole patches, the end."""
    start, end = views.start_size or views.size, views.size
    unit = patch or (4 if end <= _LARGEST_SIZE_IN_FINE_STEPS else 16)
    middle = unit * round((start + end) / 2 / unit)
    sides = sorted({start, min(max(start, middle), end), end})
    return [[side] * views.main_crops + views.sizes[views.main_crops :] for side in sides]
