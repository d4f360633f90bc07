"""The path under which stored models of format 1 name `migration.revive`."""

from ..migration import revive

__all__ = ["revive"]
