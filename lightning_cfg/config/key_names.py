"""Distinguish a misspelled setting from a key that belongs to the user."""

import functools
import re
from collections.abc import Collection

_LONG_KEY_LENGTH = 12


def is_user_key(key: str) -> bool:
    """Return whether the prefix of ``key`` marks it as a note, or as read by the user's code."""
    return key.startswith(("_", "x-"))


def find_misspelled_key(key: str, known_keys: Collection[str]) -> str | None:
    """Return the known key that ``key`` is a typing error of, or None.

    Case and separators are ignored. One edit is a typing error, and so are two edits in a long key.
    """
    letters = _normalize_key(key)
    for edit_limit in (0, 1, 2):
        for known_key in known_keys:
            known_letters = _normalize_key(known_key)
            is_allowed = edit_limit < 2 or len(known_letters) >= _LONG_KEY_LENGTH
            if is_allowed and _is_within_edits(letters, known_letters, edit_limit):
                return known_key
    return None


def _normalize_key(key: str) -> str:
    return re.sub(r"[-_\s]", "", key.lower())


@functools.lru_cache(maxsize=4096)
def _is_within_edits(first: str, second: str, limit: int) -> bool:
    """Return whether ``limit`` insertions, deletions, substitutions or transpositions make them equal."""
    if first == second:
        return True
    if limit == 0 or abs(len(first) - len(second)) > limit:
        return False
    while first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[:2][::-1]:
        remainders.append((first[2:], second[2:]))
    return any(_is_within_edits(*pair, limit - 1) for pair in remainders)
