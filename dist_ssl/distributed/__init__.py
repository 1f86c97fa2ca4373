"""Process groups, collectives, batch norm over ranks and stop signals."""
