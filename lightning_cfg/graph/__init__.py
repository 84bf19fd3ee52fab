"""Serialize objects to plain-data graphs, and build objects from graphs."""
