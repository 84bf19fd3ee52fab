"""Replace the placeholders of a checkpoint with the values that restricted ``torch.load`` would build.

``torch.load(weights_only=True)`` verifies no checksum, and rejects a file for one ``Path`` among its
hyperparameters, which a resume does not use. Placeholders in ``safe_globals`` cannot make it accept every
such file: it fills only exact lists and dicts, and rejects some modules and opcodes whatever is allowed.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch._weights_only_unpickler import _get_allowed_globals, _get_user_allowed_globals

from lightning_cfg.checkpoint.reader.byte_source import ReadError
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile, open_checkpoint
from lightning_cfg.checkpoint.reader.numpy_values import build_numpy_value
from lightning_cfg.checkpoint.reader.stored_values import (
    StandIn,
    StoredStorage,
    StoredTensor,
    iter_placeholders,
)
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.utils.filesystem import PathLike
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import KeyPath, format_path

HYPERPARAMETER_KEYS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
_PLAIN_TORCH_VALUES = ("torch.Size", "torch.device", "torch.serialization._get_layout")


def read_checkpoint(path: PathLike, *, mmap: bool = False) -> dict[str, Any]:
    """Return the verified content of a checkpoint on the CPU. Hyperparameters may hold ``StandIn`` objects.

    Raises:
        CorruptCheckpointError: If a checksum does not match.
        CheckpointError: If another entry holds an object that neither torch nor the user has allowed.
    """
    with open_checkpoint(path) as file, defer_garbage_collection():
        restorer = EntryRestorer(file, TensorReader(file, mmap=mmap))
        return {key: restorer.restore_entry(key) for key in file.contents}


class EntryRestorer:
    """Restores the top-level entries of a checkpoint."""

    def __init__(self, file: CheckpointFile, reader: TensorReader) -> None:
        self._file = file
        self._reader = reader
        # Each has its own memo, so that a value that is shared with the hyperparameters is still checked.
        self._strict_restorer = ValueRestorer(reader)
        self._inert_restorer = _InertRestorer(reader)

    def restore_entry(self, key: Any) -> Any:
        """Return an entry. If hyperparameters hold a disallowed object, their objects stay placeholders."""
        value = self._file.contents[key]
        placeholders = [placeholder for _, placeholder in iter_placeholders(value)]
        self._reader.prefetch(item for item in placeholders if isinstance(item, StoredTensor))
        restorer = self._strict_restorer
        if key in HYPERPARAMETER_KEYS and not all(
            item.name in restorer.allowed_globals for item in placeholders if isinstance(item, StandIn)
        ):
            restorer = self._inert_restorer
        with self._file.translate_errors():
            return restorer.restore_value(value, (key,))


class ValueRestorer:
    """Builds NumPy data and what restricted ``torch.load`` would, and raises ``ReadError`` otherwise."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self.allowed_globals: dict[str, Any] = {**_get_user_allowed_globals(), **_get_allowed_globals()}  # type: ignore[no-untyped-call]
        self._memo: dict[int, Any] = {}

    def restore_value(self, value: Any, path: KeyPath) -> Any:
        """Return ``value`` without placeholders. ``path`` is its position, for error messages."""
        if id(value) not in self._memo:
            if isinstance(value, StoredTensor):
                self._memo[id(value)] = self._restore_tensor(value, path)
            elif isinstance(value, StandIn):
                self._memo[id(value)] = self._restore_object(value, path)
            elif isinstance(value, StoredStorage):
                self._memo[id(value)] = self._reader.read_typed_storage(value)
            elif isinstance(value, dict | list):
                # It is memoized before it is filled, because it can contain itself.
                container = self._memo[id(value)] = type(value)()
                if isinstance(value, dict):
                    self._fill_object(container, value, [], getattr(value, "__dict__", None), path)
                else:
                    self._fill_object(container, {}, value, None, path)
            elif isinstance(value, tuple | set | frozenset):
                members = (self.restore_value(member, (*path, index)) for index, member in enumerate(value))
                self._memo[id(value)] = type(value)(members)
            else:
                return value
        return self._memo[id(value)]

    def _restore_tensor(self, stored: StoredTensor, path: KeyPath) -> Any:
        if stored.kind == "subclass":
            return self.restore_value(stored.parts[1], path)
        tensor = self._reader.read(stored)
        _set_attributes(tensor, self.restore_value(stored.attributes, path))
        return tensor

    def _restore_object(self, placeholder: StandIn, path: KeyPath) -> Any:
        if (numpy_value := build_numpy_value(placeholder)) is not None:
            return numpy_value
        if placeholder.name not in self.allowed_globals:
            raise ReadError(
                f"{format_path(path)} holds a {placeholder.name}, which restricted loading does not build. "
                f"If you trust the file, call torch.serialization.add_safe_globals([{placeholder.name}]) "
                "first, or resume with weights_only=False."
            )
        target = self.allowed_globals[placeholder.name]
        if placeholder.args is None:
            return target
        args, kwargs = (
            self.restore_value(placeholder.args, path),
            self.restore_value(placeholder.kwargs, path),
        )
        instance = target.__new__(target, *args, **kwargs) if placeholder.is_uninitialized else target(*args)
        self._memo[id(placeholder)] = instance
        self._fill_object(instance, placeholder.items, placeholder.elements, placeholder.state, path)
        return instance

    def _fill_object(
        self, instance: Any, items: dict[Hashable, Any], elements: list[Any], state: Any, path: KeyPath
    ) -> None:
        for key, item in items.items():
            instance[self.restore_value(key, path)] = self.restore_value(item, (*path, key))
        if elements:
            instance.extend([self.restore_value(item, (*path, index)) for index, item in enumerate(elements)])
        if state is None:
            return
        if not isinstance(instance, dict) and type(instance) not in self.allowed_globals.values():
            raise ReadError(
                f"{format_path(path)} holds a {type(instance).__qualname__}, whose state restricted loading "
                "does not set. If you trust the file, pass that class to "
                "torch.serialization.add_safe_globals first."
            )
        if hasattr(instance, "__setstate__"):
            instance.__setstate__(self.restore_value(state, path))
        else:
            _set_attributes(instance, self.restore_value(state, path))


class _InertRestorer(ValueRestorer):
    """Builds tensors and torch's plain values, and keeps the placeholder of every other object."""

    def _restore_tensor(self, stored: StoredTensor, path: KeyPath) -> Any:
        return stored if stored.kind == "subclass" else super()._restore_tensor(stored, path)

    def _restore_object(self, placeholder: StandIn, path: KeyPath) -> Any:
        is_dtype = isinstance(self.allowed_globals.get(placeholder.name), torch.dtype)
        if is_dtype or placeholder.name in _PLAIN_TORCH_VALUES:
            return super()._restore_object(placeholder, path)
        return placeholder


def _set_attributes(target: Any, state: Any) -> None:
    """Apply pickle's default state: a dict of attributes, or that and a dict of slots."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)
