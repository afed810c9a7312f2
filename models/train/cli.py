"""The `handgrad` command, as a function."""

from ...cli.main import main

__all__ = ["main"]
