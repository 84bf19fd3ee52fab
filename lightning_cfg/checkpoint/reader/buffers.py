"""Read and verify storages at the speed of the disk or the page cache."""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from lightning_cfg.checkpoint.reader.byte_source import READ_CHUNK_BYTES, ByteRange
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage

_MADV_POPULATE_WRITE = 23
_MIN_PARALLEL_BYTES = 1 << 18
_CACHE_BLOCK_BYTES = 1 << 19
_MAX_THREAD_COUNT = 8


def get_storage_memory(storage: torch.UntypedStorage) -> memoryview:
    """Return a writable view of a CPU storage. The view does not keep the storage alive."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def read_storages(
    requests: Iterable[tuple[StoredStorage, ByteRange]],
) -> dict[StoredStorage, torch.UntypedStorage]:
    """Read byte ranges into new CPU storages and verify their checksums. Large ones are read in parallel."""
    storages = {}
    parallel_requests = []
    chunks: list[tuple[ByteRange, int, memoryview]] = []
    for stored, byte_range in requests:
        storage = storages[stored] = torch.UntypedStorage(byte_range.size, device="cpu")  # type: ignore[no-untyped-call]
        if not byte_range.size:
            continue
        memory = get_storage_memory(storage)
        if byte_range.size < _MIN_PARALLEL_BYTES or not byte_range.source.is_parallel:
            byte_range.source.read_into(memory, byte_range.offset)
            stored.check_checksum(byte_range, crc32(memory))
            continue
        starts = range(0, byte_range.size, READ_CHUNK_BYTES)
        parallel_requests.append((stored, byte_range, starts))
        chunks += [(byte_range, start, memory[start : start + READ_CHUNK_BYTES]) for start in starts]

    chunk_checksums = iter(_fill_chunks(chunks))
    for stored, byte_range, starts in parallel_requests:
        checksum = 0
        for start in starts:
            chunk_size = min(READ_CHUNK_BYTES, byte_range.size - start)
            checksum = crc32_combine(checksum, next(chunk_checksums), chunk_size)
        stored.check_checksum(byte_range, checksum)
    return storages


def _fill_chunks(chunks: list[tuple[ByteRange, int, memoryview]]) -> list[int]:
    if len(chunks) < 2:
        return list(map(_fill_chunk, chunks))
    with ThreadPoolExecutor(min(_MAX_THREAD_COUNT, os.cpu_count() or 1)) as executor:
        return list(executor.map(_fill_chunk, chunks))


def _fill_chunk(chunk: tuple[ByteRange, int, memoryview]) -> int:
    """Fill the memory of one chunk, and return its CRC-32."""
    byte_range, start, memory = chunk
    if sys.platform == "linux":
        # One call replaces a page fault every 4 KB. Kernels before 5.14 reject it, which is harmless.
        # Huge pages are not a reliable gain: in a virtual machine they can take twice as long.
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        page_address = address - address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + len(memory) - page_address)
        _load_madvise()(ctypes.c_void_p(page_address), length, _MADV_POPULATE_WRITE)
    checksum = 0
    # The checksum of a block is computed while the block is still in the processor's cache.
    for block_start in range(0, len(memory), _CACHE_BLOCK_BYTES):
        block = memory[block_start : block_start + _CACHE_BLOCK_BYTES]
        byte_range.source.read_into(block, byte_range.offset + start + block_start)
        if byte_range.checksum is not None:
            checksum = crc32(block, checksum)
    return checksum


@functools.cache
def _load_madvise() -> Callable[..., int]:
    return ctypes.CDLL(None).madvise
