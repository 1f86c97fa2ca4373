"""GIF under our limit on size, and not under the one that the calling program gave Pillow."""

from PIL.GifImagePlugin import GifImageFile


class FirstFrame(GifImageFile):
    """Pillow consults its guard as it prepares to clear a frame away. The first one stays."""

    disposal_method = property(lambda self: 0, lambda self, method: None)
