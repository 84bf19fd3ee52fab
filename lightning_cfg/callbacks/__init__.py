"""The public callbacks, one per module, and their base class."""
