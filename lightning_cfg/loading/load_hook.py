"""Run a model's ``on_load_checkpoint`` hook, and then load its weights, as Lightning does."""

from collections import UserDict, deque
from typing import Any

import torch
from torch import nn

from lightning_cfg.checkpoint.compare import are_settings_equal
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.materialization import EntryRestorer, ValueRestorer
from lightning_cfg.checkpoint.reader.stored_values import StoredTensor
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError, LightningCfgError, format_name_list
from lightning_cfg.loading.state_dict_loading import get_entries, has_other_shape
from lightning_cfg.params.wrappers import strip_wrappers

_HOOK_NAME = "on_load_checkpoint"
_DEFAULT_HOOK_QUALNAME = f"CheckpointHooks.{_HOOK_NAME}"


class StructureChangedError(Exception):
    """The hook changed a model that already had the recorded structure, so the weights no longer fit it."""


def has_load_hook(model: Any) -> bool:
    """Return whether the class of ``model`` overrides ``on_load_checkpoint``."""
    hook = getattr(type(model), _HOOK_NAME, None)
    return callable(hook) and getattr(hook, "__qualname__", "") != _DEFAULT_HOOK_QUALNAME


def call_load_hook(model: Any, file: CheckpointFile) -> dict[str, Any]:
    """Call the hook, and return the state dict entries afterwards. Unread entries are still placeholders."""
    checkpoint = _LazyCheckpoint(file)
    try:
        model.on_load_checkpoint(checkpoint)
    except LightningCfgError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{type(model).__name__}.{_HOOK_NAME} raised {error!r} for {file.name}. load() calls it "
            "without a Trainer, as load_from_checkpoint does. Fix the hook, or pass submodule=."
        ) from error
    return get_entries(checkpoint.data)


def run_load_hook(model: nn.Module, file: CheckpointFile) -> None:
    """Run the hook on a model that has the recorded state, and load the weights again.

    Raises:
        StructureChangedError: If the weights do not fit the model afterwards.
    """
    previous_targets = model.state_dict(keep_vars=True)
    sequences = [(value, len(value)) for value in _list_sequence_attributes(model)]
    entries = call_load_hook(model, file)
    for sequence, length in sequences:
        _remove_repeated_items(sequence, length)

    targets = model.state_dict(keep_vars=True)
    misfits = [key for key in previous_targets if key not in targets and strip_wrappers(key) in entries]
    values = {}
    for key, target in targets.items():
        name = strip_wrappers(key)
        if name in entries and not has_other_shape(target, entries[name]):
            values[key] = entries[name]
        elif name in entries or (
            isinstance(target, torch.Tensor) and target is not previous_targets.get(key)
        ):
            misfits.append(key)
    if misfits:
        raise StructureChangedError(format_name_list(misfits, 4))
    _load_values(model, values, targets, file)


def _load_values(
    model: nn.Module, values: dict[str, Any], targets: dict[str, Any], file: CheckpointFile
) -> None:
    from_file = {key: value for key, value in values.items() if isinstance(value, StoredTensor)}
    reader = TensorReader(file, mmap=file.is_local)  # Mapped pages need no second copy of the weights.
    with file.translate_errors():
        restorer = ValueRestorer(TensorReader(file))
        state_dict = type(targets)(
            (
                key,
                reader.read(value)
                if key in from_file
                else restorer.restore_value(value, ("state_dict", key)),
            )
            for key, value in values.items()
        )
    vars(state_dict).update(getattr(targets, "__dict__", {}))  # The version metadata of the current layout.
    try:
        model.load_state_dict(state_dict, strict=False)
    except (LookupError, RuntimeError) as error:
        raise CheckpointError(
            f"Cannot load the state_dict of {file.name} after {_HOOK_NAME}: {error}"
        ) from error


def _list_sequence_attributes(model: nn.Module) -> list[Any]:
    attributes = {id(value): value for module in model.modules() for value in vars(module).values()}
    return [value for value in attributes.values() if isinstance(value, list | deque) and value]


def _remove_repeated_items(sequence: Any, original_length: int) -> None:
    """Remove what the hook appended if the restored sequence already ended with the same items."""
    items = list(sequence)
    appended = items[original_length:]
    if appended and are_settings_equal(items[:original_length][-len(appended) :], appended):
        for _ in appended:
            sequence.pop()


class _LazyCheckpoint(UserDict[Any, Any]):
    """Reads an entry on first access, so that optimizer state is read only if the hook uses it."""

    def __init__(self, file: CheckpointFile) -> None:
        super().__init__()
        self.data.update(file.contents)
        self._restorer = EntryRestorer(file, TensorReader(file))
        self._unread_keys = frozenset(file.contents)

    def __getitem__(self, key: Any) -> Any:
        if key in self._unread_keys and key in self.data:
            self[key] = self._restorer.restore_entry(key)
        return self.data[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._unread_keys -= {key}
        self.data[key] = value
