"""Devices, precision, model placement and the launchers."""
