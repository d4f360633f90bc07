"""Integer geometry, proof and planning. Nothing here imports torch."""
