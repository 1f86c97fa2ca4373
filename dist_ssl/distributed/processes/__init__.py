"""Worker processes and stop signals. Imports no torch."""
