"""Rebuild a model from a checkpoint, or load a checkpoint's weights into a model."""
