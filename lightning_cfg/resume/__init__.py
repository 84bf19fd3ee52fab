"""Compare a resumed fit with the saved one, and restore the complete training state."""
