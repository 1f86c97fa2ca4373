"""Measures of a run while it trains. They change no weight, buffer or random state."""
