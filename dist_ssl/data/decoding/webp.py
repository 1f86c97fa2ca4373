"""WebP under our limit on size, and not under the one that the calling program gave Pillow."""

import io

from PIL import Image

from dist_ssl.data.decoding.limits import check_pixels

_SIGNATURE_BYTES = 16


class _SignatureFirst(io.BytesIO):
    """Pillow consults its guard if its first read reaches the size. It then reads the rest."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(_SIGNATURE_BYTES if size and size > 0 else size)


def opened(file: io.BytesIO, name: str) -> Image.Image:
    from PIL.WebPImagePlugin import WebPImageFile

    content = file.getvalue()
    check_pixels(_canvas(content))  # Opening already takes the memory.
    return WebPImageFile(_SignatureFirst(content), name)


def _canvas(content: bytes) -> tuple[int, int]:
    # Where the two sides begin, the bits of each, the bits from one to the next, what to add.
    start, bits, step, added = {
        b"VP8 ": (26, 14, 16, 0),
        b"VP8L": (21, 14, 14, 1),
        b"VP8X": (24, 24, 24, 1),
    }[content[12:16]]
    sides = int.from_bytes(content[start : start + 6], "little")
    return sides % 2**bits + added, (sides >> step) % 2**bits + added
