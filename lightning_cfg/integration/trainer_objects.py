"""Tell Lightning's and torch's own objects and attributes from those of the user."""

import functools

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance

_LIGHTNING_EXTRAS = ("_hparams", "_hparams_initial", "_hparams_name", "log", "log_dict", "trainer")
# torchmetrics derives the first three from a metric's state, and sets the others while it synchronizes.
_METRIC_CACHES = ("_computed", "_forward_cache", "_cache", "_is_synced", "_to_sync", "_device", "_dtype")


def is_framework_object(value: object) -> bool:
    """Return whether ``value`` has its state in a checkpoint already, or belongs to the Trainer."""
    return isinstance(value, Optimizer | LRScheduler | nn.Module) or is_lightning_instance(
        value, Trainer, Logger, Callback, LightningOptimizer
    )


@functools.cache
def get_framework_attribute_names(cls: type) -> frozenset[str]:
    """Return the instance attributes that the base classes of ``cls`` in torch and Lightning manage."""
    for base in (LightningModule, LightningDataModule):
        if issubclass(cls, get_counterparts(base)):
            return frozenset({*vars(base()), *_LIGHTNING_EXTRAS})
    if issubclass(cls, nn.Module):
        is_metric = any(parent.__module__ == "torchmetrics.metric" for parent in cls.__mro__)
        return frozenset({*vars(nn.Module()), *(_METRIC_CACHES if is_metric else ())})
    return frozenset(("log", "log_dict") if issubclass(cls, get_counterparts(Callback)) else ())
