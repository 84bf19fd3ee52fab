"""Build the NumPy scalars and arrays of a pickle from their bytes, without calling anything that it names."""

import re
from typing import Any

import numpy as np

from lightning_cfg.checkpoint.reader.stored_values import StandIn, parse_dimensions

_SCALAR_NAMES = ("numpy._core.multiarray.scalar", "numpy.core.multiarray.scalar")
_ARRAY_NAMES = ("numpy._core.multiarray._reconstruct", "numpy.core.multiarray._reconstruct")
# Booleans, numbers and fixed-width strings. Object and structured dtypes can hold pointers.
_DTYPE_PATTERN = re.compile(r"[<>|=][biufcSU][1-9][0-9]{0,8}")


def build_numpy_value(placeholder: StandIn) -> np.ndarray[Any, Any] | np.generic | np.dtype[Any] | None:
    """Return the scalar, exact ``ndarray`` or dtype that ``placeholder`` describes, or else None."""
    match placeholder:
        case StandIn(
            name="numpy.dtype", args=(str(code), *_), state=(3, str(byte_order), None, None, None, *_)
        ):
            return np.dtype(byte_order + code) if _DTYPE_PATTERN.fullmatch(byte_order + code) else None
        case StandIn(args=(StandIn() as dtype, bytes(data))) if placeholder.name in _SCALAR_NAMES:
            array = _build_array(dtype, (), data, is_fortran=False)
            return None if array is None else array[()]
        case StandIn(
            args=(StandIn(name="numpy.ndarray"), *_),
            state=(1, shape, StandIn() as dtype, is_fortran, bytes(data)),
        ) if placeholder.name in _ARRAY_NAMES:
            return _build_array(dtype, parse_dimensions(shape), data, is_fortran=bool(is_fortran))
    return None


def _build_array(
    dtype_placeholder: StandIn, shape: tuple[int, ...], data: bytes, *, is_fortran: bool
) -> np.ndarray[Any, Any] | None:
    dtype = build_numpy_value(dtype_placeholder)
    if not isinstance(dtype, np.dtype):
        return None
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy(order="K")
