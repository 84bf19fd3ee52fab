"""Convert nested values to scalars, lists and dicts."""

import enum
import os
from collections.abc import Callable, Mapping
from typing import Any

SCALAR_TYPES = frozenset({type(None), bool, int, float, str})


def to_plain_data(
    value: Any,
    convert_object: Callable[[Any], Any] = str,
    *,
    convert_key: Callable[[Any], Any] = str,
    preprocess: Callable[[Any, int], Any] | None = None,
) -> Any:
    """Convert ``value`` to plain data.

    A mapping becomes a dict, a tuple a list, a path its string and an enum member its name.

    Args:
        value: The value to convert.
        convert_object: Returns plain data for an item of any other type.
        convert_key: Returns the key to use for a mapping key that is not a scalar.
        preprocess: Called with each item and its depth before the conversion, and returns the item to
            convert. It enforces the caller's limits, by raising or by returning a replacement.
    """

    def convert_item(item: Any, depth: int) -> Any:
        if preprocess is not None:
            item = preprocess(item, depth)
        if type(item) in SCALAR_TYPES:
            return item
        if isinstance(item, Mapping):
            return {
                key if type(key) in SCALAR_TYPES else convert_key(key): convert_item(member, depth + 1)
                for key, member in item.items()
            }
        if type(item) in (list, tuple):
            return [convert_item(member, depth + 1) for member in item]
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, enum.Enum):
            return item.name
        return convert_object(item)

    return convert_item(value, 0)
