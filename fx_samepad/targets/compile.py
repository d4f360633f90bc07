"""The backend, at the path that the entry point of the first release names."""

from ..integrations.compile import samepad

__all__ = ["samepad"]
