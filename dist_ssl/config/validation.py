"""A tree of settings to a Config, or to a message that names each key at fault."""

import difflib
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from dist_ssl.config import methods
from dist_ssl.config.fields import Section, architecture_of, names_a_class
from dist_ssl.config.schema import SECTIONS, Config, Model, Views
from dist_ssl.config.trees import Tree
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_tree

S = TypeVar("S", bound=Section)
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 200, 3
_ANY_METHOD = methods.MethodSettings()


def check_sections(tree: Tree) -> None:
    for name in SECTIONS:
        if not isinstance(tree.get(name, {}), dict):
            raise UserError(f"{name} is a section: give its keys, as in {name}.KEY=VALUE.")


def check_all_but_the_method(tree: Tree) -> Config:
    """Quick, since only a method's own settings need torch. The result's `method` means nothing."""
    check_sections(tree)
    name = method_name(tree)
    if name not in methods.BUILT_IN and not names_a_class(name):
        raise UserError(
            f"method.name: {_shown(name)} is not one of {', '.join(methods.BUILT_IN)} or "
            "module:Class."
        )
    # Whether the views agree with each other depends on the method's defaults.
    _validate(Views, tree.get("views", {}), "views")
    return _validate(Config, {**tree, "method": _ANY_METHOD, "views": {}})


def validate(tree: Tree, *, imports: bool) -> Config:
    """Only with `imports` is a user's method imported, and its own settings checked."""
    model = check_all_but_the_method(tree).model
    method = _method_settings(tree, imports)
    views = tree.get("views", {})
    views = method.view_defaults(Views.model_validate(views).size) | views
    views = _small_size_in_patches(Views.model_validate(views), model) | views
    return _validate(Config, {**tree, "method": method, "views": views})


def method_name(tree: Tree) -> str:
    name = tree.get("method", {}).get("name")
    return methods.DEFAULT_METHOD if name is None else str(name)


def refused_keys(tree: Tree) -> Iterator[list[str]]:
    """The paths of the settings outside `method` that `validate` would refuse."""
    try:
        Config.model_validate({**tree, "method": _ANY_METHOD})
    except ValidationError as failure:
        yield from filter(None, (_setting(error["loc"]) for error in failure.errors()))


def _small_size_in_patches(views: Views, model: Model) -> dict[str, int]:
    named = re.match(r"timm/.*?patch(\d{1,2})(?!\d)", architecture_of(model.backbone))
    patch = model.args.get("patch_size", int(named[1]) if named else None)
    small = views.sizes[-1]
    if not (views.small_crops and isinstance(patch, int) and patch > 0 and small % patch):
        return {}
    return {"small_size": patch * max(1, round(views.size * 3 / 7 / patch))}


def _method_settings(tree: Tree, imports: bool) -> methods.MethodSettings:
    name = method_name(tree)
    if name not in methods.BUILT_IN and not imports:
        return _validate(methods.StoredMethodSettings, tree["method"], "method")
    # null drops a key, so that an override can switch to a method that does not use it.
    given = {key: value for key, value in tree.get("method", {}).items() if value is not None}
    given["name"], settings = name, methods.settings_class(name)
    if "args" in settings.model_fields and isinstance(args := given.get("args"), dict):
        # The trainer reads some declared settings itself, so each has one place.
        common = methods.with_args(methods.MethodSettings).model_fields
        declared = args.keys() & settings.model_fields.keys() - common.keys()
        given |= {key: args[key] for key in declared}
        given["args"] = {key: value for key, value in args.items() if key not in declared}
    for key in sorted(given.keys() - settings.model_fields.keys()):
        if any(key in methods.settings_class(other).model_fields for other in methods.BUILT_IN):
            raise UserError(
                f"{name} does not use method.{key}. Remove it, or pass method.{key}=null."
            )
    return _validate(settings, given, "method")


def _setting(location: tuple[int | str, ...]) -> list[str]:
    return list(map(str, location[: 2 if location and location[0] in SECTIONS else 1]))


def _validate(section: type[S], tree: Tree, *prefix: str) -> S:
    try:
        return section.model_validate(tree)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors()[:20]:
            key = ".".join(_setting((*prefix, *error["loc"])))[:200]
            if error["type"] == "extra_forbidden":
                problems[key] = f"Unknown key {key}. {_suggest(key, section, prefix)}"
                continue
            reason = error["msg"].removeprefix("Value error, ")
            if error["type"] == "missing":
                reason = "the list is too short"
            got = f"{key}: {reason} (got {_shown(error['input'])})." if key else f"{reason}."
            problems.setdefault(key, got)
        raise UserError("\n".join(problems.values())) from None


def _shown(value: Any) -> str:
    """Redacted first: a shortened URL would not be known as one."""
    with suppress(ValueError):
        return _SHORT.repr(redact_tree(value))
    return "a number too long to print"


def _suggest(key: str, section: type[Section], prefix: tuple[str, ...]) -> str:
    sections = SECTIONS | dict.fromkeys(prefix, section)
    known = [*Config.model_fields]
    known += [f"{name}.{field}" for name in sections for field in sections[name].model_fields]
    if key in known:
        return "In a file or a nested dict, nest it under its section instead of writing a dot."
    misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]
    return f"The nearest known key is {nearest}."
