"""What each consumer of a converted model needs."""
