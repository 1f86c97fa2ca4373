"""One file for each method: its heads, its loss and its teacher."""

from collections.abc import Callable

from dist_ssl import plugins
from dist_ssl.config.methods import MethodSettings
from dist_ssl.methods.base import Method
from dist_ssl.methods.byol import BYOL
from dist_ssl.methods.dcl import DCL
from dist_ssl.methods.dino import DINO
from dist_ssl.methods.mocov3 import MoCoV3
from dist_ssl.methods.simclr import SimCLR
from dist_ssl.methods.simsiam import SimSiam

_BUILT_IN: dict[str, Callable[..., Method]] = {
    method.__name__.lower(): method for method in (SimCLR, BYOL, SimSiam, DCL, MoCoV3, DINO)
}


def build_method(settings: MethodSettings, feature_dim: int) -> Method:
    arguments = settings.arguments()
    if settings.name in _BUILT_IN:
        return _BUILT_IN[settings.name](feature_dim, **arguments)
    return plugins.construct("method.name", settings.name, Method, feature_dim, **arguments)
