"""Read checkpoints without importing or calling anything that they name."""
