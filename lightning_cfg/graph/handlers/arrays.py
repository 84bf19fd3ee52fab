"""Serialize NumPy arrays, scalars and dtypes. NumPy is imported whenever one of them exists."""

import io
import sys
from typing import Any

from lightning_cfg import make
from lightning_cfg.reflection.blobs import LARGE_BLOB_BYTES, wrap_buffer
from lightning_cfg.reflection.handler_results import Buffer, Call, Symbol
from lightning_cfg.reflection.registry import Handler

_MAX_LISTED_SIZE = 64


def serialize_array(array: Any) -> Call:
    """Store a small array as a list, and any other as the bytes of an ``.npy`` file."""
    numpy = sys.modules["numpy"]
    if array.dtype.kind == "O":
        return Call(make.object_array, (list(array.flat), list(array.shape)))
    if _is_listable(array.dtype) and 0 < array.size <= _MAX_LISTED_SIZE:
        return Call(numpy.array, (array.tolist(),), {"dtype": str(array.dtype)})
    stream = io.BytesIO()
    numpy.save(stream, array, allow_pickle=False)
    return Call(make.array_from_npy, (stream.getvalue(),))


def is_large_array(value: Any) -> bool:
    """Return whether ``serialize_large_array`` accepts ``value``."""
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and value.nbytes >= LARGE_BLOB_BYTES and not value.dtype.hasobject


def serialize_large_array(array: Any) -> Call:
    """Store the memory of ``array`` as a blob. Only a non-contiguous array is copied."""
    order = "F" if array.flags.fnc else "C"
    buffer = Buffer(wrap_buffer(array.ravel(order).view("uint8")))
    description = sys.modules["numpy"].lib.format.dtype_to_descr(array.dtype)
    return Call(make.array_from_buffer, (buffer, description, list(array.shape), order))


def _is_listable(dtype: Any) -> bool:
    return dtype.kind in "biuU" or dtype.name in ("float16", "float32", "float64")


def _serialize_scalar(scalar: Any) -> Call:
    if _is_listable(scalar.dtype):
        return Call(type(scalar), (scalar.item(),))
    return Call(make.array_item, (sys.modules["numpy"].asarray(scalar),))


def _serialize_dtype(dtype: Any) -> Call:
    return Call(sys.modules["numpy"].dtype, (dtype.descr if dtype.names else str(dtype),))


HANDLERS: dict[str, Handler] = {
    "numpy.dtype": _serialize_dtype,
    "numpy.generic": _serialize_scalar,
    "numpy.ufunc": Symbol,
}
