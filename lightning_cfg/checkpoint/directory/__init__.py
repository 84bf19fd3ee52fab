"""Checkpoint directories: their contents, their owner, locking and archiving."""
