"""Compute the distance between two tensors from their bytes. Imports torch only for dtypes NumPy lacks."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FLOAT4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_MIN_FLOAT32_SQUARED_NORM = 1e-24  # Below this, squares that underflow could affect the sum.


class _ChunkDistance(NamedTuple):
    change_norm: float
    old_norm: float
    largest_change: float


def compute_distance(
    chunk_pairs: Iterable[tuple[bytearray, ...]], old_dtype: str, new_dtype: str
) -> tuple[float, float]:
    """Return ``norm(new - old) / norm(old)`` and ``max(abs(new - old))`` over pairs of old and new chunks."""
    change_norm = old_norm = largest_change = 0.0
    with np.errstate(all="ignore"):
        for old_chunk, new_chunk in chunk_pairs:
            old, new = _decode_values(old_chunk, old_dtype), _decode_values(new_chunk, new_dtype)
            chunk = _compare_in_float32(old, new) or _compare_in_float64(old, new)
            change_norm = math.hypot(change_norm, chunk.change_norm)
            old_norm = math.hypot(old_norm, chunk.old_norm)
            if math.isnan(chunk.largest_change) or chunk.largest_change > largest_change:
                largest_change = chunk.largest_change
    return change_norm / old_norm if old_norm else change_norm * math.inf, largest_change


def _decode_values(chunk: bytearray, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # The upper half of a float32.
        return np.left_shift(np.frombuffer(chunk, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype == "float16":
        return np.frombuffer(chunk, dtype).astype(np.float32)
    if dtype == "float4_e2m1fn_x2":  # torch cannot convert this dtype.
        pairs = np.frombuffer(chunk, np.uint8)
        return _FLOAT4_VALUES[np.concatenate([pairs & 15, pairs >> 4])]
    if dtype in np.sctypeDict:
        return np.frombuffer(chunk, dtype)
    import torch

    values = torch.frombuffer(chunk, dtype=vars(torch)[dtype])
    return values.to(torch.complex64 if values.is_complex() else torch.float32).numpy()


def _compare_in_float32(old: NDArray[Any], new: NDArray[Any]) -> _ChunkDistance | None:
    """Compare in float32, which is several times faster. Return None if its range is insufficient."""
    if not old.dtype == new.dtype == np.float32:
        return None
    change = new - old
    squared_norms = _sum_squares(change), _sum_squares(old)
    if not all(_MIN_FLOAT32_SQUARED_NORM < value < math.inf for value in squared_norms):
        return None
    change_norm, old_norm = map(math.sqrt, squared_norms)
    return _ChunkDistance(change_norm, old_norm, float(max(change.max(), -change.min())))


def _compare_in_float64(old: NDArray[Any], new: NDArray[Any]) -> _ChunkDistance:
    wide_dtype = np.result_type(old, new, np.float64)
    if old.dtype == new.dtype and old.dtype.kind in "iu":  # float64 cannot distinguish large integers.
        change = (np.maximum(old, new) - np.minimum(old, new)).view(f"u{old.itemsize}").astype(wide_dtype)
    else:
        change = np.abs(np.subtract(new, old, dtype=wide_dtype))
    magnitudes = np.abs(old.astype(wide_dtype))
    if not (is_finite := np.isfinite(magnitudes)).all():
        change[(old == new) | (np.isnan(old) & np.isnan(new))] = 0  # Such as the -inf of an attention mask.
        magnitudes = magnitudes[is_finite]
    return _ChunkDistance(
        math.sqrt(_sum_squares(change)), math.sqrt(_sum_squares(magnitudes)), float(change.max())
    )


def _sum_squares(values: NDArray[Any]) -> float:
    """Sum the squares without BLAS, whose threads would synchronize after every small chunk."""
    return float(np.einsum("i,i", values, values))
