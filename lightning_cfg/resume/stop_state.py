"""Undo what Lightning does when a fit stops in the middle of an epoch.

It validates out of schedule and runs ``on_train_epoch_end`` before the last checkpoint is saved. That
checkpoint therefore also holds the state from before, to which a resume returns.
"""

import copy
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    LearningRateMonitor,
    ModelPruning,
    ProgressBar,
    Timer,
)

from lightning_cfg.integration.loop_position import is_user_object, overrides_hook
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.trainer_context import get_callbacks
from lightning_cfg.resume.state_codec import (
    UnsupportedStateError,
    decode_state,
    encode_state,
    get_tensor_bytes,
    is_dense_tensor,
)

#: Tensors beyond this total are only checksummed, so a change in them is reported and not undone.
MAX_COPIED_BYTES = 256 << 20

_STOP_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_validation_end")
_STOPPING_SETTINGS = ("patience", "min_delta", "stopping_threshold", "divergence_threshold", "check_finite")


class StopState:
    """The state of the weights, schedulers and callbacks at the batch at which a fit stops."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._callbacks: dict[str, Any] = {}
        for callback in get_callbacks(trainer):
            # The files that were ranked exist, and the time has passed.
            if not is_lightning_instance(callback, Checkpoint, Timer) and (state := callback.state_dict()):
                with suppress(UnsupportedStateError):
                    self._callbacks[callback.state_key] = encode_state(state)
        self._schedulers = [
            copy.deepcopy(item.scheduler.state_dict()) for item in trainer.lr_scheduler_configs
        ]
        self._rates = encode_state(
            [[group.get("lr") for group in item.param_groups] for item in trainer.optimizers]
        )
        self._tensors: dict[str, tuple[int, torch.Tensor | None]] = {}
        byte_count = 0
        for name, tensor, is_complete in self._iter_tensors() if _may_change_weights(trainer) else ():
            byte_count += tensor.nbytes
            is_copied = is_complete and byte_count <= MAX_COPIED_BYTES
            self._tensors[name] = (
                zlib.crc32(get_tensor_bytes(tensor)),
                tensor.to("cpu", copy=True) if is_copied else None,
            )

    def encode(self) -> tuple[dict[str, Any], list[str]]:
        """Return the data for ``rewind_checkpoint``, and the names of the changed tensors that it lacks."""
        changed = {
            name: self._tensors[name][1]
            for name, tensor, _ in (self._iter_tensors() if self._tensors else ())
            if name in self._tensors and zlib.crc32(get_tensor_bytes(tensor)) != self._tensors[name][0]
        }
        data = {
            "callbacks": self._callbacks,
            "lr_schedulers": self._schedulers,
            "rates": self._rates,
            "state_dict": {name: tensor for name, tensor in changed.items() if tensor is not None},
        }
        return data, [name for name, tensor in changed.items() if tensor is None]

    def _iter_tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Yield each name, this rank's tensor, and whether a checkpoint holds that tensor as it is."""
        model = self._trainer.lightning_module
        is_sharded = self._trainer.strategy.restore_checkpoint_after_setup
        for named in (
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        ):
            for name, value in named:
                if not torch.nn.parameter.is_lazy(value):
                    tensor = (value.to_local() if hasattr(value, "to_local") else value).detach()
                    if is_dense_tensor(tensor):
                        yield name, tensor, not is_sharded


def rewind_checkpoint(trainer: Trainer, checkpoint: dict[str, Any], data: Mapping[str, Any]) -> None:
    """Put the state from ``StopState.encode`` into a checkpoint that is about to be restored."""
    checkpoint["callbacks"].update(decode_state(data["callbacks"]))
    checkpoint["lr_schedulers"] = list(data["lr_schedulers"])
    weights = checkpoint.get("state_dict", {})
    weights.update({name: tensor for name, tensor in data["state_dict"].items() if name in weights})
    # A sharding strategy has loaded the optimizers by now.
    if trainer.strategy.restore_checkpoint_after_setup:
        all_groups = [optimizer.param_groups for optimizer in trainer.optimizers]
    else:
        all_groups = [state["param_groups"] for state in checkpoint["optimizer_states"]]
    for groups, rates in zip(
        all_groups, decode_state(data["rates"], trainer.strategy.root_device), strict=False
    ):
        for group, rate in zip(groups, rates, strict=False):
            if rate is not None:
                group["lr"] = rate


def get_early_stopping_settings(trainer: Trainer) -> dict[str, Any]:
    """Return the settings of each ``EarlyStopping`` callback, by ``state_key``."""
    return {
        callback.state_key: [repr(getattr(callback, name)) for name in _STOPPING_SETTINGS]
        for callback in get_callbacks(trainer)
        if is_lightning_instance(callback, EarlyStopping)
    }


def restore_early_stop(trainer: Trainer, saved_settings: Mapping[str, Any]) -> str | None:
    """Set ``should_stop`` if an unchanged ``EarlyStopping`` had stopped the run, and return its reason."""
    reason, settings = None, get_early_stopping_settings(trainer)
    for callback in get_callbacks(trainer):
        if not is_lightning_instance(callback, EarlyStopping) or not callback.stopping_reason.value:
            continue
        if saved_settings.get(callback.state_key) == settings[callback.state_key]:
            trainer.should_stop = True
            reason = callback.stopping_reason_message or callback.stopping_reason.name
        else:
            callback.stopping_reason, callback.stopping_reason_message = (
                type(callback.stopping_reason)(0),
                None,
            )
    return reason


def _may_change_weights(trainer: Trainer) -> bool:
    receivers = [
        receiver
        for receiver in (trainer.lightning_module, *get_callbacks(trainer))
        if (is_user_object(receiver) or is_lightning_instance(receiver, ModelPruning))
        and not is_lightning_instance(receiver, Checkpoint, EarlyStopping, LearningRateMonitor, ProgressBar)
    ]
    return trainer.is_global_zero and any(
        overrides_hook(item, name) for item in receivers for name in _STOP_HOOKS
    )
