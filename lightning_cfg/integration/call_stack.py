"""Read from Lightning's stack frames what it does not pass to callbacks.

The frames are visible only in the thread that runs the Trainer. Prefer the values on ``TrainerContext``,
which are read once per call.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.trainer.call import _interrupt
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance


def get_checkpoint_path(trainer: Trainer) -> str | None:
    """Return the checkpoint that this call loads. ``trainer.ckpt_path`` is set only after loading."""
    arguments = find_frame_locals(Trainer._run)
    path = arguments["ckpt_path"] if arguments else trainer.ckpt_path
    return os.fspath(path) if path else None


def find_trainer_resolving_checkpoint() -> Trainer | None:
    """Return the Trainer that is resolving ``ckpt_path="best"``, which precedes every hook."""
    arguments = find_frame_locals(_CheckpointConnector._parse_ckpt_path)
    return arguments["self"].trainer if arguments else None


def is_handling_exception() -> bool:
    """Return whether the ``on_exception`` hooks are running. ``trainer.interrupted`` stays true later."""
    return find_frame_locals(_interrupt) is not None


def find_spawning_trainer() -> Trainer | None:
    """Return the Trainer that is being pickled for spawned workers. No hook runs in their parent."""
    arguments = find_frame_locals(_MultiProcessingLauncher.launch) if get_spawning_popen() else None
    return arguments["trainer"] if arguments else None


def is_trial_run(trainer: Trainer) -> bool:
    """Return whether this fit is a ``fast_dev_run`` or a Tuner run."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    finders = [
        callback
        for callback in callbacks
        if is_lightning_instance(callback, BatchSizeFinder, LearningRateFinder)
    ]
    return bool(trainer.fast_dev_run) or any(finder._early_exit for finder in finders)  # type: ignore[attr-defined]


def find_frame_locals(function: Callable[..., Any]) -> Mapping[str, Any] | None:
    """Return the local variables of the innermost running call of a Lightning function, or None."""
    codes = [inspect.unwrap(counterpart).__code__ for counterpart in get_counterparts(function)]
    frame = inspect.currentframe()
    while frame is not None and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return None if frame is None else frame.f_locals
