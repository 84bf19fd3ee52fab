"""Encode large blobs as byte tensors.

``torch.save`` writes a tensor without a copy, whereas it pickles a container item by item, and
``torch.load(weights_only=True)`` reads those items in pure Python.
"""

import json
import warnings
from typing import Any

import torch

from lightning_cfg.errors import GraphError

#: The size from which text, bytes and arrays are stored as byte tensors.
LARGE_BLOB_BYTES = 1 << 20
#: The type name in the head of a blob whose value is the byte tensor itself.
BUFFER_TYPE = "buffer"

_LARGE_BLOB_ITEMS = 1 << 14


def is_large_blob(value: Any) -> bool:
    """Return whether the value of a blob node is stored in the form of ``encode_blob``."""
    if type(value) in (str, bytes):
        return len(value) >= LARGE_BLOB_BYTES
    return type(value) in (dict, list, tuple) and len(value) >= _LARGE_BLOB_ITEMS


def wrap_buffer(buffer: Any) -> torch.Tensor:
    """Return a byte tensor that shares the memory of ``buffer``, which may be read-only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=torch.uint8)


def encode_blob(value: Any) -> torch.Tensor:
    """Encode text, bytes, or a container of scalars and of tuples of scalars."""
    if type(value) in (dict, list, tuple):
        items = [list(value), list(value.values())] if type(value) is dict else value
        value = json.dumps(items, separators=(",", ":"))
    return wrap_buffer(value.encode(errors="surrogatepass") if type(value) is str else value)


def decode_blob(head: str, data: Any) -> Any:
    """Return the value of the blob node with ``head``, given its stored ``data`` in either form."""
    type_name = head.partition("[")[0]
    is_encoded = type_name in (BUFFER_TYPE, "bytes", "dict", "list", "str", "tuple")
    if not (is_encoded and isinstance(data, torch.Tensor)):
        return data
    if data.dtype is not torch.uint8 or data.stride() != (1,):
        raise GraphError(f"Expected a contiguous uint8 vector, got {data.dtype}{list(data.shape)}.")
    if type_name == BUFFER_TYPE:
        return data.cpu()
    content = data.cpu().numpy().data
    if type_name == "bytes":
        return bytes(content)
    text = str(content, "utf-8", "surrogatepass")
    if type_name == "str":
        return text
    items = json.loads(text)
    if type_name == "dict":
        return dict(zip(*map(_restore_tuples, items), strict=True))
    return _restore_tuples(items) if type_name == "list" else tuple(_restore_tuples(items))


def _restore_tuples(items: list[Any]) -> list[Any]:
    if list not in set(map(type, items)):
        return items
    return [tuple(item) if type(item) is list else item for item in items]
