"""Serialize a model for a file: without training data and without secrets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_cfg.graph.nodes import get_distinct_nodes
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.serializer import SerializedGraph, serialize
from lightning_cfg.reflection.blobs import is_large_blob
from lightning_cfg.reflection.bytecode import find_init_attributes
from lightning_cfg.snapshot.blob_cache import BlobCache
from lightning_cfg.utils.garbage_collection import defer_garbage_collection


@defer_garbage_collection()
def serialize_model(
    model: nn.Module,
    redactor: Redactor,
    substitutes: Mapping[int, Any] | None = None,
    modes: Mapping[int, bool] | None = None,
    blob_cache: BlobCache | None = None,
) -> SerializedGraph:
    """Return the redacted graph of ``model``.

    Args:
        model: The model.
        redactor: Collects the model's secrets, and removes all that it knows.
        substitutes: As for ``serialize``.
        modes: As for ``serialize``.
        blob_cache: Encodes the large values. Without it they are discarded, which suffices for a comparison.
    """
    serialized = serialize(model, external=True, weights=True, substitutes=substitutes, modes=modes)
    graph = serialized.graph
    redactor.collect_graph_secrets(graph.root)
    if blob_cache is None:
        large_paths = [path for path, value in serialized.data.items() if is_large_blob(value)]
        serialized.data.update(dict.fromkeys(large_paths, torch.empty(0)))
    (blob_cache or BlobCache()).redact_and_encode(serialized, redactor)
    class_names = sorted({node.head for node in get_distinct_nodes(graph.root) if node.kind == "module"})
    graph.initialised = {name: find_init_attributes(serialized.symbols[name]) for name in class_names}
    return serialized
