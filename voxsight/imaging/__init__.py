"""Geometry, and readers and writers for every image format."""
