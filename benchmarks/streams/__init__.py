"""Steps of `fx_samepad.stream`, beside the other ways to stream a model, and in each runtime."""
