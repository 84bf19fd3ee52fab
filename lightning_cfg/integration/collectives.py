"""Collective operations that give every rank the same outcome. Every rank must call them."""

from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_cfg.errors import LightningCfgError


def is_distributed(trainer: Trainer) -> bool:
    """Return whether the Trainer has a process group of several ranks."""
    # A one-device Trainer may run inside a process group whose other ranks do not take part.
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def is_true_on_all_ranks(trainer: Trainer, condition: bool) -> bool:
    """Return whether ``condition`` holds on every rank, by an all-reduce of one integer."""
    return _find_first_rank(trainer, not condition) is None


def find_first_value[T](trainer: Trainer, value: T | None) -> T | None:
    """Return the value of the lowest rank that has one. Only that value is sent, and nothing if none is."""
    source_rank = _find_first_rank(trainer, value is not None)
    if source_rank is None or not is_distributed(trainer):
        return value
    values = [value]
    dist.broadcast_object_list(values, src=source_rank)
    return values[0]


def gather_from_ranks[T](trainer: Trainer, value: T) -> list[T]:
    """Return every rank's ``value``, in rank order."""
    if not is_distributed(trainer):
        return [value]
    values: list[T] = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_on_rank_zero[T](trainer: Trainer, value: T) -> list[T]:
    """Return every rank's ``value`` on rank zero, and an empty list on the others."""
    if not is_distributed(trainer):
        return [value]
    values: list[T] = [value] * dist.get_world_size() if trainer.is_global_zero else []
    dist.gather_object(value, values or None, dst=0)
    return values


def run_on_rank_zero[T](trainer: Trainer, function: Callable[[], T]) -> T:
    """Run ``function`` on rank zero. Every rank gets its result, or raises its error."""
    result, error = _capture_outcome(function) if trainer.is_global_zero else (None, None)
    result, remote_error = trainer.strategy.broadcast((result, _make_picklable(error)))
    if failure := error or remote_error:
        raise failure
    return cast(T, result)


def run_on_all_ranks[T](trainer: Trainer, function: Callable[[], T]) -> T:
    """Run ``function`` on each rank and return its own result. An error on one rank is raised on all."""
    result, error = _capture_outcome(function)
    remote_error = find_first_value(trainer, _make_picklable(error))
    if failure := error or remote_error:
        raise failure
    return cast(T, result)


def _find_first_rank(trainer: Trainer, condition: bool) -> int | None:
    if not is_distributed(trainer):
        return 0 if condition else None
    world_size = dist.get_world_size()
    rank = torch.tensor(dist.get_rank() if condition else world_size, device=trainer.strategy.root_device)
    dist.all_reduce(rank, dist.ReduceOp.MIN)
    return None if (first_rank := int(rank)) == world_size else first_rank


def _capture_outcome[T](function: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


def _make_picklable(error: Exception | None) -> Exception | None:
    """Replace an exception that might fail to unpickle, which would block the other ranks."""
    if error is None or isinstance(error, LightningCfgError) or type(error).__module__ == "builtins":
        return error
    return LightningCfgError(f"Another rank failed with {type(error).__name__}: {error}")
