"""Devices, process groups, collectives and batch norm over ranks."""
