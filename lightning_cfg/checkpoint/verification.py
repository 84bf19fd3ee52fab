"""Verify every checksum of a checkpoint. Imports no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_cfg.checkpoint.reader.byte_source import CorruptionError
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile, open_checkpoint
from lightning_cfg.checkpoint.reader.sharded import Chunk
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage, StoredTensor, iter_placeholders
from lightning_cfg.checkpoint.reader.stored_weights import ProgressCallback
from lightning_cfg.checkpoint.reader.torch_zip import PICKLE_MEMBER, TorchArchive
from lightning_cfg.checkpoint.record import resolve_checkpoint_path
from lightning_cfg.utils.filesystem import PathLike


class VerificationResult(NamedTuple):
    """The result of a successful verification.

    Attributes:
        byte_count: The number of tensor bytes that were read.
        has_checksums: False if some tensors have no checksum, so that only the structure was verified. That
            is the case in a safetensors file, and after ``torch.serialization.set_crc32_options(False)``.
    """

    byte_count: int
    has_checksums: bool


def verify_checkpoint(path: PathLike, *, progress: ProgressCallback | None = None) -> VerificationResult:
    """Read an entire checkpoint and verify its CRC-32 checksums, in constant memory.

    Args:
        path: A checkpoint file, a sharded checkpoint, or a run directory for its last checkpoint. It can be
            any fsspec URL. The tensor store entries of an incremental checkpoint are verified too.
        progress: Called with the number of verified bytes and the total number.

    Returns:
        The number of tensor bytes, and whether the format has checksums.

    Raises:
        CorruptCheckpointError: If the checkpoint is truncated or altered. The message names the tensor.
        CheckpointError: If the checkpoint is missing or has an unsupported format, or the filesystem fails.

    Example:
        >>> verify_checkpoint("runs/base/last.ckpt").has_checksums
        True
    """
    with open_checkpoint(resolve_checkpoint_path(path)) as file:
        return verify_file(file, progress=progress)


def verify_file(
    file: CheckpointFile, *, progress: ProgressCallback | None = None, rank: int = 0, world_size: int = 1
) -> VerificationResult:
    """Verify an open checkpoint, or the share of its tensors that belongs to ``rank``."""
    all_parts = _list_tensor_data(file)
    parts = all_parts[rank::world_size]
    sizes = [part.location.size if isinstance(part, Chunk) else part.nbytes for part in parts]
    byte_count, total_bytes, has_checksums = 0, sum(sizes), True
    with file.translate_errors():
        for part, size in zip(parts, sizes, strict=True):
            if isinstance(part, Chunk):
                with part.open_tensor() as tensor:
                    assert tensor.storage is not None
                    has_checksums &= _verify_storage(tensor.storage)
            else:
                has_checksums &= _verify_storage(part)
            byte_count += size
            if progress is not None:
                progress(byte_count, total_bytes)
        if file.archive is not None and rank == 0:
            verified_names = {part.key for part in all_parts if isinstance(part, StoredStorage)}
            verify_members(file.archive, skipped_names={PICKLE_MEMBER, *verified_names})
    return VerificationResult(byte_count, has_checksums)


def verify_members(archive: TorchArchive, skipped_names: set[str] | None = None) -> None:
    """Verify the headers and the members of an archive, or raise ``CorruptionError``."""
    archive.check_headers()
    for name in archive.member_sizes.keys() - (skipped_names or set()):
        for _ in iter_member_chunks(archive, name):
            pass


def iter_member_chunks(archive: TorchArchive, name: str) -> Iterator[bytearray]:
    """Yield the verified bytes of a member in a reused buffer, or raise ``CorruptionError``."""
    try:
        yield from archive.locate_member(name).iter_chunks()
    except CorruptionError as error:
        raise CorruptionError(f"{archive.describe_member(name)} is corrupt: {error}") from None


def _verify_storage(storage: StoredStorage) -> bool:
    """Read a storage, and return whether it has a checksum."""
    for _ in storage.iter_chunks():
        pass
    return isinstance(storage.container, TorchArchive) and storage.container.has_checksums


def _list_tensor_data(file: CheckpointFile) -> list[StoredStorage | Chunk]:
    parts: list[StoredStorage | Chunk] = []
    for _, value in iter_placeholders(file.contents):
        if isinstance(value, StoredStorage):
            parts.append(value)
        elif isinstance(value, StoredTensor) and value.kind == "sharded":
            parts += value.parts
    return list(dict.fromkeys(parts))
