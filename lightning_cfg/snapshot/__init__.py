"""Record a run: its config, environment, recipe and model graph."""
