"""Read and update the state that DDP and FSDP derive from ``requires_grad`` when they wrap a model."""

import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cfg.errors import ParameterError


def list_distributed_modules(model: object) -> list[nn.Module]:
    """Return the modules of ``model``, wrappers included, or none if no process group is initialized."""
    is_distributed = dist.is_available() and dist.is_initialized()
    return list(model.modules()) if is_distributed and isinstance(model, nn.Module) else []


def expose_optimizer_parameters(model: object) -> None:
    """Make ``model`` expose the parameters that its optimizers update, instead of FSDP's temporary ones.

    Raises:
        ParameterError: If ``FullyShardedDataParallel`` has replaced the parameters with a flat one.
    """
    modules = list_distributed_modules(model)
    if any("_flat_param" in module._parameters for module in modules):
        raise ParameterError(
            "FullyShardedDataParallel has flattened the parameters, so they cannot be frozen by name. "
            "Freeze before wrapping, or wrap with use_orig_params=True."
        )
    for unit in _filter_fsdp2_units(modules):  # A unit stays unsharded after a forward without a backward.
        unit.reshard()


def refresh_fsdp2_dtypes(model: object) -> None:
    """Recompute the gradient dtypes, which FSDP2 derives once from the trainable parameters of each unit."""
    for unit in _filter_fsdp2_units(list_distributed_modules(model)):
        unit.reshard()
        for group in unit._get_fsdp_state()._fsdp_param_groups:
            group._init_mp_dtypes()


def count_unsynchronized_parameters(model: object, unfrozen: Iterable[nn.Parameter] = ()) -> int:
    """Return by how many the trainable tensors, including ``unfrozen``, exceed those that DDP averages.

    The result is 0 unless ``model`` is the DDP wrapper of several ranks, or a LightningModule inside one.
    """
    trainer = getattr(model, "__dict__", {}).get("_trainer")
    for wrapper in (model, getattr(model, "_orig_mod", None), getattr(trainer, "model", None)):
        if isinstance(wrapper, DistributedDataParallel) and wrapper.process_group.size() > 1:
            unfrozen_ids = set(map(id, unfrozen))
            trainable_count = sum(
                parameter.requires_grad or id(parameter) in unfrozen_ids
                for parameter in wrapper._module_parameters
            )
            averaged_count: int = wrapper._get_ddp_logging_data()["num_parameter_tensors"]  # type: ignore[no-untyped-call]
            return max(trainable_count - averaged_count, 0)
    return 0


def check_gradients_synchronized(model: object) -> None:
    """Raise ``ParameterError`` if a parameter became trainable after DDP wrapped ``model``."""
    if tensor_count := count_unsynchronized_parameters(model):
        raise ParameterError(
            f"{tensor_count:,} parameter tensors became trainable after DDP wrapped the model. DDP does not "
            "average their gradients, so the ranks have diverged. Unfreeze them with Freeze(unfreeze=...)."
        )


def _filter_fsdp2_units(modules: list[nn.Module]) -> list[Any]:
    # Importing FSDP is slow, and no unit exists unless the program has imported it.
    unit_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in modules if isinstance(module, unit_class)]
