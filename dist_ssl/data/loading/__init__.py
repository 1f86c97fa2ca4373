"""Which samples make each batch, and how they are read ahead of need."""
