"""The stages in which the main views grow. Each has shapes of its own, and so is compiled anew."""

from dist_ssl.config.schema import Views

_LARGEST_SIZE_IN_FINE_STEPS = 64


def sizes_by_stage(views: Views, patch: int | None) -> list[list[int]]:
    """The side of each view in each stage: the start, about halfway in whole patches, the end."""
    start, end = views.start_size or views.size, views.size
    unit = patch or (4 if end <= _LARGEST_SIZE_IN_FINE_STEPS else 16)
    middle = unit * round((start + end) / 2 / unit)
    sides = sorted({start, min(max(start, middle), end), end})
    return [[side] * views.main_crops + views.sizes[views.main_crops :] for side in sides]
