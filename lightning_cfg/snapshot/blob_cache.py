"""Redact and encode each large value of a model once, instead of at every save."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.serializer import SerializedGraph
from lightning_cfg.reflection.blobs import encode_blob, is_large_blob


class BlobCache:
    """Holds the encoded form of each large value, and the items from which it was encoded."""

    def __init__(self) -> None:
        self._entries: dict[NodePath, tuple[type, Any, torch.Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BlobCache, ()

    def redact_and_encode(self, serialized: SerializedGraph, redactor: Redactor) -> None:
        """Redact ``serialized`` in place, and replace each large value in its data with a byte tensor."""
        data = serialized.data
        values = {path: value for path, value in data.items() if is_large_blob(value)}
        # Values of one type and length share a node, which the redactor changes for all of them or for none.
        stale_heads = {
            (type(value), len(value)) for path, value in values.items() if self._is_stale(path, value)
        }
        self._entries = {
            path: self._entries[path]
            for path, value in values.items()
            if (type(value), len(value)) not in stale_heads
        }
        data.update({path: encoded for path, (_, _, encoded) in self._entries.items()})
        serialized.graph.root = redactor.redact_graph(serialized.graph.root, data)
        for path, value in list(data.items()):
            if is_large_blob(value):
                data[path] = encoded = encode_blob(value)
                items = value if type(value) in (str, bytes) else tuple(_iter_items(value))
                self._entries[path] = (type(value), items, encoded)

    def _is_stale(self, path: NodePath, value: Any) -> bool:
        if path not in self._entries:
            return True
        cls, items, _ = self._entries[path]
        item_count = len(value) * (2 if cls is dict else 1)
        if len(items) != item_count or cls is not type(value):
            return True
        # The items are immutable. Identity, unlike equality, distinguishes 1 from 1.0.
        return items != value if cls in (str, bytes) else any(map(operator.is_not, items, _iter_items(value)))


def _iter_items(value: Any) -> Iterable[Any]:
    return itertools.chain(value, value.values() if type(value) is dict else ())
