"""Read a safetensors file: a JSON header, then the bytes of each tensor. The format has no checksums."""

import json
import math
from typing import Any

from lightning_cfg.checkpoint.reader.byte_source import (
    ByteRange,
    CorruptionError,
    UnsupportedContentError,
    translate_parser_errors,
)
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage, StoredTensor, parse_dimensions

MAX_HEADER_BYTES = 100_000_000  # The limit in the format's specification.
_LENGTH_FIELD_BYTES = 8

SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@translate_parser_errors()
def read_safetensors(byte_range: ByteRange) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file by name, without reading their values."""
    header_size = int.from_bytes(byte_range.get_subrange(0, _LENGTH_FIELD_BYTES).read(), "little")
    if header_size > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_size:,} bytes, expected at most {MAX_HEADER_BYTES:,}")
    header = json.loads(byte_range.get_subrange(_LENGTH_FIELD_BYTES, header_size).read())
    header.pop("__metadata__", None)
    data_offset = _LENGTH_FIELD_BYTES + header_size
    buffer = _DataBuffer(byte_range.get_subrange(data_offset, byte_range.size - data_offset))
    tensors = {name: buffer.add_tensor(name, entry) for name, entry in header.items()}
    if sum(tensor.nbytes for tensor in tensors.values()) > byte_range.size - data_offset:
        raise ValueError("its tensors overlap")
    return tensors


class _DataBuffer:
    """The ``StorageContainer`` for the bytes after the header."""

    def __init__(self, byte_range: ByteRange) -> None:
        self._range = byte_range
        self._tensor_ranges: dict[str, ByteRange] = {}

    def add_tensor(self, name: str, entry: dict[str, Any]) -> StoredTensor:
        dtype, shape = _parse_type(name, entry)
        start, end = parse_dimensions(entry["data_offsets"])
        if end > self._range.size:
            raise CorruptionError(f"it is truncated: the tensor {name!r} lies past its end")
        self._tensor_ranges[name] = self._range.get_subrange(start, end - start)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensor = StoredTensor(dtype, shape, stride, 0, StoredStorage(name, dtype, end - start, self))
        if tensor.nbytes != end - start:
            raise ValueError(f"{name!r} has {end - start} bytes, which does not fit its shape {list(shape)}")
        return tensor

    def locate_member(self, name: str) -> ByteRange:
        return self._tensor_ranges[name]

    def describe_member(self, name: str) -> str:
        return repr(name)


def _parse_type(name: str, entry: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    """Return the torch dtype and the torch shape of a header entry."""
    if entry["dtype"] not in SAFETENSORS_DTYPES:
        raise UnsupportedContentError(
            f"{name!r} has the unsupported dtype {entry['dtype']!r}. Save it with a dtype that torch has."
        )
    shape = parse_dimensions(entry["shape"])
    if entry["dtype"] == "F4":  # safetensors counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise UnsupportedContentError(
                f"{name!r} has the dtype F4 and the shape {list(shape)}, but torch requires an even last "
                "dimension. Pad the tensor before saving it."
            )
        shape = (*shape[:-1], shape[-1] // 2)
    return SAFETENSORS_DTYPES[entry["dtype"]], shape
