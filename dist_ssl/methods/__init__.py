"""One file for each method: its settings, heads, passes and loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from dist_ssl import plugins
from dist_ssl.config.methods import MethodSettings, OwnMethodSettings, built_in_method
from dist_ssl.distributed.hardware import is_out_of_memory
from dist_ssl.errors import Failure, UserError
from dist_ssl.methods.base import Method
from dist_ssl.redaction import redact_values


def takes_labels(settings: MethodSettings) -> bool:
    if not isinstance(settings, OwnMethodSettings):
        return built_in_method(settings.name).takes_labels
    with _naming_faults(settings):
        return plugins.find("method.name", settings.name, Method).takes_labels


def build_method(settings: MethodSettings, feature_dim: int) -> Method:
    if not isinstance(settings, OwnMethodSettings):
        return built_in_method(settings.name)(feature_dim, settings)
    arguments = {"hidden_dim": settings.hidden_dim, "out_dim": settings.out_dim, **settings.args}
    with _naming_faults(settings):
        return plugins.construct("method.name", settings.name, Method, feature_dim, **arguments)


@contextmanager
def _naming_faults(settings: OwnMethodSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or is_out_of_memory(error):
            raise
        cause = f"method.name: {settings.name} could not be built ({error!r}). Check method.args."
        raise UserError(redact_values(cause, settings.args)) from None
