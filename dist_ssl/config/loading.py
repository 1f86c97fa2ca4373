"""Defaults, then the file and its bases, then the overrides, validated once."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dist_ssl.config import text, trees, validation
from dist_ssl.config.changes import is_fixed
from dist_ssl.config.effects import refuse_unused
from dist_ssl.config.fields import is_url
from dist_ssl.config.methods import settings_class
from dist_ssl.config.provenance import Provenance
from dist_ssl.config.schema import Config, Data
from dist_ssl.config.trees import Overrides, Tree
from dist_ssl.errors import UserError

PRESETS = Path(__file__).parents[1] / "presets"
FORMER = Path(__file__).with_name("former.yaml")
RUNS_CONFIG, RUNS_STATUS = "config.yaml", "status.json"
# A preset's name, a YAML file, or what such a file would hold.
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
# Of each pair, only one can count. Setting it clears the other, if that was set earlier.
_LENGTHS, _STARTS = ("epochs", "steps"), ("branch_from", "continue_from")


class _File(NamedTuple):
    tree: Tree
    preset: str
    # Not a preset, nor a run's config.yaml, which lists every setting whoever chose it.
    is_users: bool


@dataclass(frozen=True)
class _Release:
    """The defaults, by method, and the presets in which a release differs from today."""

    defaults: Tree
    presets: Tree

    def fill(self, tree: Tree) -> Tree:
        validation.check_sections(tree)
        own = self.defaults.get(validation.method_name(tree), {})
        return trees.merge(self.defaults.get("all", {}), own, tree)


@cache
def _releases() -> list[_Release]:
    """Today's, then each earlier one."""
    releases = [_Release({}, {})]
    for had in text.read_file(FORMER).values():
        defaults = trees.merge(releases[-1].defaults, had.get("defaults", {}))
        releases.append(_Release(defaults, releases[-1].presets | had.get("presets", {})))
    return releases


def preset_names() -> list[str]:
    return sorted(
        str(path.relative_to(PRESETS).with_suffix("")) for path in PRESETS.rglob("*.yaml")
    )


def config_name(config: ConfigSource) -> str:
    if isinstance(config, Mapping):
        return config_name(str(config.get("base") or "config"))
    name = os.fspath(config)
    return name.replace("/", "-") if name in preset_names() else Path(name).stem


def load_config(config: ConfigSource, overrides: Overrides = ()) -> Config:
    """The result also knows what the same arguments meant in earlier releases."""
    chain, last = _read_with_bases(config, Path(), ()), trees.of_overrides(overrides)
    chosen = _keys(trees.merge(*(file.tree for file in chain if file.is_users), *last))
    recorded = _keys(trees.merge(*(file.tree for file in chain if not file.preset))) - chosen

    def under(release: _Release, former: Sequence[Config] = ()) -> Config:
        files = [release.presets.get(file.preset, file.tree) for file in chain]
        layers = _without_unused([*files, trees.merge(*last)])
        tree = _with_last_choice(layers[:-1], last)
        loaded = validation.validate(release.fill(tree), imports=True)
        inherited = _inherited(loaded, layers)
        return loaded.with_provenance(Provenance(chosen, recorded, inherited, tuple(former)))

    today, *earlier = _releases()
    former = []
    for release in earlier:
        with suppress(UserError):  # No run was begun with a command that the release refused.
            former.append(under(release))
    return under(today, former)


def build_config(tree: Tree, overrides: Overrides = ()) -> Config:
    return validation.validate(trees.merge(tree, *trees.of_overrides(overrides)), imports=False)


def build_data(source: Any, overrides: Overrides = ()) -> Data:
    """The `data` section for one source. Does not import torch."""
    layers = trees.of_overrides({"data.train": source}) + trees.of_overrides(overrides)
    data = validation.check_all_but_the_method(trees.merge(*layers)).data
    others = [key for key in trees.given_keys(overrides) if not key.startswith("data.")]
    refuse_unused(overrides, ["data.train", *others])
    return data


def early_settings(overrides: Overrides) -> Config:
    """For what comes before a model is open, and its own settings are known. Has no method."""
    given = trees.merge(*trees.of_overrides(overrides))
    return validation.check_all_but_the_method(
        {key: given.get(key, {}) for key in ("data", "train")}
    )


