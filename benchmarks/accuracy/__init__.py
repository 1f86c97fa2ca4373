"""Time to accuracy: whole runs, timed from outside and scored afterwards. See docs/fast.md."""
