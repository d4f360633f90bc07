"""Merging the runs of all paths into one graph. Start at `graphs`.

bounds       leaves out short inputs, where the paths do not merge with them
graphs       the merge itself, which turns pads that differ between paths into tables
size_checks  turns the paths that raise into assertions
"""
