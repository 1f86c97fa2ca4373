"""Self-supervised image training. Public names load on first use, so this import is light."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"
_HOMES = {
    "train": "dist_ssl.api",
    "evaluate": "dist_ssl.api",
    "embed": "dist_ssl.api",
    "predict": "dist_ssl.api",
    "search": "dist_ssl.api",
    "near_duplicates": "dist_ssl.api",
    "export": "dist_ssl.api",
    "UserError": "dist_ssl.errors",
    "Failure": "dist_ssl.errors",
    "load_backbone": "dist_ssl.evaluation.trained.opening",
    "Method": "dist_ssl.methods.base",
    "MethodSettings": "dist_ssl.config.methods",
    "FrozenTeacherSettings": "dist_ssl.config.methods",
    "TwoTowers": "dist_ssl.methods.two_towers",
    "Output": "dist_ssl.methods.base",
    "Encoded": "dist_ssl.methods.base",
    "Mask": "dist_ssl.models.tokens",
    "Clock": "dist_ssl.methods.base",
    "all_gather": "dist_ssl.distributed.collectives",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dist_ssl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
