"""Kept for stored models of format 1, which name `wrappers.rebuild.revive`."""
