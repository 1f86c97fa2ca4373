"""The `train` command: `launch` sets a run up, `loop` drives it, `step` does the mathematics."""
