"""Reject valid YAML that is almost certainly a typing error."""

import re
import unicodedata

from lightning_cfg.config.nodes import Node
from lightning_cfg.errors import ConfigError

# Characters that are displayed like a space, or not at all, but that YAML treats as letters.
_FALSE_SPACE = "[\xa0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# The positions in an unquoted scalar at which a real space would have been syntax.
_FALSE_SPACE_AS_SYNTAX = re.compile(
    rf"^-?({_FALSE_SPACE})|({_FALSE_SPACE})(?:$|#)|:({_FALSE_SPACE})"
    rf"|^[0-9]++({_FALSE_SPACE})(?:[0-9]|{_FALSE_SPACE})*+$"
)
_UNSPACED_ENTRY = re.compile(r"[A-Za-z_][\w.-]*+:[^\s/\\:]")


def find_false_space(text: str) -> str | None:
    """Return a character of the unquoted scalar ``text`` that was meant as a space, or None."""
    match = None if text.isascii() else _FALSE_SPACE_AS_SYNTAX.search(text)
    return match[match.lastindex or 0] if match else None


def check_spaces(text: str, location: str) -> None:
    """Raise ``ConfigError`` if the unquoted scalar ``text`` has a no-break space instead of a space."""
    if character := find_false_space(text):
        raise ConfigError(
            f"{location}: found a {unicodedata.name(character).lower()} (U+{ord(character):04X}), which YAML "
            "reads as part of a key or value. Replace it with a plain space, or quote the string."
        )


def check_separators(items: list[Node], *, is_flow_style: bool) -> None:
    """Raise ``ConfigError`` for an entry such as ``lr:0.001``, which YAML reads as one string.

    Args:
        items: The keys and values of one mapping, alternating.
        is_flow_style: Whether the mapping is written in braces, where a key needs no colon.
    """
    for key, value in zip(items[::2], items[1::2], strict=True):
        is_key_only = (
            is_flow_style and value.spelling == "" and key.spelling and re.search("[:=]", key.spelling)
        )
        is_nested = value.line != key.line and value.spelling and _UNSPACED_ENTRY.match(value.spelling)
        if is_key_only or (is_nested and not value.is_aliased):
            raise ConfigError(
                f"{(key if is_key_only else value).origin}: expected a colon and a space between a key and "
                "its value, as in `lr: 0.001`. Add the space, or quote the text if it is one string."
            )
