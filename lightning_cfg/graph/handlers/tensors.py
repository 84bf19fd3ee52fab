"""Describe tensors, and recognize the containers that are too large for a document."""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from lightning_cfg.graph.nodes import is_scalar
from lightning_cfg.reflection.module_classes import is_runtime_hook
from lightning_cfg.reflection.stored_names import get_qualified_name
from lightning_cfg.reflection.tensor_spec import GRADIENT_HOOKS, TensorSpec
from lightning_cfg.utils.plain_data import SCALAR_TYPES

#: The child of a tensor node that holds its elements.
INLINE_VALUES = "_values_"

_MAX_INLINE_ELEMENTS = 4096
_MAX_INLINE_ITEMS = 256
_UNSAVABLE_DTYPES = {getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in range(1, 8)}


def is_sharded(tensor: torch.Tensor) -> bool:
    """Return whether ``tensor`` is a ``DTensor``."""
    return get_qualified_name(type(tensor)).endswith(".DTensor")


def find_tensor_blocker(tensor: torch.Tensor) -> str | None:
    """Return the code of the reason why ``tensor`` cannot be stored, or None."""
    if "_fsdp_flattened" in vars(tensor) or "ds_id" in vars(tensor):
        return "flat_shard"
    if tensor.is_nested or tensor.is_mkldnn:
        return "tensor_layout"
    if tensor.dtype in _UNSAVABLE_DTYPES:
        return f"tensor_dtype: {tensor.dtype}"
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if is_dense and tensor.numel() and not tensor.untyped_storage().nbytes():
        return "freed_storage"  # Saving it would make the whole file unreadable.
    if type(tensor) in (torch.Tensor, nn.Parameter) or nn.parameter.is_lazy(tensor) or is_sharded(tensor):
        return None
    return "tensor_subclass"


def get_tensor_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes and gradient hooks of ``tensor``. Those of a subclass are internal to it."""
    if type(tensor) is not nn.Parameter and type(tensor) is not torch.Tensor:
        return {}
    hooks = tensor._backward_hooks
    if hooks and tensor.is_leaf and not all(map(is_runtime_hook, hooks.values())):
        return {**vars(tensor), GRADIENT_HOOKS: hooks}
    return vars(tensor)


def get_tensor_spec(tensor: torch.Tensor) -> TensorSpec:
    """Return the dtype, shape and gradient mode of ``tensor``."""
    if isinstance(tensor, nn.Parameter):
        mode = "trainable" if tensor.requires_grad else "frozen"
    else:
        mode = "requires_grad" if tensor.requires_grad and tensor.is_leaf else ""
    shape = None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
    return TensorSpec(str(tensor.dtype).removeprefix("torch."), shape, mode)


def get_inline_values(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the child that holds the elements of a small dense tensor, or ``{}`` for any other."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    has_values = is_dense and not (nn.parameter.is_lazy(tensor) or is_sharded(tensor))
    return {INLINE_VALUES: tensor.tolist()} if has_values and tensor.numel() <= _MAX_INLINE_ELEMENTS else {}


def is_blob(value: Any) -> bool:
    """Return whether ``value`` is long bytes, or a long container of scalars and of tuples of scalars."""
    if type(value) not in (bytes, dict, list, tuple) or len(value) <= _MAX_INLINE_ITEMS:
        return False
    return type(value) is bytes or (_is_flat(value) and (type(value) is not dict or _is_flat(value.values())))


def _is_flat(items: Collection[Any], allows_tuples: bool = True) -> bool:
    # A vocabulary can have millions of items, so the common cases run no Python code per item.
    types = set(map(type, items))
    if allows_tuples and tuple in types:
        groups = (item if type(item) is tuple else (item,) for item in items)
        return _is_flat(list(itertools.chain.from_iterable(groups)), allows_tuples=False)
    if types == {int}:
        return is_scalar(min(items)) and is_scalar(max(items))
    return types <= SCALAR_TYPES and (int not in types or all(map(is_scalar, items)))
