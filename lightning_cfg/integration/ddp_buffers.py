"""Read and restore a rank's buffers while ``DistributedDataParallel`` has suspended their broadcast.

It skips the broadcast in the forward pass that follows an accumulating step or a validation. A new wrapper
would not, and would replace each rank's own buffers one step early.
"""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

#: Larger buffers, typically constant masks and tables, would be stored once for each rank.
MAX_BUFFER_BYTES = 64 << 10


def get_unsynchronized_buffers(trainer: Trainer) -> dict[str, torch.Tensor] | None:
    """Return the buffers that a checkpoint lacks for this rank, or None if the next step broadcasts them."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, DistributedDataParallel) or wrapper.require_forward_param_sync:
        return None
    return {
        name: buffer
        for name, buffer in (() if trainer.is_global_zero else trainer.lightning_module.named_buffers())
        if type(buffer) is torch.Tensor and not buffer.is_sparse and buffer.nbytes <= MAX_BUFFER_BYTES
    }


def restore_unsynchronized_buffers(trainer: Trainer, buffers: Mapping[str, torch.Tensor] | None) -> None:
    """Restore the result of ``get_unsynchronized_buffers``. Call this on all ranks or on none."""
    wrapper = trainer.strategy.model
    if buffers is None or not isinstance(wrapper, DistributedDataParallel):
        return
    wrapper.require_forward_param_sync = False
    for name, buffer in trainer.lightning_module.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.detach().copy_(buffers[name])
