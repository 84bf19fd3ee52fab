"""Copy a checkpoint into reused host memory, so that training can continue while it is written.

Staging runs the first half of ``torch.save``, the pickling, and copies each storage that the pickle refers
to. The second half runs later. So ties, views, device tags and mutable Python objects are saved exactly as
``torch.save`` would have saved them at the time of staging, and no user code runs on the writer thread.
"""

import io
import mmap
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, BinaryIO

import torch
from torch import UntypedStorage
from torch.storage import TypedStorage

from lightning_cfg.utils.memory import get_available_memory

_ALIGNMENT = 64
# A checkpoint grows slightly between saves, for example by a score. That must not cause a reallocation.
_SPARE_BYTES = 1 << 20


@dataclass
class PickledCheckpoint:
    """A checkpoint's pickle, and the storages that it refers to by their ``torch.save`` key."""

    pickle_data: bytes = b""
    storages: dict[str, UntypedStorage] = field(default_factory=dict)

    def write_to(self, stream: BinaryIO) -> None:
        """Write the file that ``torch.save`` would write."""

        def replay_pickle(pickler: Any, buffer: BinaryIO, _checkpoint: Any) -> None:
            for storage in self.storages.values():
                pickler.persistent_id(storage)  # torch assigns keys in the order of first use.
            buffer.write(self.pickle_data)

        _save_with_dump(None, stream, replay_pickle)

    def unpickle(self) -> dict[str, Any]:
        """Return the checkpoint as a dict whose tensors use ``storages``."""
        checkpoint: dict[str, Any] = _StorageUnpickler(self).load()
        return checkpoint


def pickle_checkpoint(checkpoint: Any) -> PickledCheckpoint:
    """Pickle ``checkpoint`` as ``torch.save`` does. The result refers to the original storages."""
    pickled = PickledCheckpoint()

    def capture_pickle(pickler: Any, _buffer: BinaryIO, value: Any) -> None:
        buffer = io.BytesIO()
        try:
            _StoragePickler(buffer, pickler, pickled.storages).dump(value)
        finally:
            del type(pickler).persistent_id  # Its closure would keep the storages alive until a collection.
        pickled.pickle_data = buffer.getvalue()
        raise _PickleCaptured

    with suppress(_PickleCaptured):
        _save_with_dump(checkpoint, io.BytesIO(), capture_pickle)
    return pickled


def fits_in_memory(byte_count: int) -> bool:
    """Return whether a staging copy of ``byte_count`` bytes leaves half of the available memory free."""
    return 2 * byte_count <= get_available_memory()


class StagingBuffer:
    """One block of host memory that holds the storages of one checkpoint at a time."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._unpin_memory: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def can_hold(self, pickled: PickledCheckpoint) -> bool:
        """Return whether the storages of ``pickled`` fit in this buffer or in the available memory."""
        missing_bytes = _count_bytes(pickled) - len(self._memory or b"")
        return missing_bytes <= 0 or fits_in_memory(missing_bytes)

    def stage_checkpoint(self, pickled: PickledCheckpoint) -> PickledCheckpoint:
        """Return ``pickled`` with copies of its storages, which are valid until the next call."""
        byte_count = _count_bytes(pickled)
        if self._memory is None or len(self._memory) < byte_count:
            self.release_memory()
            # A shared mapping takes no copy-on-write faults after a DataLoader forks its workers.
            self._memory = mmap.mmap(-1, byte_count + _SPARE_BYTES)
        if not self._unpin_memory and any(storage.is_cuda for storage in pickled.storages.values()):
            self._pin_memory(self._memory)
        staged, offset = PickledCheckpoint(pickled.pickle_data), 0
        for key, storage in pickled.storages.items():
            if size := storage.nbytes():
                block = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
                staged.storages[key] = block.untyped_storage().copy_(storage)
            else:
                staged.storages[key] = torch.empty(0, device="cpu").untyped_storage()
            offset += _align_size(size)
        return staged

    def release_memory(self) -> None:
        """Free the memory once no staged checkpoint refers to it."""
        if self._unpin_memory:
            self._unpin_memory()
        self._memory = self._unpin_memory = None

    def _pin_memory(self, memory: mmap.mmap) -> None:
        # `pin_memory=True` would round the size up to a power of two, and never return it to the system.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), 1))  # 1: for every device.
        self._unpin_memory = weakref.finalize(self, runtime.cudaHostUnregister, address)


class _PickleCaptured(Exception):
    """Ends ``torch.save`` before it writes any storage."""


class _StoragePickler(pickle.Pickler):
    """Gives each storage the ID that ``torch_pickler`` assigns, and adds it to ``storages``."""

    def __init__(self, buffer: BinaryIO, torch_pickler: Any, storages: dict[str, UntypedStorage]) -> None:
        super().__init__(buffer, torch.serialization.DEFAULT_PROTOCOL)
        self._torch_pickler, self._storages = torch_pickler, storages

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, (TypedStorage, UntypedStorage)):
            return None
        storage_id = self._torch_pickler.persistent_id(item)
        self._storages[storage_id[2]] = item._untyped_storage if isinstance(item, TypedStorage) else item
        return storage_id


class _StorageUnpickler(pickle.Unpickler):
    def __init__(self, pickled: PickledCheckpoint) -> None:
        super().__init__(io.BytesIO(pickled.pickle_data))
        self._storages = pickled.storages

    def persistent_load(self, storage_id: Any) -> Any:
        _, storage_type, key, *_ = storage_id
        dtype = torch.uint8 if storage_type is UntypedStorage else storage_type._dtype
        return TypedStorage(wrap_storage=self._storages[key], dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def _save_with_dump(value: Any, stream: BinaryIO, dump: Callable[[Any, BinaryIO, Any], None]) -> None:
    """Call ``torch.save`` with a pickler whose ``dump`` calls ``dump(pickler, buffer, value)``."""
    module = ModuleType("staging_pickle")
    vars(module)["Pickler"] = _DelegatingPickler
    torch.save((dump, value), stream, module)


class _DelegatingPickler:
    """The base class of torch's pickler in ``_save_with_dump``."""

    def __init__(self, buffer: BinaryIO, protocol: int) -> None:
        self._buffer = buffer

    def dump(self, function_and_value: tuple[Any, Any]) -> None:
        function, value = function_and_value
        function(self, self._buffer, value)


def _count_bytes(pickled: PickledCheckpoint) -> int:
    return sum(_align_size(storage.nbytes()) for storage in pickled.storages.values())


def _align_size(size: int) -> int:
    return size + -size % _ALIGNMENT
