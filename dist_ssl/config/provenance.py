"""Where a loaded config's values came from. That is neither saved nor compared."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Provenance:
    # The dotted keys that the user set.
    chosen: frozenset[str] = frozenset()
    # Those that a run's config.yaml gives, whoever chose them.
    recorded: frozenset[str] = frozenset()
    # By section: the method's own defaults for the keys that were set for another method.
    inherited: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The configs that the same command meant in earlier releases, from the newest to the oldest.
    former: tuple[Any, ...] = ()

    def describe_inherited(self, saved: dict[str, Any]) -> list[str]:
        return [
            f"{section}.{key} is {saved[section][key]}, inherited from settings for another "
            f"method; {saved['method']['name']}'s own default is {default}."
            for section, defaults in self.inherited.items()
            for key, default in defaults.items()
            if saved[section][key] != default
        ]
