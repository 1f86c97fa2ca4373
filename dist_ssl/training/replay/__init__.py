"""Records the parts of a step once, proves them fit, and replays them with no Python in between."""
