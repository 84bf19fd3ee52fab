"""Serialize each family of types. Optional libraries are recognized by name, and never imported."""
