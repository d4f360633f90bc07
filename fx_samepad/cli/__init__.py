"""The `fx-samepad` command."""

from .main import main

__all__ = ["main"]
