"""Detect an interactive interpreter."""

import sys


def is_interactive_session() -> bool:
    """Return whether the program runs in a notebook or a REPL, by the same test as Lightning's."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
