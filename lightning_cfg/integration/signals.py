"""End a fit after a signal in the way that Lightning and its launchers expect."""

import signal
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM


def save_with_model_checkpoints(trainer: Trainer) -> str | None:
    """Update ``last.ckpt`` of each ``ModelCheckpoint`` that keeps one, and return one of the paths."""
    path = None
    for callback in trainer.checkpoint_callbacks:
        if is_lightning_instance(callback, ModelCheckpoint) and callback.save_last is True:
            callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
            path = callback.last_model_path
    return path


def stop_observing_ranks(trainer: Trainer) -> None:
    """Keep the subprocess launcher from killing rank zero when another rank exits with an error status."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def raise_sigterm_exit(trainer: Trainer) -> NoReturn:
    """Raise Lightning's ``SystemExit`` for SIGTERM, with the conventional exit status in place of 0."""
    trainer._signal_connector.received_sigterm = True
    namespace_index = 0 if isinstance(trainer, Trainer) else 1
    raise get_counterparts(SIGTERMException)[namespace_index](SIGTERM_EXIT_STATUS)
