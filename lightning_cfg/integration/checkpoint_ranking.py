"""The ranking of a ``ModelCheckpoint``: its attributes, its saved state and its restoration."""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch import Tensor

from lightning_cfg.checkpoint.directory.listing import (
    RunMetadata,
    get_relative_name,
)
from lightning_cfg.checkpoint.directory.ownership import RunPlan
from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.integration.call_stack import (
    find_frame_locals,
    find_trainer_resolving_checkpoint,
)
from lightning_cfg.integration.checkpoint_io import uses_default_format
from lightning_cfg.integration.checkpoint_triggers import TriggeredCheckpoint
from lightning_cfg.integration.collectives import run_on_rank_zero
from lightning_cfg.utils.filesystem import strip_credentials

_RANKING_ATTRIBUTES = (
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
    "best_model_score",
    "best_model_path",
    "last_model_path",
)


class _SavedPathAttribute:
    """An attribute that names checkpoint files, so that reading it waits until they are written."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        wait_for_pending_writes()
        return vars(instance)[self._name]

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


class RankedCheckpoint(TriggeredCheckpoint):
    """Holds a ranking that survives a moved directory, a changed save interval and a failed write.

    Attributes:
        run: The run of the latest fit that acquired the directory.
    """

    run: RunPlan | None = None
    best_k_models: Any = _SavedPathAttribute()
    kth_best_model_path: Any = _SavedPathAttribute()
    last_model_path: Any = _SavedPathAttribute()
    #: A `ModelCheckpoint` of the same Trainer that does the ranking instead.
    _primary_callback: ModelCheckpoint | None = None
    _state_key: str | None = None

    @property
    def directory(self) -> str:
        """``dirpath``, once ``setup`` has resolved it."""
        return str(self.dirpath)

    @property
    def best_model_path(self) -> str:
        """The best checkpoint: of the latest fit or, before any fit, of the run that the directory holds."""
        wait_for_pending_writes()
        if self._primary_callback is not None:
            return self._primary_callback.best_model_path
        path: str = vars(self)["best_model_path"]
        return path if path or self.run else self._find_stored_best(find_trainer_resolving_checkpoint())

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        vars(self)["best_model_path"] = path
        # This assignment is the only call that a callback receives in the parent of spawned workers.
        if not self.is_active and (
            frame_locals := find_frame_locals(_MultiProcessingLauncher._recover_results_in_main_process)
        ):
            if self._primary_callback is not None:
                self._primary_callback.best_model_path = path
            self.on_save_checkpoint(frame_locals["trainer"], frame_locals["trainer"].lightning_module, {})

    def _find_stored_best(self, trainer: Trainer | None) -> str:
        """Return the best checkpoint in the directory. ``trainer`` is resolving ``ckpt_path="best"``."""
        raise NotImplementedError

    def restore_ranking(self, trainer: Trainer, states: Mapping[str, Any]) -> None:
        """Restore a saved ranking, as far as its files are in this directory, which may have moved."""
        is_fork = self.run is not None and self.directory in self.run.archive_names
        state = {} if is_fork else self._find_own_state(trainer, states)
        scores = state.get("best_k_models") or {}
        best_path, last_path = state.get("best_model_path") or "", state.get("last_model_path") or ""
        saved_directory = str(state.get("dirpath"))
        names = {path: get_relative_name(path, saved_directory) for path in [*scores, best_path, last_path]}
        paths = {path: os.path.join(self.directory, name) for path, name in names.items() if name}
        # A custom `CheckpointIO` may store its files elsewhere.
        if uses_default_format(trainer.strategy) or saved_directory != strip_credentials(self.directory):
            existing = run_on_rank_zero(trainer, lambda: set(filter(self._fs.exists, paths.values())))
            paths = {saved_path: path for saved_path, path in paths.items() if path in existing}
        scores = {paths[path]: score for path, score in scores.items() if path in paths}
        if self.save_top_k != -1:
            stored_scores = run_on_rank_zero(trainer, lambda: self._read_best_scores(scores))
            scores |= {path: scores[path].new_tensor(score) for path, score in stored_scores.items()}
        self._set_ranking(scores)
        if self.monitor is None:
            self.best_model_path = paths.get(best_path, "")
        # Only a templated name is replaced: `ModelCheckpoint`'s `last-v1.ckpt` may be another run's.
        self.last_model_path = paths.get(last_path, "") if "{" in self.CHECKPOINT_NAME_LAST else ""
        self._defer_save_until_validation = bool(state.get("is_ranking_deferred"))
        self._previous_step_count = state.get("previous_step_count")

    @property
    @override
    def state_key(self) -> str:
        """``ModelCheckpoint``'s key if it is unused, so that either class resumes the other's state."""
        return self._state_key or super().state_key  # Cached, because Lightning reads it in every hook.

    @override
    def state_dict(self) -> dict[str, Any]:
        def make_public(value: Any) -> Any:
            if isinstance(value, dict):
                return {make_public(path): score for path, score in value.items()}
            if self.dirpath and isinstance(value, str) and value.startswith(self.directory):
                return strip_credentials(self.directory) + value.removeprefix(self.directory)
            return value

        return {
            **{name: make_public(value) for name, value in super().state_dict().items()},
            "is_ranking_deferred": self._defer_save_until_validation,
            "previous_step_count": self._previous_step_count,
        }

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: ``restore_ranking`` runs from the hook that has the Trainer."""

    @property
    def _lightning_key(self) -> str:
        return "ModelCheckpoint" + super().state_key.removeprefix(type(self).__qualname__)

    def _copy_ranking(self) -> dict[str, Any]:
        names = (*_RANKING_ATTRIBUTES, "_last_checkpoint_saved")
        return {name: copy(vars(self)[name]) for name in names}

    def _set_ranking(self, scores: Mapping[str, Tensor]) -> None:
        ranked = sorted(scores, key=lambda path: float(scores[path]), reverse=self.mode == "max")
        ranked = ranked if self.save_top_k == -1 else ranked[: self.save_top_k]
        self.best_k_models = {path: score for path, score in scores.items() if path in ranked}
        self.best_model_path, self.kth_best_model_path = (ranked[0], ranked[-1]) if ranked else ("", "")
        self.best_model_score = scores[ranked[0]] if ranked else None
        self._ModelCheckpoint__init_monitor_mode(self.mode)  # type: ignore[attr-defined]
        if ranked:
            self.kth_value = scores[ranked[-1]]

    def _find_own_state(self, trainer: Trainer, states: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return this callback's saved state. The key includes the save interval, which may have changed."""
        keys = [super().state_key, self._lightning_key]
        if self.monitor:
            metric = self._generate_state_key(monitor=self.monitor, mode=self.mode).partition("{")[2][:-1]
            taken_keys = {other.state_key for other in trainer.checkpoint_callbacks}
            keys += [key for key in states if key not in taken_keys and f"{{{metric}," in str(key)]
        return next((states[key] for key in keys if states.get(key)), {})

    def _read_best_scores(self, paths: Iterable[str]) -> dict[str, float]:
        """Read the scores of files that became the best after the ranking was saved, under a fixed name."""
        return {
            path: metadata.score
            for path in paths
            if (metadata := RunMetadata.read(path)).score is not None
            and (metadata.monitor, metadata.mode) == (self.monitor, self.mode)
            and metadata.best == get_relative_name(path, self.directory)
        }

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        other_keys = [other.state_key for other in trainer.checkpoint_callbacks if other is not self]
        self._state_key = super().state_key if self._lightning_key in other_keys else self._lightning_key
