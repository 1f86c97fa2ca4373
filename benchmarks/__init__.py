"""Speed and memory, as ratios within one run. See docs/performance.md."""

import tests.rigs  # noqa: F401  (sets the environment before torch or lightly is imported)
