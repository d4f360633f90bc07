"""From a model to the program that one runtime wants. Start at `driver`, then read `stages`."""
