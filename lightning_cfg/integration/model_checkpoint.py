"""Route ``ModelCheckpoint``'s top-k ranking through the save pipeline. Overrides its private methods."""

import os
import re
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, override
from weakref import proxy

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_cfg.checkpoint.directory.listing import (
    NONFINITE_SUFFIX,
    canonicalize_path,
    get_relative_name,
)
from lightning_cfg.checkpoint.directory.ownership import RunPlan
from lightning_cfg.checkpoint.finiteness import count_nonfinite_values
from lightning_cfg.errors import emit_warning
from lightning_cfg.integration.call_stack import (
    is_handling_exception,
)
from lightning_cfg.integration.checkpoint_io import saves_without_collectives
from lightning_cfg.integration.checkpoint_ranking import RankedCheckpoint
from lightning_cfg.integration.checkpoint_triggers import get_state_id
from lightning_cfg.integration.collectives import find_first_value
from lightning_cfg.integration.save_pipeline import AsyncMode, SaveRequest, get_save_pipeline
from lightning_cfg.utils.filesystem import is_local, resolve_filesystem, strip_credentials

_NO_LAST_WARNING = re.compile(
    r".*ckpt_path=\"last\"\) is set, but there is no last checkpoint", re.IGNORECASE
)


class ModelCheckpointAdapter(RankedCheckpoint):
    """A ``ModelCheckpoint`` whose every save also updates ``last.ckpt``, from one serialization.

    Attributes:
        is_saving: Whether the current save is this callback's.
        async_save: Whether saves run in the background.
        incremental: Whether constant tensors are stored once per run.
    """

    is_saving = False
    async_save: AsyncMode = False
    incremental = False
    _initial_nonfinite_counts: Mapping[str, int] | None = None
    _has_reported_divergence = False
    _ranking_before_save: Mapping[str, Any] | None = None
    _unranked_save: tuple[int, str] | None = None

    def _find_stored_last(self, trainer: Trainer) -> str | None:
        """Return the checkpoint for ``ckpt_path="last"``. Lightning asks before any ``setup``."""
        raise NotImplementedError

    def _customize_request(self, trainer: Trainer, request: SaveRequest) -> None:
        """Adjust a save before it starts."""

    def _clean_up_directory(self, trainer: Trainer) -> None:
        """Remove what a commit or an eviction made obsolete. Called on rank zero, in the writing thread."""

    def get_default_directory(self, trainer: Trainer) -> str:
        """Return ``dirpath``, or else Lightning's default, in canonical form."""
        path = str(self._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]
        filesystem, filesystem_path = resolve_filesystem(path)
        return os.path.realpath(filesystem_path) if is_local(filesystem) else path.rstrip("/")

    def start_fit(self, run: RunPlan) -> None:
        """Enable saves for a fit of ``run``, and reset the ranking if that is a new run."""
        if self.run is None or self.run.id != run.id:
            self._set_ranking({})
            self.last_model_path = self._last_checkpoint_saved = ""
            self._last_global_step_saved = 0
            self._defer_save_until_validation = self._has_reported_divergence = False
            self._initial_nonfinite_counts = self._unranked_save = None
        self.run, self.is_active, self._has_trained = run, True, False
        self._ranked_state_id, self._previous_step_count = 0, None

    def save_last_checkpoint(self, trainer: Trainer) -> str | None:
        """Save the current state as the last checkpoint, even with ``save_last=False``. Return its path."""
        if not self._prepare_save(trainer):
            return None
        self._submit_save(trainer, None, force_last=True)
        return str(self.last_model_path)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with suppress(ValueError):
            warnings.filters.remove(("ignore", _NO_LAST_WARNING, Warning, None, 0))  # type: ignore[attr-defined]
        self.dirpath = self.get_default_directory(trainer)
        super().setup(trainer, pl_module, stage)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.is_active and self._initial_nonfinite_counts is None:
            # A model may hold infinities by design, such as the forbidden transitions of a CRF.
            has_diverged = str(trainer.ckpt_path).endswith(NONFINITE_SUFFIX)
            self._initial_nonfinite_counts = {} if has_diverged else count_nonfinite_values(pl_module)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save if ``save_on_exception`` is set, but never a half-restored state or over a ranked file."""
        is_saved = self._last_checkpoint_saved and self._saved_state_id == get_state_id(trainer)
        is_eligible = self.is_active and self._has_trained and not trainer.sanity_checking
        if not (self.save_on_exception and is_eligible and not is_saved and self._prepare_save(trainer)):
            return
        path = None
        if not (self.save_last and self.filename == self.CHECKPOINT_NAME_LAST):
            replaced_path = None if self.monitor else self.best_model_path
            metrics = self._monitor_candidates(trainer)
            path = self._choose_path(trainer, metrics, replaced_path, kept_paths=self.best_k_models)
        self._submit_save(trainer, path)
        rank_zero_info(
            f"Saved {strip_credentials(self._last_checkpoint_saved)} after {type(exception).__name__}."
        )

    @override
    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        if self._is_emergency_save(trainer):
            return bool(self._fs.exists(filepath))
        return super().file_exists(filepath, trainer)

    @override
    def _save_ranked(self, trainer: Trainer) -> None:
        if not self._prepare_save(trainer):
            return
        self._ranking_before_save = self._copy_ranking()  # Lightning ranks a file before it writes it.
        try:
            self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
        except BaseException:
            vars(self).update(self._ranking_before_save or {})
            raise
        finally:
            is_submitted, self._ranking_before_save = self._ranking_before_save is None, None
        if self.save_last and not is_submitted:
            self._submit_save(trainer, None)

    @override
    def _save_unranked(self, trainer: Trainer, *, is_due: bool = False) -> None:
        keeps_file = is_due and self.save_top_k == -1
        if not ((self.save_last or keeps_file) and self._prepare_save(trainer)):
            return
        path = None
        if keeps_file:
            metrics = {**self._monitor_candidates(trainer), str(self.monitor): torch.tensor(torch.nan)}
            path = self._choose_path(trainer, metrics, None, kept_paths=self.best_k_models)
            self._unranked_save = get_state_id(trainer), path
        self._submit_save(trainer, path)

    @override
    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if not self.is_active:
            return
        unranked_path = self._get_unranked_path(trainer)
        self._submit_save(trainer, filepath)
        self._last_global_step_saved = trainer.global_step
        if unranked_path and unranked_path != filepath:  # The same weights now have a name with their score.
            self._remove_checkpoint(trainer, unranked_path)

    @override
    def _get_metric_interpolated_filepath_name(
        self, monitor_candidates: dict[str, Tensor], trainer: Trainer, del_filepath: str | None = None
    ) -> str:
        return self._choose_path(
            trainer, monitor_candidates, del_filepath or self._get_unranked_path(trainer)
        )

    @override
    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        is_own = bool(get_relative_name(previous, self.directory))
        return previous != current and is_own and not self._is_protected(previous)

    @override
    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        get_save_pipeline(trainer).run_after_writes(partial(self._delete_checkpoint, trainer, filepath))

    @override
    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        if path := self._find_stored_last(trainer):
            return {path}
        if trainer.state.fn == "fit":  # A first launch. Lightning would advise to set `save_last`.
            warnings.filterwarnings("ignore", _NO_LAST_WARNING.pattern)
            rank_zero_info('ckpt_path="last" finds no checkpoint of this run, so the fit starts at step 0.')
        return set()

    def _ModelCheckpoint__warn_if_dir_not_empty(self, dirpath: str) -> None:
        """Do nothing: the ownership check decides whether existing files matter."""

    def _is_emergency_save(self, trainer: Trainer) -> bool:
        """Return whether rank zero must write before any collective, since other ranks may be blocked."""
        return is_handling_exception() and saves_without_collectives(trainer.strategy)

    def _prepare_save(self, trainer: Trainer) -> bool:
        """Wait for the previous save, and return whether the state may replace the run's checkpoints.

        A state whose parameters have become non-finite is saved under a separate name instead.
        """
        pipeline = get_save_pipeline(trainer)
        if not pipeline.is_enabled:
            return False
        initial_counts = self._initial_nonfinite_counts or {}
        counts = count_nonfinite_values(trainer.lightning_module)
        names = [name for name, value_count in counts.items() if value_count > initial_counts.get(name, 0)]
        if not self._is_emergency_save(trainer):
            pipeline.finish_writes()
            names = find_first_value(trainer, names[:1] or None) or []
        if names and self._saved_state_id != get_state_id(trainer):
            self._save_nonfinite(trainer, names[0])
        return not names

    def _save_nonfinite(self, trainer: Trainer, parameter_name: str) -> None:
        path = os.path.join(self.directory, f"last{self.FILE_EXTENSION}{NONFINITE_SUFFIX}")
        self._run_request(trainer, SaveRequest(path))
        if trainer.is_global_zero and not self._has_reported_divergence:
            self._has_reported_divergence = True
            emit_warning(
                f"The parameter {parameter_name!r} has NaN or infinite values at step {trainer.global_step}. "
                f"Non-finite states are saved as {strip_credentials(path)} and replace no other checkpoint, "
                'so ckpt_path="last" resumes from the last finite one.'
            )

    def _submit_save(self, trainer: Trainer, ranked_path: str | None, *, force_last: bool = False) -> None:
        """Save as ``ranked_path``, if given, and as the last checkpoint."""
        ranking, self._ranking_before_save = self._ranking_before_save or self._copy_ranking(), None
        previous_last_path, last_path = self.last_model_path, None
        if self.save_last or force_last:
            metrics = self._monitor_candidates(trainer)
            last_path = self.last_model_path = self.format_checkpoint_name(metrics, self.CHECKPOINT_NAME_LAST)
        request = SaveRequest(
            path=str(ranked_path or last_path),
            second_path=last_path if ranked_path else None,
            is_second_path_link=self.save_last == "link",
            on_commit=partial(self._commit_save, trainer),
            on_failure=partial(vars(self).update, ranking),
        )
        self._last_checkpoint_saved = request.path
        self._run_request(trainer, request, weights_only=self.save_weights_only and not force_last)
        if last_path and self._should_remove_checkpoint(trainer, previous_last_path, last_path):
            self._remove_checkpoint(trainer, previous_last_path)

    def _run_request(self, trainer: Trainer, request: SaveRequest, *, weights_only: bool = False) -> None:
        # A subclass that extends `_save_checkpoint` expects the file to exist when the base method returns.
        is_extended = type(self)._save_checkpoint is not ModelCheckpointAdapter._save_checkpoint
        request.async_mode = False if is_extended or is_handling_exception() else self.async_save
        self._customize_request(trainer, request)
        self.is_saving = True
        try:
            get_save_pipeline(trainer).save(request, weights_only)
        finally:
            self.is_saving = False
        self._saved_state_id = get_state_id(trainer)

    def _commit_save(self, trainer: Trainer) -> None:
        self._clean_up_directory(trainer)
        for logger in trainer.loggers:
            logger.after_save_checkpoint(proxy(self))

    def _delete_checkpoint(self, trainer: Trainer, path: str) -> None:
        trainer.strategy.remove_checkpoint(path)
        if not trainer.is_global_zero:
            return
        if is_local(self._fs):  # A filename with slashes leaves empty directories.
            with suppress(OSError):
                for parent in Path(get_relative_name(path, self.directory) or "").parents[:-1]:
                    os.rmdir(os.path.join(self.directory, parent))
        self._clean_up_directory(trainer)

    def _choose_path(
        self,
        trainer: Trainer,
        metrics: dict[str, Tensor],
        replaced_path: str | None,
        kept_paths: Container[str] = (),
    ) -> str:
        """Return the formatted filename, with a version suffix if that path must not be overwritten."""
        reserved_paths = self.run.reserved_paths if self.run else set()

        def is_available(path: str) -> bool:
            if path in kept_paths or self._is_protected(path):
                return False
            if not self._enable_version_counter or path in (replaced_path, self._get_unranked_path(trainer)):
                return True
            return path not in reserved_paths and not self.file_exists(path, trainer)

        versions = chain([None], count(self.STARTING_VERSION))
        return next(filter(is_available, (self.format_checkpoint_name(metrics, ver=ver) for ver in versions)))

    def _get_unranked_path(self, trainer: Trainer) -> str | None:
        """Return the file that holds the current weights without a score, if there is one."""
        state_id, path = self._unranked_save or (None, None)
        return path if state_id == get_state_id(trainer) else None

    def _is_protected(self, path: str) -> bool:
        return self.run is not None and canonicalize_path(path) in self.run.protected_paths
