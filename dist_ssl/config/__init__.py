"""Settings: their types, how files and overrides become them, and which may change on resume."""
