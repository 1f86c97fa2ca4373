"""The one form that all images of a run take."""


class OtherFormat(Exception):
    """An image does not fit the run's pixels. The message goes on from the image's name."""
