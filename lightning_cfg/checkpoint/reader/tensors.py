"""Read the tensors of an open checkpoint."""

import functools
import math
import mmap as memory_map
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from zlib_ng.zlib_ng import crc32

from lightning_cfg.checkpoint.reader.buffers import get_storage_memory, read_storages
from lightning_cfg.checkpoint.reader.byte_source import ByteRange, ByteSource, UnsupportedContentError
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage, StoredTensor, get_item_size
from lightning_cfg.errors import CheckpointError

_CPU = torch.device("cpu")
_MAX_STAGING_BYTES = 64 << 20


class TensorReader:
    """Converts the ``StoredTensor`` placeholders of a file to tensors, which outlive the open file.

    Args:
        file: An open checkpoint.
        mmap: Map the file instead of reading it. Writing to a tensor never changes the file, but
            overwriting the file in place changes the tensors. Sharded tensors are always copied.
        verify_mapped: Verify the checksums of mapped storages too, which reads all their pages. Storages
            that are copied are always verified.
        device: The device of the tensors, by default the CPU. Only a few are in host memory at a time.
    """

    def __init__(
        self,
        file: CheckpointFile,
        *,
        mmap: bool = False,
        verify_mapped: bool = True,
        device: torch.device | None = None,
    ) -> None:
        if mmap and not file.is_local:
            raise CheckpointError(
                f"mmap=True requires a local file, but {file.name} is not on a local disk. Download the "
                "file, or pass mmap=False."
            )
        self._file = file
        self._mmap = mmap
        self._verify_mapped = verify_mapped
        self._device = device or _CPU
        self._mappings: dict[ByteSource, memory_map.mmap] = {}
        self._storages: dict[StoredStorage, torch.UntypedStorage] = {}
        self._assembled_tensors: dict[StoredTensor, torch.Tensor] = {}

    def prefetch(self, tensors: Iterable[StoredTensor]) -> None:
        """Read the storages of many tensors in parallel, so that ``read`` finds them in memory."""
        with self._file.translate_errors():
            self._fetch_storages(storage for tensor in tensors for storage in _iter_storages(tensor))

    def read(self, stored: StoredTensor) -> torch.Tensor:
        """Return a new tensor object. Tensors that share a storage in the file share one in memory."""
        try:
            tensor = self._build_tensor(stored)
            if stored.is_parameter:
                return torch.nn.Parameter(tensor, stored.requires_grad)
            return tensor.requires_grad_() if stored.requires_grad else tensor
        except Exception:
            with self._file.translate_errors():  # Entering it for every tensor would cost more than the read.
                raise

    def read_uncached(self, stored: StoredTensor) -> torch.Tensor:
        """Return a CPU tensor that this reader neither caches nor shares, to stream through a file."""
        return self._make_cpu_reader(mmap=self._mmap).read(stored)

    def read_typed_storage(self, stored: StoredStorage) -> torch.TypedStorage:
        """Return a storage in the form that torch's rebuild functions take."""
        with self._file.translate_errors():
            return torch.TypedStorage(  # type: ignore[no-untyped-call]
                wrap_storage=self._get_storage(stored), dtype=_resolve_dtype(stored.dtype), _internal=True
            )

    def _make_cpu_reader(self, *, mmap: bool) -> "TensorReader":
        return TensorReader(self._file, mmap=mmap, verify_mapped=self._verify_mapped)

    def _get_storage(self, stored: StoredStorage) -> torch.UntypedStorage:
        if stored not in self._storages:
            self._fetch_storages([stored])
        return self._storages[stored]

    def _fetch_storages(self, storages: Iterable[StoredStorage]) -> None:
        pending = deque(stored for stored in dict.fromkeys(storages) if stored not in self._storages)
        while pending:
            remaining_bytes = math.inf if self._device == _CPU else _MAX_STAGING_BYTES
            batch, read_requests = {}, []
            while pending and remaining_bytes > 0:
                stored = pending.popleft()
                byte_range = stored.locate_bytes()
                remaining_bytes -= byte_range.size
                if self._mmap and byte_range.size and byte_range.offset % get_item_size(stored.dtype) == 0:
                    batch[stored] = self._map_storage(stored, byte_range)
                else:
                    read_requests.append((stored, byte_range))
            batch.update(read_storages(read_requests))
            # Entire storages are moved, so that views stay views.
            self._storages.update(
                {stored: _move_storage(data, self._device) for stored, data in batch.items()}
            )

    def _map_storage(self, stored: StoredStorage, byte_range: ByteRange) -> torch.UntypedStorage:
        if byte_range.source not in self._mappings:
            self._mappings[byte_range.source] = byte_range.source.map_file()
        mapping = self._mappings[byte_range.source]
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=byte_range.size, offset=byte_range.offset)
        storage = data.untyped_storage()
        if self._verify_mapped and byte_range.checksum is not None:
            stored.check_checksum(byte_range, crc32(get_storage_memory(storage)))
        return storage

    def _build_tensor(self, stored: StoredTensor) -> torch.Tensor:
        match stored.kind, stored.storage:
            case "dense", StoredStorage() as storage:
                tensor = torch.empty(0, dtype=_resolve_dtype(stored.dtype), device=self._device)
                tensor.set_(self._get_storage(storage), stored.offset, stored.shape, stored.stride)
                if stored.parts:
                    torch._utils.set_tensor_metadata(tensor, dict.fromkeys(stored.parts, True))  # type: ignore[no-untyped-call]
                return tensor
            case "meta", _:
                dtype = _resolve_dtype(stored.dtype)
                return torch.empty_strided(stored.shape, stored.stride, dtype=dtype, device="meta")
            case _ if self._device != _CPU:
                return self._make_cpu_reader(mmap=self._mmap)._build_tensor(stored).to(self._device)
            case "quantized", StoredStorage() as storage:
                return self._build_quantized_tensor(stored, storage)
            case "sparse", _:
                return self._build_sparse_tensor(stored)
            case "sharded", _:
                if stored not in self._assembled_tensors:
                    self._assembled_tensors[stored] = self._assemble_chunks(stored)
                return self._assembled_tensors[stored].detach()
        raise UnsupportedContentError(
            f"it holds a {stored.parts[0]}, a tensor subclass that only its own code can restore. "
            "Convert it to a plain tensor before saving, or read the file with torch.load."
        )

    def _build_quantized_tensor(self, stored: StoredTensor, storage: StoredStorage) -> torch.Tensor:
        scheme, *settings = stored.parts
        settings = [self._build_tensor(item) if isinstance(item, StoredTensor) else item for item in settings]
        view = (self.read_typed_storage(storage), stored.offset, stored.shape, stored.stride)
        tensor: torch.Tensor = torch._utils._rebuild_qtensor(  # type: ignore[no-untyped-call]
            *view, (vars(torch).get(scheme), *settings), False, None
        )
        return tensor

    def _build_sparse_tensor(self, stored: StoredTensor) -> torch.Tensor:
        layout, is_coalesced, *parts = stored.parts
        *indices, values = map(self._build_tensor, parts)
        # With unchecked indices, a file could make later operations write out of bounds.
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                indices[0],
                values,
                stored.shape,
                device="cpu",
                is_coalesced=is_coalesced,
                check_invariants=True,
            )
        return torch.sparse_compressed_tensor(
            indices[0],
            indices[1],
            values,
            stored.shape,
            layout=vars(torch)[layout],
            device="cpu",
            check_invariants=True,
        )

    def _assemble_chunks(self, stored: StoredTensor) -> torch.Tensor:
        tensor = torch.zeros(stored.shape, dtype=_resolve_dtype(stored.dtype), device="cpu")
        for chunk in stored.parts:
            bounds = zip(chunk.offsets, chunk.shape, strict=True)
            block = tuple(slice(start, start + size) for start, size in bounds)
            with chunk.open_tensor() as chunk_tensor:
                # A mapping avoids a second copy of the chunk.
                tensor[block] = self._make_cpu_reader(mmap=self._file.is_local)._build_tensor(chunk_tensor)
        return tensor


def _move_storage(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    if device == _CPU:
        return storage
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage).to(device).untyped_storage()


def _iter_storages(tensor: StoredTensor) -> Iterator[StoredStorage]:
    if tensor.storage is not None:
        yield tensor.storage
    for part in tensor.parts:
        if isinstance(part, StoredTensor):
            yield from _iter_storages(part)


@functools.cache
def _resolve_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # `getattr` would import torch's lazy submodules.
    # Bounds were checked with `get_item_size`, so torch must agree with it.
    if not isinstance(dtype, torch.dtype) or dtype.itemsize != get_item_size(name):
        raise UnsupportedContentError(f"it holds a tensor of the unknown dtype {name!r}. Upgrade torch.")
    return dtype
