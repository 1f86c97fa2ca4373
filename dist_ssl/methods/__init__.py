"""One file for each method: its settings, heads, passes and loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from dist_ssl import plugins
from dist_ssl.config.methods import MethodSettings, method_class
from dist_ssl.distributed.hardware import is_out_of_memory
from dist_ssl.errors import Failure, UserError
from dist_ssl.methods.base import Method
from dist_ssl.redaction import redact_values


def takes_labels(settings: MethodSettings) -> bool:
    return method_class(settings.name).takes_labels


def is_supervised(settings: MethodSettings) -> bool:
    """Whether it trains with labels or masks, so that its images must not be scored."""
    method = method_class(settings.name)
    return method.takes_labels or method.takes_masks


def build_method(settings: MethodSettings, feature_dim: int) -> Method:
    name, arguments = settings.name, settings.arguments()
    with _naming_faults(settings):
        return plugins.construct("method.name", name, method_class(name), feature_dim, **arguments)


@contextmanager
def _naming_faults(settings: MethodSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or is_out_of_memory(error):
            raise
        cause = f"method.name: {settings.name} could not be built ({error!r}). Check its settings."
        raise UserError(redact_values(cause, settings.arguments())) from None
