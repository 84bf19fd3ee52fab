"""Validate callback arguments and config sections."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from lightning_cfg.errors import ConfigError, format_suggestions

_MISSPELLING_SIMILARITY = 0.8


def check_known_keys(keys: Iterable[object], known_keys: Sequence[str], location: str) -> None:
    """Raise ``ConfigError`` for a key that is not in ``known_keys``. ``location`` names the mapping."""
    for key in keys:
        if key not in known_keys:
            hint = format_suggestions(str(key), known_keys) or f" Expected one of {', '.join(known_keys)}."
            raise ConfigError(f"{location} has the unknown key {key!r}.{hint}")


def check_misspelled_keys(keys: Iterable[object], known_keys: Sequence[str], location: str) -> None:
    """Like ``check_known_keys``, but accept an unknown key unless it closely resembles a known one."""
    similar_keys = [
        key for key in keys if get_close_matches(str(key), known_keys, cutoff=_MISSPELLING_SIMILARITY)
    ]
    check_known_keys(similar_keys, known_keys, location)


def check_bool(value: object, location: str) -> bool:
    """Return ``value`` if it is a bool, or raise ``ConfigError``. ``location`` names the parameter."""
    if not isinstance(value, bool):
        raise ConfigError(f"{location} must be true or false, got {value!r}.")
    return value
