"""The ``PoolCheckpoint`` callback."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.config.run_config import ConfigLike, to_run_config
from lightning_cfg.errors import FolderError
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.loading.warm_start_controller import get_warm_start_rows, request_warm_start
from lightning_cfg.saving.controller import CheckpointController
from lightning_cfg.saving.run_directories import CheckpointCallbacks, RunDirectories


class PoolCheckpoint(RunCallback, CheckpointController):
    """A ``ModelCheckpoint`` whose directory comes from the config and belongs to one run.

    ``last.ckpt`` is the latest finite state, saves are atomic and run in the background, and
    ``ckpt_path="last"`` and ``"best"`` work in a new process. An omitted argument comes from the config's
    ``checkpoint`` section, or else has its default.

    Args:
        cfg: A config, or the path of one. Under a ``LightningCLI`` it defaults to that program's config.
        dirpath: The directory or fsspec URL. It defaults to ``checkpoint_dir(cfg)``.
        filename: The name template of the ranked checkpoints, as in ``ModelCheckpoint``.
        monitor: The metric that ranks the checkpoints.
        mode: ``"min"`` or ``"max"``.
        if_exists: What a fresh fit does when the directory holds another run: raise an ``"error"``, or
            ``"archive"`` that run once a batch has trained, which is the default in a notebook. With
            ``"version"``, each run has its own ``version_<n>`` subdirectory.
        async_save: Whether to write in the background. The default, ``"auto"``, does so if a copy of the
            checkpoint fits in host memory and the Trainer has no custom ``CheckpointIO``.
        incremental: Whether to store tensors that do not change once per run. Only this package can then
            read the checkpoints.
        save_last: Whether to keep ``last.ckpt``. It defaults to true, unlike in ``ModelCheckpoint``.
        save_top_k: The number of ranked checkpoints to keep, or -1 for all.
        save_on_exception: Whether to save when an exception ends the fit.
        save_weights_only: Whether to omit the optimizer and callback states.
        auto_insert_metric_name: Whether ``{epoch}`` in ``filename`` becomes ``epoch=3``.
        every_n_train_steps: The save interval in optimizer steps.
        train_time_interval: The save interval in time.
        every_n_epochs: The save interval in epochs. It is 1 if no interval is given.
        save_on_train_epoch_end: Whether to save at the end of the epoch rather than after validation.
        enable_version_counter: Whether an existing filename gets a suffix such as ``-v1``.
        verbose: Whether to log each ranking decision.

    Raises:
        ConfigError: If a setting is invalid.
        FolderError: During a fit, if the directory is not writable or belongs to another run.

    Example:
        >>> callback = PoolCheckpoint({"checkpoint": {"dir": "runs/baseline", "monitor": "val_loss"}})
        >>> Trainer(callbacks=[callback]).fit(model, ckpt_path="last")
        >>> best_model = load(callback.best_model_path)
    """

    def __init__(
        self,
        cfg: ConfigLike | None = None,
        *,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        mode: str | None = None,
        if_exists: Literal["error", "archive", "version"] | None = None,
        async_save: bool | Literal["auto"] | None = None,
        incremental: bool | None = None,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int | None = None,
        save_on_exception: bool | None = None,
        save_weights_only: bool | None = None,
        auto_insert_metric_name: bool | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._arguments = {
            name: value for name, value in locals().items() if name not in ("self", "cfg", "__class__")
        }
        self._configure(to_run_config(cfg), is_final=False)

    @override
    def get_constructor_arguments(self) -> Mapping[str, Any]:
        arguments = {"cfg": self.config.values or None, **self._arguments}
        return {name: value for name, value in arguments.items() if value is not None}

    @override
    def attach(self, context: TrainerContext) -> None:
        self._adapt_to_trainer(context.trainer)
        attached = context.get_call_state(CheckpointCallbacks)
        attached.config = attached.config or self.config
        if self._saves_files:
            attached.callbacks.append(self)
        get_save_pipeline(context.trainer).register_owner(context.get_state(RunDirectories))
        if self.pretrained_path:
            request_warm_start(context, self.pretrained_path)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._adapt_to_trainer(trainer)
        super().setup(trainer, pl_module, stage)
        self._prepare_directories(get_context(trainer))

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Evaluating a checkpoint must not change the ranking of this callback's own fit.
        if trainer.state.fn == "fit" or self.run is None:
            self.restore_ranking(trainer, checkpoint.get("callbacks") or {})

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.is_active:
            get_context(trainer).get_state(RunDirectories).adopt_run()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self.is_active:
            return
        directories = get_context(trainer).get_state(RunDirectories)
        try:
            directories.wait_after_exception(exception)
            if not isinstance(exception, FolderError):  # Otherwise the directory is another run's.
                super().on_exception(trainer, pl_module, exception)
        finally:
            directories.finish_callback(self, exception)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.is_active:
            get_save_pipeline(trainer).finish_writes()
            directories = get_context(trainer).get_state(RunDirectories)
            directories.adopt_run()
            directories.finish_callback(self, None)
            trainer.strategy.barrier()

    @override
    def get_checkpoint_sections(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._collect_sections(get_context(trainer))

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        context = get_context(trainer)
        rows = get_warm_start_rows(context, self.pretrained_path) if self.pretrained_path else {}
        return {**rows, **self._format_summary_rows(context)}
