"""Recognize the keys of a config that a run recorded, whose placeholders are already resolved.

A key that only placeholders referred to has no visible use in such a file, yet it is not a misspelling.
"""

import json
import os
import re
from collections.abc import Iterable

from lightning_cfg.config.nodes import Node

_HEADER_PREFIX = "# Placeholders are resolved. Recorded keys: "
_HEADER = re.compile(rb"^%b(.*)" % re.escape(_HEADER_PREFIX).encode(), re.MULTILINE)


def is_snapshot_file(name: str) -> bool:
    """Return whether ``name`` is the config file of a snapshot directory."""
    return os.path.basename(name) == "resolved.yaml"


def format_recorded_header(keys: Iterable[object]) -> str:
    """Return the comment line that marks the top-level ``keys`` of an exported config as recorded."""
    return f"{_HEADER_PREFIX}{json.dumps(list(map(str, keys)))}\n"


def mark_recorded_keys(layer: Node, content: bytes) -> Node:
    """Set ``is_recorded`` on the recorded top-level values of ``layer``, parsed from ``content``."""
    is_snapshot = is_snapshot_file(layer.source)
    header = _HEADER.search(content) if _HEADER_PREFIX.encode() in content else None
    if is_snapshot or header:
        quoted_keys = set(re.findall(rb'"(?:[^"\\]|\\.)*+"', header[1] if header else b""))
        for key, node in layer.value.items():
            node.is_recorded = is_snapshot or json.dumps(str(key)).encode() in quoted_keys
    return layer
