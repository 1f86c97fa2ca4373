"""Speed and memory, as ratios within one run. See docs/performance.md."""

import os

import tests.rigs  # noqa: F401  (sets the environment before torch or lightly is imported)

# Without these, lightly-train and its augmentation library would contact their makers.
os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
