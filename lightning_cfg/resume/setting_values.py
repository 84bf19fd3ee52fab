"""Summarize settings as small plain data that two fits can compare. Imports no torch."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_cfg.utils.plain_data import SCALAR_TYPES, to_plain_data

_MAX_ITEMS = 256
_MAX_DEPTH = 12
_MAX_ARRAY_BYTES = 1 << 20


def summarize_value(value: Any) -> Any:
    """Convert ``value`` to plain data. An object is reduced to its type, and an array to a checksum."""
    return to_plain_data(value, _summarize_object, preprocess=_limit_container)


def _limit_container(value: Any, depth: int) -> Any:
    if not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes | bytearray | range):
        return value
    if depth >= _MAX_DEPTH:
        return _format_type(value)
    if len(value) <= _MAX_ITEMS:
        return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else list(value)
    if isinstance(value, list | tuple) and SCALAR_TYPES.issuperset(map(type, value)):
        return _format_checksum(value, value)
    return _format_type(value)


def _summarize_object(value: Any) -> Any:
    if isinstance(value, str):
        return "".join(value)
    is_array = type(value).__module__ in ("numpy", "torch")
    if not is_array or getattr(value, "nbytes", math.inf) > _MAX_ARRAY_BYTES:
        return _format_type(value)
    items = None if getattr(value, "is_meta", False) else value.tolist()
    return items if type(items) in SCALAR_TYPES else _format_checksum(value, items)


def _format_type(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _format_checksum(value: Any, items: Any) -> str:
    return f"<{type(value).__name__} #{zlib.crc32(ascii(items).encode()):08x}>"
