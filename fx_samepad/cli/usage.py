"""The error for a mistake on the command line."""

from pathlib import Path


class UsageError(Exception):
    """A mistake in the command, with a message of one line."""


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
