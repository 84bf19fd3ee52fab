"""Describe, compare and export stored runs."""
