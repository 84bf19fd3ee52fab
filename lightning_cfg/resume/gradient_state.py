"""Store the gradients that wait for an optimizer step."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_cfg.integration.fit_loop import get_batch_count
from lightning_cfg.params.wrappers import strip_wrappers

#: Rank zero gathers the gradients of all ranks, which differ until they are reduced at the optimizer step.
MAX_GATHERED_GRADIENT_BYTES = 4 << 30


def can_store_gradients(trainer: Trainer) -> bool:
    """Return whether a checkpoint can hold every rank's gradients. The result is equal on all ranks."""
    if trainer.strategy.handles_gradient_accumulation:
        return False
    byte_count = sum(
        parameter.numel() * parameter.element_size() * (1 if _is_sharded(parameter) else trainer.world_size)
        for parameter in trainer.lightning_module.parameters()
        if parameter.requires_grad
    )
    return trainer.world_size == 1 or byte_count <= MAX_GATHERED_GRADIENT_BYTES


class GradientTracker:
    """Knows which optimizers have gradients that no step has used."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        #: The total index of the batch of each optimizer's latest step, by ``id``.
        self._step_batches: dict[int, int] = {}
        is_manual = not trainer.lightning_module.automatic_optimization
        optimizers = [item for item in trainer.optimizers if is_manual and isinstance(item, Optimizer)]
        self._handles = [optimizer.register_step_post_hook(self._record_step) for optimizer in optimizers]

    def close(self) -> None:
        """Remove the hooks from the optimizers."""
        for handle in self._handles:
            handle.remove()

    def find_pending_gradients(self, batch_count: int, is_epoch_finished: bool) -> dict[str, torch.Tensor]:
        """Return the unused gradients after ``batch_count`` batches of the epoch, by parameter name."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            is_pending = batch_count % trainer.accumulate_grad_batches and not is_epoch_finished
            optimizers = trainer.optimizers if is_pending else []
        else:
            latest_batch = trainer.fit_loop.total_batch_idx - (get_batch_count(trainer) - batch_count)
            optimizers = [o for o in trainer.optimizers if self._step_batches.get(id(o), -1) < latest_batch]
        ids = {
            id(item)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for item in group["params"]
        }
        return {
            strip_wrappers(name): parameter.grad
            for name, parameter in (trainer.lightning_module.named_parameters() if ids else ())
            if id(parameter) in ids and parameter.grad is not None
        }

    def _record_step(self, optimizer: Optimizer, *args: Any) -> None:
        self._step_batches[id(optimizer)] = self._trainer.fit_loop.total_batch_idx


def copy_gradients(gradients: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return this rank's part of each gradient, on the CPU."""
    return {
        name: (gradient.to_local() if _is_sharded(gradient) else gradient).detach().to("cpu", copy=True)
        for name, gradient in gradients.items()
    }


def restore_gradients(model: torch.nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    """Set the gradient of each parameter that is still trainable and has its saved shape."""
    for name, parameter in model.named_parameters() if gradients else ():
        saved = gradients.get(strip_wrappers(name))
        if saved is None or not parameter.requires_grad:
            continue
        gradient: Any = torch.zeros_like(parameter)
        local_gradient = gradient.to_local() if _is_sharded(gradient) else gradient
        if local_gradient.shape == saved.shape:
            parameter.grad = saved.to(gradient.device) if saved.is_sparse else gradient
            local_gradient.copy_(saved.to_dense())


def _is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")
