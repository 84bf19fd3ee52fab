"""Replacements for torch's tensor rebuild functions, which return validated placeholders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_cfg.checkpoint.reader.stored_values import (
    StandIn,
    StoredStorage,
    StoredTensor,
    get_item_bits,
    parse_dimensions,
)

_REBUILD_FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
_REBUILD_WRAPPER_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"


def parse_torch_constant(value: Any) -> str:
    """Return the name of a dtype or a quantization scheme, without the prefix ``torch.``."""
    if not (isinstance(value, StandIn) and value.args is None and value.name.startswith("torch.")):
        raise ValueError("a tensor has an invalid dtype")
    return value.name.removeprefix("torch.")


def _make_view(storage: Any, offset: Any, shape: Any, stride: Any, dtype: str | None = None) -> StoredTensor:
    if type(storage) is not StoredStorage or type(offset) is not int or not 0 <= offset < 1 << 63:
        raise ValueError("a tensor has an invalid storage or offset")
    dtype, shape, stride = dtype or storage.dtype, parse_dimensions(shape), parse_dimensions(stride)
    end = offset + 1
    for size, step in zip(shape, stride, strict=True):
        end += (size - 1) * step
    if end * get_item_bits(dtype) > storage.nbytes * 8 and 0 not in shape:
        raise ValueError(f"a tensor of shape {list(shape)} exceeds its storage of {storage.nbytes} bytes")
    return StoredTensor(dtype, shape, stride, offset, storage)


def _set_flags(tensor: StoredTensor, requires_grad: Any, flags: Any) -> StoredTensor:
    tensor.requires_grad = requires_grad is True
    if flags:
        tensor.parts = tuple(flag for flag in ("conj", "neg") if flags.get(flag))
    return tensor


def _rebuild_tensor_v2(
    storage: Any, offset: Any, shape: Any, stride: Any, requires_grad: Any, hooks: Any, flags: Any = None
) -> StoredTensor:
    return _set_flags(_make_view(storage, offset, shape, stride), requires_grad, flags)


def _rebuild_tensor_v3(*args: Any) -> StoredTensor:
    storage, offset, shape, stride, requires_grad, _, dtype, *flags = args
    tensor = _make_view(storage, offset, shape, stride, parse_torch_constant(dtype))
    return _set_flags(tensor, requires_grad, flags[0] if flags else None)


def _rebuild_meta_tensor(dtype: Any, shape: Any, stride: Any, requires_grad: Any) -> StoredTensor:
    tensor = StoredTensor(
        parse_torch_constant(dtype), parse_dimensions(shape), parse_dimensions(stride), kind="meta"
    )
    return _set_flags(tensor, requires_grad, None)


def _rebuild_quantized_tensor(
    storage: Any, offset: Any, shape: Any, stride: Any, quantizer: Any, *_: Any
) -> StoredTensor:
    scheme, *settings = quantizer[:4]
    settings = [value if type(value) in (int, float) else _require_dense(value) for value in settings]
    tensor = _make_view(storage, offset, shape, stride)
    return replace(tensor, kind="quantized", parts=(parse_torch_constant(scheme), *settings))


def _rebuild_sparse_tensor(layout: Any, data: Any) -> StoredTensor:
    name = str.removeprefix(layout.args[0], "torch.")
    tensor_count = 2 if name == "sparse_coo" else 3
    tensors = [_require_dense(tensor) for tensor in data[:tensor_count]]
    parts = (name, data[-1] is True, *tensors)
    return StoredTensor(tensors[-1].dtype, parse_dimensions(data[tensor_count]), kind="sparse", parts=parts)


def _require_dense(value: Any) -> StoredTensor:
    if type(value) is not StoredTensor or value.kind != "dense":
        raise ValueError("a part of a tensor is not a dense tensor")
    return value


def _rebuild_parameter(
    data: StoredTensor, requires_grad: Any, hooks: Any, attributes: Any = None
) -> StoredTensor:
    return replace(data, requires_grad=requires_grad is True, is_parameter=True, attributes=attributes)


def _rebuild_from_type(rebuild: Any, cls: Any, args: Any, attributes: Any) -> Any:
    """Return the placeholder for a tensor that has attributes or is an instance of a subclass."""
    call = StandIn(_REBUILD_FROM_TYPE, (StandIn(rebuild.name), cls, args, attributes))
    if rebuild.name == _REBUILD_WRAPPER_SUBCLASS:
        tensor = StoredTensor(parse_torch_constant(args[1]), parse_dimensions(args[2]))
    elif rebuild.name in TENSOR_REBUILDERS and rebuild.name != _REBUILD_FROM_TYPE:
        tensor = TENSOR_REBUILDERS[rebuild.name](*args)
    else:
        return call
    if cls.name == "torch.Tensor" and rebuild.name != _REBUILD_WRAPPER_SUBCLASS:
        return replace(tensor, attributes=attributes)
    return StoredTensor(tensor.dtype, tensor.shape, kind="subclass", parts=(cls.name, call))


def _rebuild_device_tensor(data: Any, dtype: Any, device: Any, requires_grad: Any) -> StoredTensor:
    return replace(_require_dense(data), requires_grad=requires_grad is True)


TENSOR_REBUILDERS: dict[str, Callable[..., Any]] = {
    _REBUILD_FROM_TYPE: _rebuild_from_type,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _rebuild_device_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _rebuild_meta_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    "torch._utils._rebuild_qtensor": _rebuild_quantized_tensor,
    "torch._utils._rebuild_sparse_tensor": _rebuild_sparse_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor_v3,
}
