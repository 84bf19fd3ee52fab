"""Support ``lightning.pytorch`` and ``pytorch_lightning``, which have equal code but distinct classes."""

import functools
import importlib
import logging
import sys
from typing import TYPE_CHECKING, Any, cast

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    from typing import TypeIs

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# On import, each package routes the messages of both to its own logger and warning class. Restore those of
# the package that the program imported first, so that its logging settings stay in effect.
_ACTIVE_MODULE = importlib.import_module(
    f"{next(name for name in sys.modules if name in PACKAGES)}.utilities.rank_zero"
)
_ACTIVE_MODULE.rank_zero_module.log = logging.getLogger(_ACTIVE_MODULE.__name__)
_ACTIVE_MODULE.rank_zero_module.rank_zero_deprecation_category = _ACTIVE_MODULE.LightningDeprecationWarning

if TYPE_CHECKING:
    DualNamespaceCallback = lightning.pytorch.Callback
    DualNamespaceModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint
else:
    # Not under Lightning's own names, which would make a CLI's `class_path: ModelCheckpoint` ambiguous.
    class DualNamespaceCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainer and the CLI of both packages accept."""

    class DualNamespaceModelCheckpoint(
        lightning.pytorch.callbacks.ModelCheckpoint, pytorch_lightning.callbacks.ModelCheckpoint
    ):
        """A ``ModelCheckpoint`` that the Trainers of both packages recognize, and so add no default."""


@functools.cache
def get_counterparts(definition: Any) -> tuple[Any, ...]:
    """Return a ``lightning.pytorch`` class or function and its counterpart in ``pytorch_lightning``."""
    module = definition.__module__.replace("lightning.fabric", "lightning_fabric").replace(*PACKAGES)
    return definition, functools.reduce(
        getattr, definition.__qualname__.split("."), importlib.import_module(module)
    )


def is_lightning_instance[T](value: object, *classes: type[T]) -> "TypeIs[T]":
    """Return whether ``value`` is an instance of one of ``classes`` or of their counterparts."""
    return any(isinstance(value, get_counterparts(cls)) for cls in cast("tuple[Any, ...]", classes))


def get_imported_cli_modules() -> list[Any]:
    """Return the Lightning ``cli`` modules that are already imported. Importing one takes a second."""
    return [module for package in PACKAGES if (module := sys.modules.get(f"{package}.cli"))]
