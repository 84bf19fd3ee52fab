"""Encode training state as data that ``torch.load(weights_only=True)`` accepts, without losing a bit."""

import math
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from lightning_cfg.graph.nodes import is_scalar
from lightning_cfg.utils.plain_data import SCALAR_TYPES

MAX_STATE_BYTES = 64 << 20

_TYPE_KEY = "__type__"
_MAX_DEPTH = 32
# A smaller tensor becomes text, because each tensor costs a checkpoint one more archive member.
_MAX_INLINE_BYTES = 8 << 10
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float)}


class UnsupportedStateError(TypeError):
    """A value has no encoding, or is larger than ``MAX_STATE_BYTES``."""


def encode_state(value: Any) -> Any:
    """Return a copy of ``value`` that consists of scalars, lists, dicts and CPU tensors.

    Raises:
        UnsupportedStateError: If ``value`` contains an object of another type, or is too large.
    """
    return _Encoder().encode(value, 0)


def decode_state(data: Any, device: torch.device | None = None) -> Any:
    """Return the value that ``encode_state`` encoded. Tensors that were not on the CPU go to ``device``."""
    if isinstance(data, list):
        return [item if type(item) in SCALAR_TYPES else decode_state(item, device) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE_KEY not in data:
        return {key: decode_state(item, device) for key, item in data.items()}
    type_name, value = data[_TYPE_KEY], decode_state(data["value"], device)
    match type_name:
        case "int":
            return int(value, 16)
        case "bytes":
            return b64decode(value)
        case "tensor":
            tensor = value.clone() if isinstance(value, torch.Tensor) else _make_tensor(*value)
            return tensor if data["is_cpu"] else tensor.to(device)
        case "ndarray" | "generic":
            dtype, shape, content = value
            array = np.frombuffer(bytearray(content), dtype).reshape(shape)
            return array if type_name == "ndarray" else array[()]
        case "deque":
            return deque(value, data["maxlen"])
        case "defaultdict":
            return defaultdict(_DEFAULT_FACTORIES[data["factory"]], value)
    return (_COLLECTIONS | _MAPPINGS)[type_name](dict(value) if type_name in _MAPPINGS else value)


def get_tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the elements of a dense tensor as bytes in row-major order."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def is_dense_tensor(value: Any) -> bool:
    """Return whether ``value`` is an ordinary tensor with data: no parameter, subclass or sparse layout."""
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


class _Encoder:
    def __init__(self) -> None:
        self._byte_count = 0

    def encode(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls is int and not is_scalar(value):  # Restricted `torch.load` rejects such a long integer.
            return _make_tagged("int", self.encode(hex(value), depth))
        if cls in SCALAR_TYPES:
            self._count_bytes(len(value) if cls is str else 8)
            return value
        if depth > _MAX_DEPTH:
            raise UnsupportedStateError(f"it is nested more than {_MAX_DEPTH} levels deep")
        if cls is list:
            return self._encode_items(value, depth)
        if cls is dict and _TYPE_KEY not in value and all(type(key) is str for key in value):
            return {key: self.encode(item, depth + 1) for key, item in value.items()}
        if cls in _COLLECTIONS.values():
            return _make_tagged(cls.__name__, self._encode_items(value, depth))
        if cls is deque:
            return _make_tagged("deque", self._encode_items(value, depth), maxlen=value.maxlen)
        if cls in _MAPPINGS.values():
            return _make_tagged(cls.__name__, self._encode_items(map(list, value.items()), depth))
        if cls is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
            items = self._encode_items(map(list, value.items()), depth)
            return _make_tagged("defaultdict", items, factory=value.default_factory.__name__)
        if cls is bytes:
            self._count_bytes(len(value))
            return _make_tagged("bytes", b64encode(value).decode())
        if is_dense_tensor(value):
            return _make_tagged("tensor", self._encode_tensor(value, depth), is_cpu=value.is_cpu)
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
            self._count_bytes(value.nbytes, is_estimate=True)
            content = self._encode_items([value.dtype.str, list(value.shape), value.tobytes()], depth)
            return _make_tagged("ndarray" if cls is np.ndarray else "generic", content)
        raise UnsupportedStateError(f"it contains an object of type {cls.__name__}")

    def _encode_items(self, items: Any, depth: int) -> list[Any]:
        items = list(items)
        item_types = set(map(type, items))
        if item_types <= {float} or (item_types == {int} and is_scalar(max(map(abs, items)))):
            self._count_bytes(8 * len(items))
            return items  # type: ignore[no-any-return]
        return [self.encode(item, depth + 1) for item in items]

    def _encode_tensor(self, tensor: torch.Tensor, depth: int) -> Any:
        if tensor.nbytes > _MAX_INLINE_BYTES:
            self._count_bytes(tensor.nbytes)
            return tensor.detach().to("cpu", copy=True)
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        return self._encode_items([dtype_name, list(tensor.shape), bytes(get_tensor_bytes(tensor))], depth)

    def _count_bytes(self, byte_count: int, *, is_estimate: bool = False) -> None:
        if self._byte_count + byte_count > MAX_STATE_BYTES:
            raise UnsupportedStateError(f"it is larger than {MAX_STATE_BYTES >> 20} MiB")
        self._byte_count += 0 if is_estimate else byte_count


def _make_tagged(type_name: str, value: Any, **fields: Any) -> dict[str, Any]:
    return {_TYPE_KEY: type_name, "value": value, **fields}


def _make_tensor(dtype_name: str, shape: list[int], content: bytes) -> torch.Tensor:
    dtype = vars(torch)[dtype_name]
    if math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError(f"a {dtype_name} tensor of shape {shape} cannot have {len(content)} bytes")
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape).clone()
