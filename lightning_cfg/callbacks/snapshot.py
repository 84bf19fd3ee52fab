"""The callback that records the config and the model graph, on disk and in every checkpoint."""

import os
from collections.abc import Mapping
from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.config.run_config import ConfigLike, to_run_config
from lightning_cfg.config.settings import iter_settings
from lightning_cfg.integration.hydra import reject_instantiated_models
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.snapshot.recorded_config import RecordedConfig
from lightning_cfg.snapshot.recorder import SnapshotRecorder
from lightning_cfg.utils.key_paths import format_path


class Snapshot(RunCallback):
    """Records the run, so that ``load`` can rebuild its model and ``read_snapshot`` can describe it.

    At fit start it writes ``snapshots/<n>/`` under the checkpoint directory, and prints what ``load`` will
    need. Every checkpoint contains the same record, with the model as it is at that save. A fit that resumes,
    or that archives an earlier run, writes the files after its first batch.

    Args:
        cfg: A config, or the path of one. The default is the config of the ``LightningCLI`` or Hydra job.

    Raises:
        ConfigError: If ``cfg`` is not a config, its file cannot be read, or Hydra built a model in it.

    Example::

        trainer = Trainer(callbacks=[Snapshot("config.yaml")])
        trainer.fit(model)
        model = load(trainer.checkpoint_callback.best_model_path)
    """

    def __init__(self, cfg: ConfigLike | None = None) -> None:
        self.config = to_run_config(cfg)
        reject_instantiated_models(self.config)
        self._recorder = SnapshotRecorder()
        self._is_first_batch = False
        self._defers_files = False

    @property
    def folder(self) -> str | None:
        """The directory that holds the files of the latest fit. Set on rank zero."""
        return self._recorder.directory

    @override
    def get_constructor_arguments(self) -> Mapping[str, Any]:
        return {"cfg": self.config.values} if self.config else {}

    @override
    def attach(self, context: TrainerContext) -> None:
        context.get_call_state(RecordedConfig).config = self.config

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._recorder.begin_call(pl_module)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        context = get_context(trainer)
        # `log_dir` is a collective, so every rank evaluates this.
        directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
        self._is_first_batch = True
        # The directory holds a run, which a fit that never trains must leave unchanged.
        self._defers_files = not context.is_trial and bool(
            context.checkpoint_path or get_save_pipeline(trainer).is_archive_pending
        )
        if trainer.is_global_zero:
            run_directory = os.fspath(directory) if directory and not context.is_trial else None
            self._recorder.record_fit_start(trainer, self.config, run_directory, self._defers_files)
        super().on_fit_start(trainer, pl_module)

    def _begin_tracking(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `on_fit_start` is too early: the module's own hook follows it, and may still set attributes.
        self._recorder.begin_tracking(pl_module)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _begin_tracking

    def _record_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._recorder.record_batch(batch)

    on_train_batch_start = on_validation_batch_start = _record_batch
    on_test_batch_start = on_predict_batch_start = _record_batch

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._is_first_batch:
            self._is_first_batch = False
            if self._defers_files:
                get_save_pipeline(trainer).begin_writing()
            if trainer.is_global_zero:
                self._recorder.finish_first_batch(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._recorder.end_call(pl_module)

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return self._recorder.summary_rows

    @override
    def get_hyperparameters(self) -> Mapping[str, Any]:
        config = (self._recorder.start_sections or {}).get("config")
        return {f"config/{format_path(path)}": value for path, value in iter_settings(config)}

    @override
    def get_checkpoint_sections(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._recorder.collect_sections(trainer, self.config, checkpoint)
