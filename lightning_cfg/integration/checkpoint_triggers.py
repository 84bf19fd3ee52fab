"""When ``PoolCheckpoint`` saves: ``ModelCheckpoint``'s triggers, without stale scores."""

import time
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_cfg.integration.namespaces import DualNamespaceModelCheckpoint
from lightning_cfg.integration.save_pipeline import get_save_pipeline


class TriggeredCheckpoint(DualNamespaceModelCheckpoint):
    """Replaces ``ModelCheckpoint``'s hooks with calls of ``_save_ranked`` and ``_save_unranked``.

    A checkpoint is ranked only by a score that was logged since the current batch began. If a save is due
    without one, the state is saved unranked, and the next state that has a score is ranked.

    Attributes:
        is_active: Whether a fit has acquired the directory and has not ended.
    """

    is_active = False
    _has_trained = False
    _stale_score: object = None
    _previous_step_count: int | None = None
    _ranked_state_id = 0
    _saved_state_id = 0

    def _save_ranked(self, trainer: Trainer) -> None:
        """Save the state as the last checkpoint and, if its score qualifies, as one of the top k."""
        raise NotImplementedError

    def _save_unranked(self, trainer: Trainer, *, is_due: bool = False) -> None:
        """Save the state as the last checkpoint. ``is_due`` is true if a trigger requested this save."""
        raise NotImplementedError

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._saved_state_id = get_state_id(trainer)
        if self._previous_step_count is None:
            self._previous_step_count = _get_step_count(trainer)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.is_active:
            get_save_pipeline(trainer).finish_writes(block=False)
            # Logging a metric replaces its tensor. `callback_metrics` would recompute every metric.
            self._stale_score = trainer._logger_connector._callback_metrics.get(self.monitor or "")

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self.is_active:
            return
        if not self._has_trained:
            get_save_pipeline(trainer).begin_writing()
            self._has_trained = True
        if not self._has_step_trigger:
            return
        if self._is_step_save_due(trainer):
            self._handle_trigger(trainer)
        # A fit that stops within an epoch is saved here, since a later checkpoint counts that epoch as done.
        if trainer.global_step == trainer.max_steps or (
            trainer.should_stop and trainer.fit_loop._can_stop_early
        ):
            self._save_if_changed(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.is_active or trainer.sanity_checking:
            return
        if not self._should_save_on_train_epoch_end(trainer):
            if self._is_epoch_save_due(trainer) or self._defer_save_until_validation:
                self._handle_trigger(trainer, requires_metric=True, is_due=self._is_epoch_save_due(trainer))
        elif self._defer_save_until_validation and self._has_step_trigger and not trainer.is_last_batch:
            self._handle_trigger(trainer, is_due=False)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.is_active:
            return
        is_epoch_due = self._is_epoch_save_due(trainer)
        if is_epoch_due and self._should_save_on_train_epoch_end(trainer):
            self._handle_trigger(trainer, requires_metric=True)
        elif self._defer_save_until_validation:
            has_validated = trainer.fit_loop.epoch_loop.val_loop._has_run
            self._handle_trigger(trainer, requires_metric=has_validated, is_due=False)
        if is_epoch_due:
            self._save_if_changed(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_active:
            self._save_if_changed(trainer)
            get_save_pipeline(trainer).finish_writes()

    @override
    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Tensor]:
        metrics = super()._monitor_candidates(trainer)
        if not trainer.global_step and not metrics["step"]:  # Otherwise all saves of an epoch share a name.
            metrics["step"] = torch.tensor(_get_step_count(trainer))
        return metrics

    @property
    def _has_step_trigger(self) -> bool:
        return self._every_n_train_steps >= 1 or self._train_time_interval is not None

    def _is_epoch_save_due(self, trainer: Trainer) -> bool:
        return self._every_n_epochs >= 1 and (trainer.current_epoch + 1) % self._every_n_epochs == 0

    def _is_step_save_due(self, trainer: Trainer) -> bool:
        step_count = _get_step_count(trainer)
        if step_count == self._previous_step_count:  # Gradients are being accumulated.
            return False
        self._previous_step_count = step_count
        if self._train_time_interval is None:
            return step_count % self._every_n_train_steps == 0
        now = time.monotonic()
        elapsed_seconds = now - (self._last_time_checked or now)
        is_due = trainer.strategy.broadcast(elapsed_seconds >= self._train_time_interval.total_seconds())
        if is_due:
            self._last_time_checked = now
        return is_due

    def _handle_trigger(
        self, trainer: Trainer, *, requires_metric: bool = False, is_due: bool = True
    ) -> None:
        """Rank the state if it has a score, and otherwise defer the ranking.

        Args:
            trainer: The Trainer.
            requires_metric: Whether Lightning reports a metric that was never logged.
            is_due: False if this call only retries a deferred ranking.
        """
        if self._ranked_state_id == get_state_id(trainer):
            return
        is_ranking = self.monitor is not None and self.save_top_k != 0
        score = trainer.callback_metrics.get(self.monitor or "") if is_ranking else None
        if not is_ranking or (requires_metric if score is None else score is not self._stale_score):
            self._defer_save_until_validation = is_ranking and score is None and self._has_step_trigger
            self._save_ranked(trainer)
            if score is not None or not is_ranking:
                self._ranked_state_id = get_state_id(trainer)
        elif is_due:
            self._defer_save_until_validation = True
            self._save_unranked(trainer, is_due=True)

    def _save_if_changed(self, trainer: Trainer) -> None:
        if self._saved_state_id != get_state_id(trainer):
            self._save_unranked(trainer)


def get_state_id(trainer: Trainer) -> int:
    """Return a counter that advances whenever the weights may have changed."""
    return (
        trainer.global_step if trainer.lightning_module.automatic_optimization else _get_batch_count(trainer)
    )


def _get_step_count(trainer: Trainer) -> int:
    """Return the global step, or the batch count if a module steps raw optimizers, which leave it at 0."""
    return trainer.global_step or get_state_id(trainer)


def _get_batch_count(trainer: Trainer) -> int:
    batch_totals: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(batch_totals.processed)
