"""Defaults, then the file and its bases, then the overrides, validated once."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from dist_ssl.config import methods, text
from dist_ssl.config.fields import Section, names_a_class
from dist_ssl.config.schema import Config, Views
from dist_ssl.errors import UserError

PRESETS = Path(__file__).parents[1] / "presets"
SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
S = TypeVar("S", bound=Section)


def preset_names() -> list[str]:
    return sorted(
        str(path.relative_to(PRESETS).with_suffix("")) for path in PRESETS.rglob("*.yaml")
    )


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """`name` is a YAML file or a preset."""
    return build_config(_read_with_bases(name, Path(), ()), overrides)


def config_name(name: str) -> str:
    return name.replace("/", "-") if name in preset_names() else Path(name).stem


def build_config(tree: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    for override in overrides:
        tree = _merge(tree, _without_empty_sections(text.read_override(override)))
    for name in SECTIONS:
        if not isinstance(tree.get(name, {}), dict):
            raise UserError(f"{name} is a section: give its keys, as in {name}.KEY=VALUE.")
    method = _method_settings(tree.get("method", {}))
    views = tree.get("views", {})
    size = _validate(Views, views, "views").size
    return _validate(
        Config, {**tree, "method": method, "views": method.view_defaults(size) | views}
    )


def _read_with_bases(name: str, folder: Path, readers: tuple[Path, ...]) -> dict[str, Any]:
    path = folder / Path(name).expanduser()
    if not path.exists() or path.is_dir():
        if name not in preset_names():
            raise UserError(
                f"{name} is neither a config file nor a preset. "
                f"The presets are: {', '.join(preset_names())}."
            )
        path = PRESETS / f"{name}.yaml"
    if path.resolve() in readers:
        raise UserError(f"base: {name} leads back to itself.")
    tree = _without_empty_sections(text.read_file(path))
    base = tree.pop("base", None)
    if base is None:
        return tree
    return _merge(_read_with_bases(str(base), path.parent, (*readers, path.resolve())), tree)


def _without_empty_sections(tree: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tree.items() if value is not None or key not in SECTIONS}


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(under.get(key), dict)
        clears = key == "args" and not value
        merged[key] = _merge(under[key], value) if both_nest and not clears else value
    return merged


def _method_settings(tree: dict[str, Any]) -> methods.MethodSettings:
    # null drops a key, so that an override can switch to a method that does not use it.
    given = {key: value for key, value in tree.items() if value is not None}
    name = str(given.setdefault("name", "simclr"))
    if name not in methods.BUILT_IN and not names_a_class(name):
        raise UserError(
            f"method.name: {name} is not one of {', '.join(methods.BUILT_IN)} or module:Class."
        )
    settings = methods.settings_class(name)
    for key in sorted(given.keys() - settings.model_fields.keys()):
        if any(key in methods.settings_class(other).model_fields for other in methods.BUILT_IN):
            raise UserError(
                f"{name} does not use method.{key}. Remove it, or pass method.{key}=null."
            )
    return _validate(settings, given, "method")


def _validate(section: type[S], tree: dict[str, Any], *prefix: str) -> S:
    try:
        return section.model_validate(tree)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors():
            path = [*prefix, *map(str, error["loc"])]
            key = ".".join(path[: 2 if path and path[0] in SECTIONS else 1])
            if error["type"] == "extra_forbidden":
                problems[key] = f"Unknown key {key}. {_suggest(key, section, prefix)}"
                continue
            reason = error["msg"].removeprefix("Value error, ")
            if error["type"] == "missing":
                reason = "the list is too short"
            got = f"{key}: {reason} (got {error['input']!r})." if key else f"{reason}."
            problems.setdefault(key, got)
        raise UserError("\n".join(problems.values())) from None


def _suggest(key: str, section: type[Section], prefix: tuple[str, ...]) -> str:
    sections = SECTIONS | dict.fromkeys(prefix, section)
    known = [*Config.model_fields]
    known += [f"{name}.{field}" for name in sections for field in sections[name].model_fields]
    if key in known:
        return "In a file, nest it under its section instead of writing a dot."
    misplaced = [it for it in known if it.split(".")[-1] == key.split(".")[-1]]
    nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]
    return f"The nearest known key is {nearest}."
