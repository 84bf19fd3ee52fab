"""Measure the logical size of tensors that are sharded, packed or quantized."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# For these dtypes `numel` is the logical count, and several elements share a byte.
_ELEMENTS_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


class TensorSize(NamedTuple):
    """The logical number of elements of a tensor, and its stored bytes over all ranks."""

    element_count: int
    byte_count: int
    dtype_name: str


def measure_tensor(tensor: Any) -> TensorSize:
    """Return the logical size of ``tensor``."""
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    element_count: int = getattr(tensor, "ds_numel", tensor.numel())  # DeepSpeed leaves an empty placeholder.
    byte_count = math.ceil(element_count * tensor.element_size() / _ELEMENTS_PER_BYTE.get(tensor.dtype, 1))
    if (shape := getattr(getattr(tensor, "quant_state", None), "shape", None)) is not None:  # bitsandbytes
        return TensorSize(math.prod(shape), byte_count, getattr(tensor, "quant_type", dtype_name))
    if dtype_name.endswith("_x2"):
        return TensorSize(2 * element_count, byte_count, dtype_name)
    if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "placements"):  # torchao, quanto
        inner_names = tensor.__tensor_flatten__()[0]
        byte_count = sum(measure_tensor(getattr(tensor, name)).byte_count for name in inner_names)
    return TensorSize(element_count, byte_count, dtype_name)


def get_unsharded_sizes(wrappers: Iterable[nn.Module]) -> dict[int, int]:
    """Return the full element count, by parameter id, of each flat shard of ``FullyShardedDataParallel``."""
    sizes = {}
    for wrapper in wrappers:
        if (flat := getattr(vars(wrapper).get("_handle"), "flat_param", None)) is not None:
            sizes[id(flat)] = sum(flat._numels)
            sizes.update(zip(map(id, flat._params or ()), flat._numels, strict=False))
    return sizes


def has_packed_weights(cls: type) -> bool:
    """Return whether ``cls`` is one of torch's quantized layers, whose weights are not ``Parameter``s."""
    can_unpack = hasattr(cls, "_weight_bias") or callable(getattr(cls, "weight", None))
    return can_unpack and any(base.__module__.startswith("torch.ao.nn.quantized") for base in cls.__mro__)


def iter_packed_weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Iterate over the names and the unpacked weights of a quantized layer."""
    unpacked = module._weight_bias() if hasattr(module, "_weight_bias") else (module.weight(),)
    if isinstance(unpacked, dict):  # A recurrent layer.
        tensors = {**unpacked["weight"], **unpacked["bias"]}
    else:
        tensors = dict(zip(("weight", "bias"), unpacked, strict=False))
    return ((name, tensor.detach()) for name, tensor in tensors.items() if tensor is not None)
