"""Running parts of a graph in a mirror, where SAME padding is torch's own. Start at `run`."""
