"""Adapt Lightning's strategies and precision plugins to a change of the trainable parameters."""

from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.load import _METADATA_FILENAME
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from lightning.pytorch.strategies.xla import XLAStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.parallel_wrappers import list_distributed_modules, refresh_fsdp2_dtypes


def exposes_gradients(strategy: Strategy) -> bool:
    """Return whether ``parameter.grad`` is set. DeepSpeed keeps gradients in its own flat buffers."""
    return not is_lightning_instance(strategy, DeepSpeedStrategy)


def find_unfreeze_blocker(strategy: Strategy) -> str | None:
    """Describe the setting under which an unfrozen parameter would not train correctly, if there is one."""
    is_supported = is_lightning_instance(strategy, SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy)
    if not is_supported or is_lightning_instance(strategy, DeepSpeedStrategy, XLAStrategy):
        return f"strategy={type(strategy).__name__}"
    if is_lightning_instance(strategy, DDPStrategy):
        # These keep state per bucket or per parameter, which rebuilding DDP would discard.
        if type(strategy._ddp_comm_state).__name__ in ("PowerSGDState", "PostLocalSGDState"):
            return f"DDPStrategy(ddp_comm_state={type(strategy._ddp_comm_state).__name__})"
        for option in ("mixed_precision", "delay_all_reduce_named_params"):
            if strategy._ddp_kwargs.get(option):
                return f"DDPStrategy({option}=...)"
    for cls in set(map(type, list_distributed_modules(strategy.lightning_module))):
        is_replicated = any(base.__module__.endswith("_composable.replicate") for base in cls.__mro__)
        if is_replicated or issubclass(cls, DistributedDataParallel):
            return "a DDP wrapper that the model applies itself"
    return None


def update_trainable_parameters(strategy: Strategy) -> None:
    """Update DDP or FSDP2 after ``requires_grad`` has changed on the wrapped model. Call on every rank."""
    old_wrapper = strategy.model
    if is_lightning_instance(strategy, DDPStrategy) and isinstance(old_wrapper, DistributedDataParallel):
        # DDP averages only the parameters that were trainable when it was constructed.
        old_wrapper._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        strategy.model = old_wrapper.module
        strategy.configure_ddp()
        new_wrapper: Any = strategy.model
        if not new_wrapper._comm_hooks:
            for hook, state in old_wrapper._comm_hooks:
                new_wrapper.register_comm_hook(state, hook)
    refresh_fsdp2_dtypes(strategy.lightning_module)


def read_callback_state(
    strategy: Strategy, state_key: str, checkpoint_path: str | Path, weights_only: bool | None = None
) -> dict[str, Any]:
    """Read a callback's state from the checkpoint that ``ModelParallelStrategy`` is about to load."""
    path = Path(strategy.broadcast(checkpoint_path))
    path = path / _METADATA_FILENAME if path.is_dir() else path
    if not path.is_file():  # The strategy reports the missing file.
        return {}
    checkpoint = torch.load(path, mmap=True, map_location="cpu", weights_only=weights_only)
    state: dict[str, Any] = checkpoint.get("callbacks", {}).get(state_key, {})
    return state


def skip_overflow_check_if_frozen(trainer: Trainer, optimizer: Optimizer) -> None:
    """Record "no overflow" for an optimizer of only frozen parameters, as ``GradScaler`` needs a result."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        overflow_flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if not overflow_flags and not any(parameter.requires_grad for parameter in parameters):
            device = trainer.strategy.root_device
            overflow_flags[device] = torch.zeros((), device=device)
