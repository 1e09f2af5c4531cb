"""Devices, precision and model placement."""
