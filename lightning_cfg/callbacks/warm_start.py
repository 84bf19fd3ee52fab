"""The callback that gives a fit its initial weights from a file."""

import os
from collections.abc import Mapping
from typing import override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.errors import ConfigError
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.loading.warm_start_controller import get_warm_start_rows, request_warm_start
from lightning_cfg.utils.filesystem import PathLike


class WarmStart(RunCallback):
    """Loads the weights that match by name and shape before a Trainer's first fit.

    It does nothing in a resumed fit, in later fits of the same Trainer, or in other stages.

    Args:
        path: A checkpoint, a state dict or a safetensors file. It can be any fsspec URL.

    Raises:
        ConfigError: If ``path`` is not a path.
        CheckpointError: At fit start, if the file cannot be read, nothing matches or the match is ambiguous.

    Example:
        >>> trainer = Trainer(callbacks=[WarmStart("pretrained/last.ckpt")])
    """

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"WarmStart(path=...) must be a path or a URL, but got {path!r:.60}.")
        self.path = os.fspath(path)

    @override
    def attach(self, context: TrainerContext) -> None:
        request_warm_start(context, self.path)

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return get_warm_start_rows(get_context(trainer), self.path)
