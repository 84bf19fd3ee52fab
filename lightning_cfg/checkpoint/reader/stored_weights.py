"""List the weights of a file and stream their values. Imports torch only for non-contiguous layouts."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage, StoredTensor, get_item_size
from lightning_cfg.errors import CheckpointError
from lightning_cfg.params.wrappers import strip_wrappers

#: Called with the completed amount and the total amount.
type ProgressCallback = Callable[[int, int], object]

CHUNK_ELEMENT_COUNT = 1 << 18  # Small enough to stay in the processor's cache.

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
_SCALAR_FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d", "int32": "<i", "int64": "<q"}


def get_state_dict_entries(contents: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the state dict that ``contents`` holds or is, with wrapper names removed from its keys."""
    candidates = (contents[key] for key in _STATE_DICT_KEYS if isinstance(contents.get(key), Mapping))
    state_dict = next(candidates, contents)
    return {strip_wrappers(name): value for name, value in state_dict.items() if isinstance(name, str)}


def get_stored_weights(contents: Mapping[Any, Any]) -> dict[str, StoredTensor]:
    """Return the entries of the state dict that are tensors."""
    entries = get_state_dict_entries(contents)
    return {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}


def find_aliases(weights: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Map each additional name of a tied weight to its first name."""
    first_names: dict[StoredTensor, str] = {}
    return {
        name: first_names[tensor]
        for name, tensor in weights.items()
        if tensor.kind == "dense" and tensor.numel and first_names.setdefault(tensor, name) != name
    }


def get_value_dtype(tensor: StoredTensor) -> str:
    """Return the dtype of the values that ``iter_value_chunks`` yields."""
    return "float32" if tensor.kind == "quantized" else tensor.dtype


def count_value_bytes(tensor: StoredTensor) -> int:
    """Return the number of bytes that ``iter_value_chunks`` yields."""
    return tensor.numel * get_item_size(get_value_dtype(tensor))


def iter_value_chunks(file: CheckpointFile, name: str, tensor: StoredTensor) -> Iterator[bytearray]:
    """Yield a tensor's values in row-major order, ``CHUNK_ELEMENT_COUNT`` at a time, in a reused buffer.

    Raises:
        CorruptCheckpointError: If the checksum does not match, at the latest instead of the last chunk.
    """
    if tensor.kind == "meta":
        raise CheckpointError(f"{file.name} holds no values for {name}, which was on the meta device.")
    with file.translate_errors():
        storage = _get_contiguous_storage(tensor)
        if storage is None:
            yield from _iter_converted_chunks(file, tensor)
        elif tensor.numel:
            item_size = get_item_size(tensor.dtype)
            if tensor.nbytes == storage.nbytes:
                yield from storage.iter_chunks(CHUNK_ELEMENT_COUNT * item_size)
            else:  # The checksum covers the entire storage.
                file.verify_storage(storage)
                view_range = storage.locate_bytes().get_subrange(tensor.offset * item_size, tensor.nbytes)
                yield from view_range.iter_chunks(CHUNK_ELEMENT_COUNT * item_size)


def read_scalar(file: CheckpointFile, value: Any) -> float | None:
    """Return a float, or the number in a one-element tensor, as Lightning stores a score; else None."""
    if not isinstance(value, StoredTensor) or value.numel != 1:
        return value if type(value) is float else None
    if _get_contiguous_storage(value) is None or value.dtype not in (*_SCALAR_FORMATS, "bfloat16"):
        return None
    (data,) = iter_value_chunks(file, "a scalar", value)
    if value.dtype == "bfloat16":  # The upper half of a float32.
        return float(struct.unpack("<f", b"\0\0" + data)[0])
    return float(struct.unpack(_SCALAR_FORMATS[value.dtype], data)[0])


def _get_contiguous_storage(tensor: StoredTensor) -> StoredStorage | None:
    """Return the storage if it holds the tensor's values in row-major order."""
    if tensor.kind != "dense" or tensor.parts:
        return None
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride, strict=True)):
        if length > 1 and stride != math.prod(tensor.shape[axis + 1 :]):
            return None
    return tensor.storage


def _iter_converted_chunks(file: CheckpointFile, stored: StoredTensor) -> Iterator[bytearray]:
    import torch

    from lightning_cfg.checkpoint.reader.tensors import TensorReader

    tensor = TensorReader(file, mmap=file.is_local).read(stored).detach()
    flat_tensor = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).reshape(-1)
    for start in range(0, len(flat_tensor), CHUNK_ELEMENT_COUNT):
        values = flat_tensor[start : start + CHUNK_ELEMENT_COUNT]
        chunk = bytearray(values.nbytes)
        torch.frombuffer(chunk, dtype=values.dtype).copy_(values)
        yield chunk
