"""Recognize runtime objects: the datasets, loaders, optimizers and loggers that a model may refer to."""

import functools
import inspect
import math
from typing import Any

from lightning_cfg.reflection import codes
from lightning_cfg.reflection.stored_names import (
    cache_per_class,
    get_mro_names,
    get_qualified_name,
    resolve_name,
)

_MAX_SMALL_FRAME_SIZE = 10_000
_FRAME_NAMES = ("pandas.DataFrame", "pandas.core.frame.DataFrame")
_CODE_BY_CLASS_NAME = {
    **dict.fromkeys(_FRAME_NAMES, codes.DATASET),
    "datasets.arrow_dataset.Dataset": codes.DATASET,
    "datasets.dataset_dict.DatasetDict": codes.DATASET,
    "datasets.iterable_dataset.IterableDataset": codes.DATASET,
    "lightning.fabric.loggers.logger.Logger": codes.LOGGER,
    "lightning_fabric.loggers.logger.Logger": codes.LOGGER,
    "polars.dataframe.frame.DataFrame": codes.DATASET,
    "pyarrow.lib.Table": codes.DATASET,
    "torch.optim.lr_scheduler.LRScheduler": codes.SCHEDULER,
    "torch.optim.optimizer.Optimizer": codes.OPTIMIZER,
    "torch.utils.data.dataloader.DataLoader": codes.DATALOADER,
    "torch.utils.data.dataloader._BaseDataLoaderIter": codes.DATALOADER,
    "torch.utils.data.dataset.Dataset": codes.DATASET,
    "torch.utils.data.sampler.Sampler": codes.SAMPLER,
    "torch.utils.tensorboard.writer.SummaryWriter": codes.LOGGER,
    "wandb.sdk.wandb_run.Run": codes.LOGGER,
    **{
        f"{package}.{name}": code
        for package in ("lightning.pytorch", "pytorch_lightning")
        for name, code in {
            "callbacks.callback.Callback": codes.CALLBACK,
            "core.datamodule.LightningDataModule": codes.DATA_MODULE,
            "trainer.trainer.Trainer": codes.TRAINER,
            "utilities.combined_loader.CombinedLoader": codes.DATALOADER,
        }.items()
    },
}


@cache_per_class
def get_runtime_code(cls: type) -> str | None:
    """Return the omission code for instances of ``cls``, or None if they are not runtime objects."""
    mro_names = get_mro_names(cls)
    if "torch.nn.modules.module.Module" in mro_names or "enum.Enum" in mro_names:
        return None
    if code := next(filter(None, map(_CODE_BY_CLASS_NAME.get, mro_names)), None):
        return code
    # A DataLoader accepts any object with items, so a dataset needs no base class.
    has_items = hasattr(cls, "__getitem__") or hasattr(cls, "__iter__")
    return codes.DATASET if has_items and cls.__name__.endswith(("Dataset", "DataLoader")) else None


def get_owner_code(function: Any) -> str | None:
    """Return the code of the runtime object whose method is, or encloses, ``function``."""
    if isinstance(function, functools.partial):
        return get_owner_code(function.func)
    owner = None
    if inspect.ismethod(function):
        owner = type(function.__self__)
    elif inspect.isfunction(function) and "<locals>" in function.__qualname__:
        owner = resolve_name(get_qualified_name(function).partition(".<locals>")[0].rpartition(".")[0])
    return get_runtime_code(owner) if isinstance(owner, type) else None


@cache_per_class
def is_frame_class(cls: type) -> bool:
    """Return whether ``cls`` is a pandas ``DataFrame``, which can hold either data or fitted statistics."""
    return any(name in _FRAME_NAMES for name in get_mro_names(cls))


def is_small_frame(value: Any) -> bool:
    """Return whether ``value`` is a ``DataFrame`` that is small enough to be fitted statistics."""
    return is_frame_class(type(value)) and math.prod(value.shape) <= _MAX_SMALL_FRAME_SIZE
