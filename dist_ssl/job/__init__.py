"""A job's life: its launch, loop, saving and stopping."""
