"""Read the Trainer settings and module modes that Lightning stores in private attributes."""

from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy


def get_training_modes(trainer: Trainer) -> dict[int, bool]:
    """Return each module's ``training`` flag from before the running evaluation, keyed by ``id``."""
    loop: Any = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._active_loop
    if loop is None or not (trainer.evaluating or trainer.sanity_checking or trainer.predicting):
        return {}
    modes = loop._module_mode.mode
    return {
        id(module): modes[name] for name, module in trainer.lightning_module.named_modules() if name in modes
    }


def get_private_trainer_arguments(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's constructor arguments that have no public attribute."""
    arguments: dict[str, Any] = {
        "use_distributed_sampler": trainer._accelerator_connector.use_distributed_sampler,
        "sync_batchnorm": getattr(trainer.strategy, "_layer_sync", None) is not None,
    }
    if seconds := trainer._val_check_time_interval:  # type: ignore[attr-defined]
        arguments["val_check_interval"] = timedelta(seconds=seconds)
    return arguments


def get_ddp_arguments(strategy: DDPStrategy) -> dict[str, Any]:
    """Return the start method of ``strategy`` and its arguments for ``DistributedDataParallel``."""
    return {"start_method": strategy._start_method, **strategy._ddp_kwargs}


def get_stored_argument(component: Any, name: str, default: Any) -> Any:
    """Return the constructor argument that a Lightning callback or logger stores as ``_name`` or ``name``."""
    return getattr(component, f"_{name}", getattr(component, name, default))
