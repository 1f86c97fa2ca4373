"""The pixel format of a model, in words."""

from collections.abc import Sequence

from dist_ssl.console import counted
from dist_ssl.models.backbones import BackboneSpec


def describe(spec: BackboneSpec) -> str:
    """A line for the log."""

    def listed(words: Sequence[str]) -> str:
        if len(set(words)) == 1:
            return words[0]
        return ", ".join(words[:16]) + (", ..." if len(words) > 16 else "")

    pixels, parts = spec.pixels, ["8-bit RGB"]
    if not pixels.photos:
        bands = f", bands {list(pixels.bands)} of {pixels.stored_channels}" if pixels.bands else ""
        colour = " as RGB" if pixels.colour else ""
        ranges = listed([f"{low:g} to {high:g}" for low, high in pixels.ranges])
        parts = [
            f"{counted(pixels.channels, 'channel')} of {pixels.dtype}{colour}{bands}",
            "each file in its own range" if pixels.per_file else f"range {ranges}",
        ]
    for words, values in (("no data at", pixels.no_data), ("saturated at", pixels.ceilings)):
        parts += [f"{words} {listed([f'{value:g}' for value in values])}"] if values else []
    for words, values in (("mean", spec.mean), ("deviation", spec.std)):
        parts.append(f"{words} {listed([f'{value:.3g}' for value in values])}")
    return f"Pixels: {'; '.join(parts)}."
