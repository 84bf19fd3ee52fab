"""Checkpoint files and run directories: schema, reading, writing, verification and comparison."""
