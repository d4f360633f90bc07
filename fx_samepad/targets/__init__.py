"""Kept for installations whose entry point names `targets.compile`."""
