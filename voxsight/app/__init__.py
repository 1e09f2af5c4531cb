"""The command line and the workflows."""

from voxsight.app.cli import main

__all__ = ["main"]
