"""Find parameters with NaN or infinite values."""

from collections import defaultdict

import torch
from torch import Tensor, nn


def count_nonfinite_values(model: nn.Module) -> dict[str, int]:
    """Return the number of non-finite values of each parameter that has any, in this rank's shard."""
    tensors_by_type: defaultdict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter) and _supports_sum(tensor := _get_local_tensor(parameter)):
            tensors_by_type[tensor.device, tensor.dtype][name] = tensor
    counts = {}
    for tensors in tensors_by_type.values():
        # A sum allocates nothing, and is finite only if every value is. It can also overflow.
        are_finite = torch.stack([tensor.sum() for tensor in tensors.values()]).isfinite().tolist()
        for (name, tensor), is_finite in zip(tensors.items(), are_finite, strict=True):
            if not is_finite and (count := tensor.numel() - int(tensor.isfinite().count_nonzero())):
                counts[name] = count
    return counts


def _get_local_tensor(parameter: Tensor) -> Tensor:
    tensor = parameter.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _supports_sum(tensor: Tensor) -> bool:
    """Return False for integer, quantized, sparse and meta tensors."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and tensor.itemsize > 1 and (tensor.is_floating_point() or tensor.is_complex())
