"""The run folder: its status, lock, metrics and checkpoint files."""