def stored_config(saved: Tree, overrides: Overrides = ()) -> Config:
    """From `Config.saved()` of this or an earlier release.

    Settings added since then take the value that does what that release did. Those that a resume
    may change anyway, and that are refused today, take their default.
    """
    tree = copy.deepcopy(saved)
    for path in validation.refused_keys(saved):
        if not is_fixed(".".join(path)):
            (tree[path[0]] if len(path) > 1 else tree).pop(path[-1], None)
    return build_config(_releases()[-1].fill(tree), overrides)


def _read_with_bases(config: ConfigSource, folder: Path, readers: tuple[Path, ...]) -> list[_File]:
    """From the deepest base to `config`."""
    preset, is_users = "", True
    if isinstance(config, Mapping):
        tree = trees.from_python(config)
    else:
        path = _find(config, folder)
        if path.resolve() in readers:
            raise UserError(f"base: {config} leads back to itself.")
        # In a clone, people also name a preset by its path.
        with suppress(ValueError):
            preset = str(path.resolve().relative_to(PRESETS.resolve()).with_suffix(""))
        tree, folder, readers = text.read_file(path), path.parent, (*readers, path.resolve())
        is_of_a_run = path.name == RUNS_CONFIG and path.with_name(RUNS_STATUS).exists()
        is_users = not (preset or is_of_a_run)
    base = tree.pop("base", None)
    bases = [] if base is None else _read_with_bases(str(base), folder, readers)
    return [*bases, _File(tree, preset, is_users)]


def _find(config: object, folder: Path) -> Path:
    name = os.fspath(config) if isinstance(config, os.PathLike) else str(config)
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not path.is_dir() and not is_url(name):
        return path
    if name not in preset_names():
        raise UserError(
            f"{name:.300} is neither a config file on a disk nor a preset. "
            f"The presets are: {', '.join(preset_names())}."
        )
    return PRESETS / f"{name}.yaml"


def _keys(tree: Tree) -> frozenset[str]:
    return frozenset([*tree, *trees.dotted(tree)])


def _with_last_choice(files: list[Tree], overrides: list[Tree]) -> Tree:
    """All merged, with only the last length and the last start that were given.

    Two starts in one file, or among the overrides, both stay, and so are refused.
    """
    tree = trees.merge(*files, *overrides)
    lengths = [key for layer in (*files, *overrides) for key in _given(layer, _LENGTHS)]
    starts = [_given(layer, _STARTS) for layer in (*files, trees.merge(*overrides))]
    cleared = ["steps"] if lengths[-1:] == ["epochs"] else []
    cleared += [key for key in _STARTS if key not in next(filter(None, reversed(starts)), _STARTS)]
    return trees.merge(tree, {"train": dict.fromkeys(cleared)})


def _given(layer: Tree, keys: Sequence[str]) -> list[str]:
    """Those of `train`'s keys that it gives a value, in its own order."""
    train = layer.get("train")
    values = train.items() if isinstance(train, dict) else ()
    return [key for key, value in values if key in keys and value is not None]


def _without_unused(layers: list[Tree]) -> list[Tree]:
    """Drop what a preset or base sets for another method, and the last method has no use for."""
    whole = trees.merge(*layers)
    validation.check_sections(whole)
    name, kept = validation.method_name(whole), []
    meant_for = name
    for layer in layers:
        if isinstance(given := layer.get("method"), dict):
            meant_for = str(given.get("name") or meant_for)
            if meant_for != name:
                # Other mistakes show before the methods bring torch in.
                validation.check_all_but_the_method(whole)
                theirs = settings_class(meant_for).model_fields.keys()
                unused = theirs - settings_class(name).model_fields.keys()
                layer = layer | {"method": {key: given[key] for key in given if key not in unused}}
        kept.append(layer)
    return kept


def _inherited(config: Config, layers: list[Tree]) -> dict[str, Tree]:
    """The method's own defaults for the keys whose last value was meant for another method."""
    name, method = config.method.name, type(config.method)
    fields = method.model_fields.items()
    own = {
        "method": {key: field.default for key, field in fields if key != "name"},
        "views": trees.from_python(method.view_defaults(config.views.size)),
    }
    meant_for, inherited = name, {section: dict[str, Any]() for section in own}
    for layer in layers:
        sections = {key: layer[key] for key in own if isinstance(layer.get(key), dict)}
        meant_for = sections.get("method", {}).get("name") or meant_for
        for section, values in sections.items():
            for key in [key for key in values if key in own[section]]:
                inherited[section].pop(key, None)
                if meant_for != name:
                    inherited[section][key] = own[section][key]
    return inherited
