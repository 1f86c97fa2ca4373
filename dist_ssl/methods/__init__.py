"""One file for each method: its settings, heads, passes and loss."""

from dist_ssl import plugins
from dist_ssl.config.methods import MethodSettings, OwnMethodSettings, built_in_method
from dist_ssl.methods.base import Method


def build_method(settings: MethodSettings, feature_dim: int) -> Method:
    if not isinstance(settings, OwnMethodSettings):
        return built_in_method(settings.name)(feature_dim, settings)
    arguments = {"hidden_dim": settings.hidden_dim, "out_dim": settings.out_dim, **settings.args}
    return plugins.construct("method.name", settings.name, Method, feature_dim, **arguments)
