"""Iterate over the leaves of a nested config."""

from collections.abc import Iterator
from typing import Any

from lightning_cfg.utils.key_paths import KeyPath


def get_child_settings(value: Any) -> dict[Any, Any]:
    """Return the children of ``value`` by key or index. A scalar or a list without dicts has none."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def iter_settings(settings: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each leaf of ``settings``, with ``path`` as the prefix."""
    for key, value in get_child_settings(settings).items():
        if get_child_settings(value):
            yield from iter_settings(value, (*path, key))
        else:
            yield (*path, key), value
