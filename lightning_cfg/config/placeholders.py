"""Resolve the placeholders of any mapping."""

from collections.abc import Mapping
from typing import Any

from lightning_cfg.config.conversion import convert_to_nodes
from lightning_cfg.config.nodes import to_plain
from lightning_cfg.config.resolver import Resolver, Unresolved


def resolve_placeholders(cfg: Mapping[Any, Any], *, unresolved: Unresolved = "error") -> dict[Any, Any]:
    """Replace every ``${...}`` in a mapping, as the last step of ``load_yaml`` does.

    Args:
        cfg: The mapping, which is not modified.
        unresolved: ``"keep"`` leaves a placeholder that has no value as written.

    Returns:
        A resolved copy, made of dicts and lists.

    Raises:
        ConfigError: If a placeholder is malformed, has no value or is part of a cycle.

    Example:
        >>> resolve_placeholders({"name": "base", "dir": "runs/${name}"})["dir"]
        'runs/base'
    """
    root = Resolver(convert_to_nodes(cfg), unresolved).resolve_all(add_corpus=False)
    values: dict[Any, Any] = to_plain(root)
    return values
