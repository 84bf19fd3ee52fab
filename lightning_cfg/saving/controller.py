"""Connect a checkpoint callback to its config, its directory and the Trainer's other checkpoint callbacks."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, override

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from rich.text import Text

from lightning_cfg.checkpoint.directory.listing import RunDirectory
from lightning_cfg.checkpoint.directory.ownership import DirectoryRequest
from lightning_cfg.checkpoint.directory.versions import allocate_version
from lightning_cfg.checkpoint.schema import CONFIG_SECTION, DIRECTORY_SECTION
from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.config.accessors import pretrained_checkpoint
from lightning_cfg.config.pools import pool_key
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import ConfigError, emit_warning
from lightning_cfg.graph.redaction.redactor import redact_secrets
from lightning_cfg.integration.checkpoint_io import (
    has_standard_save,
    requires_local_directory,
    supports_incremental,
    uses_default_format,
)
from lightning_cfg.integration.collectives import run_on_rank_zero
from lightning_cfg.integration.command_line import find_run_config
from lightning_cfg.integration.model_checkpoint import ModelCheckpointAdapter
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.save_pipeline import SaveRequest
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.saving.checkpoint_search import find_best, find_intact_last, require_best
from lightning_cfg.saving.run_directories import CheckpointCallbacks, RunDirectories
from lightning_cfg.saving.settings import resolve_checkpoint_settings
from lightning_cfg.saving.summary import format_summary_row, list_run_changes, make_directory_section
from lightning_cfg.saving.versioning import compute_digests, find_continued_version, find_matching_version
from lightning_cfg.snapshot.capture import to_plain_config
from lightning_cfg.snapshot.recorded_config import RecordedConfig
from lightning_cfg.utils.filesystem import is_local, resolve_filesystem, strip_credentials
from lightning_cfg.utils.terminal import make_text


class CheckpointController(ModelCheckpointAdapter):
    """The implementation of ``PoolCheckpoint``.

    Attributes:
        config: The callback's config, or the CLI's.
        pool: The config's pool key.
        pretrained_path: ``checkpoint.from_pretrained``.
        if_exists: What a fresh fit does when the directory holds another run.
    """

    _arguments: dict[str, Any]
    _version_root: str | None = None
    _is_last_corrupt = False

    def _configure(self, config: RunConfig, *, is_final: bool) -> None:
        settings = resolve_checkpoint_settings(config.values, self._arguments)
        self.config = config
        self.pool = pool_key(config.values)
        self.pretrained_path = pretrained_checkpoint(config.values)
        self.if_exists = settings.pop("if_exists")
        self.async_save = settings.pop("async_save", "auto")
        self.incremental = settings.pop("incremental", False)
        # A CLI's config is found later, and may name the metric that `save_top_k` requires.
        lacks_monitor = settings.get("save_top_k", 1) > 1 and not settings.get("monitor")
        self._awaits_config = lacks_monitor and not (config or is_final)
        if self._awaits_config:
            settings["save_top_k"] = 1
        try:
            ModelCheckpoint.__init__(self, **settings)
        except MisconfigurationException as error:
            raise ConfigError(f"PoolCheckpoint's settings conflict: {error}") from None

    def _adapt_to_trainer(self, trainer: Trainer) -> None:
        """Apply the CLI's config if the callback has none, and avoid duplicating a ``ModelCheckpoint``."""
        if not self.config and ((config := find_run_config(self.config, trainer)) or self._awaits_config):
            self._configure(config, is_final=True)
        if self.config.values.get("checkpoint") or any(
            value is not None for value in self._arguments.values()
        ):
            return
        others = [
            other
            for other in trainer.checkpoint_callbacks
            if is_lightning_instance(other, ModelCheckpoint) and not isinstance(other, CheckpointController)
        ]
        if others:
            self._primary_callback = others[0]
            self.save_top_k, self.save_last = 0, not any(other.save_last for other in others)

    @property
    def _saves_files(self) -> bool:
        return self._primary_callback is None or bool(self.save_last)

    @property
    def _last_name(self) -> str:
        return self.CHECKPOINT_NAME_LAST + self.FILE_EXTENSION

    @property
    def _filename_depth(self) -> int:
        return self.format_checkpoint_name({}).removeprefix(str(self.dirpath or "")).lstrip("/").count("/")

    @cached_property
    def _public_config(self) -> Any:
        return redact_secrets(to_plain_config(self.config.values))

    @override
    def _find_stored_best(self, trainer: Trainer | None) -> str:
        if trainer is not None:
            self._adapt_to_trainer(trainer)
        if self._primary_callback is not None:
            return self._primary_callback.best_model_path
        if trainer is None:
            return find_best(self._list_directory(None), self.monitor) if self.dirpath else ""
        return require_best(self._list_directory(trainer), self.monitor)

    @override
    def _find_stored_last(self, trainer: Trainer) -> str | None:
        self._adapt_to_trainer(trainer)
        if not self._saves_files:
            return None
        directory = self._list_directory(trainer)
        path, errors = find_intact_last(
            directory, self._last_name, verify=uses_default_format(trainer.strategy)
        )
        self._is_last_corrupt = directory.find_complete(self._last_name) in errors
        if path and errors and trainer.is_global_zero:
            causes = " ".join(map(str, errors.values()))
            emit_warning(
                f'ckpt_path="last" uses {strip_credentials(path)}, the newest intact checkpoint. {causes}'
            )
        return path

    @override
    def _clean_up_directory(self, trainer: Trainer) -> None:
        directories = get_context(trainer).get_state(RunDirectories)
        directories.remove_obsolete_files(self.directory, has_resumable_save=not self.save_weights_only)

    @override
    def _customize_request(self, trainer: Trainer, request: SaveRequest) -> None:
        if self.incremental:
            store = get_context(trainer).get_state(RunDirectories).get_tensor_store(self.directory)
            request.write_file = partial(write_checkpoint, serialize=store.save)

    def _list_directory(self, trainer: Trainer | None) -> RunDirectory:
        """List the directory that ``"last"`` and ``"best"`` refer to."""
        path = self.get_default_directory(trainer) if trainer else self.directory
        if self.if_exists == "version":
            root = self._version_root or path
            run = (
                get_context(trainer).get_state(RunDirectories).get_continued_run(trainer) if trainer else None
            )
            digests = compute_digests(self.config, trainer)
            path = (
                find_continued_version(root, None, run)
                or find_matching_version(root, digests, self.FILE_EXTENSION, self._filename_depth)
                or f"{root}/version_<n>"
            )
        return RunDirectory(path, extension=self.FILE_EXTENSION, depth=self._filename_depth)

    def _prepare_directories(self, context: TrainerContext) -> None:
        """Acquire the directories of all attached callbacks, once per fit."""
        attached, trainer = context.get_call_state(CheckpointCallbacks), context.trainer
        if attached.is_prepared or not attached.callbacks or context.stage != "fit" or context.is_trial:
            return
        attached.is_prepared = True
        callbacks: list[CheckpointController] = attached.callbacks
        versions_by_root: dict[str, str] = {}
        for callback in callbacks:
            callback.dirpath = trainer.strategy.broadcast(callback.get_default_directory(trainer))
            callback._check_strategy(trainer)
            if callback.if_exists == "version":
                root = callback._version_root = callback._version_root or callback.directory
                if root not in versions_by_root:
                    versions_by_root[root] = run_on_rank_zero(
                        trainer, partial(callback._choose_version, context)
                    )
        for callback in callbacks:
            callback.dirpath = versions_by_root.get(
                callback._version_root or callback.directory, callback.dirpath
            )
        for callback in callbacks:
            full_savers = [other for other in callback._get_siblings(context) if not other.save_weights_only]
            if callback.save_weights_only and any(other.save_last for other in full_savers):
                callback.save_last = False  # `last.ckpt` must be resumable.
        config = _get_snapshot_config(context) or attached.config
        context.get_state(RunDirectories).acquire(
            context,
            {callback: callback._make_directory_request(trainer) for callback in callbacks},
            partial(list_run_changes, trainer.lightning_module, config),
            next((callback._public_config for callback in callbacks if callback.config), None),
        )

    def _check_strategy(self, trainer: Trainer) -> None:
        strategy, strategy_name = trainer.strategy, type(trainer.strategy).__name__
        if requires_local_directory(strategy) and not is_local(resolve_filesystem(self.directory)[0]):
            raise ConfigError(
                f"{strategy_name} saves to local paths only, but `checkpoint.dir` is {self.directory}. Use a "
                "filesystem that every rank has mounted."
            )
        if self.incremental and not supports_incremental(strategy):
            raise ConfigError(
                "`checkpoint.incremental` requires single-file checkpoints and the default CheckpointIO, but "
                f"the Trainer has {strategy_name} with {type(strategy.checkpoint_io).__name__}. "
                "Set it to false."
            )
        if self.async_save is True and not has_standard_save(strategy):
            raise ConfigError(
                f"`checkpoint.async_save` is true, but {strategy_name} has its own `save_checkpoint`, which "
                'cannot run in the background. Set it to "auto" or false.'
            )

    def _choose_version(self, context: TrainerContext) -> str:
        root, trainer = str(self._version_root), context.trainer
        previous_run = context.get_state(RunDirectories).get_continued_run(trainer)
        path = find_continued_version(root, context.checkpoint_path, previous_run)
        return path or allocate_version(root, compute_digests(self.config, trainer))

    def _make_directory_request(self, trainer: Trainer) -> DirectoryRequest:
        is_last_corrupt, self._is_last_corrupt = self._is_last_corrupt, False
        # A program may load a fixed filename by its literal path, and must not then get the archived run.
        has_fixed_filename = self.filename is not None and "{" not in self.filename
        return DirectoryRequest(
            path=self.directory,
            extension=self.FILE_EXTENSION,
            depth=self._filename_depth,
            may_archive=self.if_exists == "archive",
            link_archived_best=self._enable_version_counter and not has_fixed_filename,
            pretrained_path=self.pretrained_path,
            last_name=self._last_name,
            saves_last=bool(self.save_last),
            is_last_corrupt=is_last_corrupt,
            writes_in_place=not uses_default_format(trainer.strategy),
        )

    def _get_siblings(self, context: TrainerContext) -> list["CheckpointController"]:
        """Return the callbacks that write to this directory, including this one."""
        callbacks = context.get_call_state(CheckpointCallbacks).callbacks
        return [callback for callback in callbacks if callback.dirpath == self.dirpath]

    def _collect_sections(self, context: TrainerContext) -> Mapping[str, Any]:
        """Return the run's sections if this callback is saving, or is the first while no other is."""
        callbacks = context.get_call_state(CheckpointCallbacks).callbacks
        if self is not next((other for other in callbacks if other.is_saving), next(iter(callbacks), None)):
            return {}
        ranker = next((sibling for sibling in self._get_siblings(context) if sibling.monitor), self)
        sections = {DIRECTORY_SECTION: make_directory_section(self, ranker, self.pool)}
        if self.config and not _get_snapshot_config(context):
            sections[CONFIG_SECTION] = (
                self._public_config
            )  # An ownership error can then show how two runs differ.
        return sections

    def _format_summary_rows(self, context: TrainerContext) -> dict[str, Text]:
        """Return one row for all callbacks, from the first of them."""
        callbacks = context.get_call_state(CheckpointCallbacks).callbacks
        if not (self.is_active and self is callbacks[0]):
            return {}
        rows = (format_summary_row(callback, context.trainer) for callback in callbacks)
        return {"Checkpoints": make_text("\n").join(rows)}


def _get_snapshot_config(context: TrainerContext) -> RunConfig:
    """Return the config that a ``Snapshot`` records for this run; empty without one."""
    config = context.get_call_state(RecordedConfig).config
    return RunConfig() if config is None else find_run_config(config, context.trainer)
