"""Writes the tables of docs/config.md from the schema: python -m tests.config_reference"""

import json

from dist_ssl.config import methods
from dist_ssl.config.loading import build_config
from dist_ssl.config.schema import SECTIONS, Config
from tests.rigs.jobs import ROOT

PAGE = ROOT / "docs/config.md"
MARK = "<!-- From here on: python -m tests.config_reference -->\n"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _shown(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _section(prefix, model, names):
    fields = model.model_fields
    rows = [
        [f"`{prefix}{name}`", _shown(fields[name].default), fields[name].description]
        for name in names
    ]
    return _table(["key", "default", "meaning"], rows)


def _methods():
    kinds = {name: methods.settings_class(name) for name in methods.BUILT_IN}
    configs = [build_config({"method": {"name": name}}).saved() for name in kinds]
    kinds["module:Class"] = own = methods.with_args(methods.MethodSettings)
    configs.append(Config(method=own()).saved())
    fields = [field for kind in kinds.values() for field in kind.model_fields.items()]
    meanings = {}
    for name, field in fields:
        meanings[name] = meanings.get(name) or field.description
    defaults = [
        [
            f"`{section}.{key}`",
            *(_shown(config[section][key]) if key in config[section] else "" for config in configs),
        ]
        for section, keys in (
            ("method", list(meanings)[1:]),
            ("views", ["min_scale", "jitter", "blur", "solarize", "small_crops"]),
        )
        for key in keys
    ]
    return (
        _table(["key", "meaning"], [[f"`method.{name}`", text] for name, text in meanings.items()])
        + "\nDefaults by method. A method refuses a key whose cell is empty.\n\n"
        + _table(["key", *kinds], defaults)
    )


def page():
    parts = {"Top level": _section("", Config, ["run_dir", "seed"])}
    for name, model in SECTIONS.items():
        parts[name] = (
            _methods() if name == "method" else _section(f"{name}.", model, model.model_fields)
        )
    tables = "".join(f"\n## {title}\n\n{table}" for title, table in parts.items())
    return PAGE.read_text().partition(MARK)[0] + MARK + tables


if __name__ == "__main__":
    PAGE.write_text(page())
