"""Open a checkpoint without importing torch, running its code or reading its tensors."""

import os
import posixpath
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.checkpoint.reader.byte_source import (
    HTTP_PREFIXES,
    ByteRange,
    CorruptionError,
    OpenFile,
    UnknownSignatureError,
    UnsupportedContentError,
    translate_filesystem_errors,
    translate_read_errors,
)
from lightning_cfg.checkpoint.reader.safetensors_file import read_safetensors
from lightning_cfg.checkpoint.reader.sharded import INDEX_FILE, METADATA_FILE, read_sharded
from lightning_cfg.checkpoint.reader.store_entries import EntryLocator
from lightning_cfg.checkpoint.reader.stored_values import (
    CorruptStorageError,
    StandIn,
    StoredStorage,
    StoredTensor,
    iter_placeholders,
)
from lightning_cfg.checkpoint.reader.torch_zip import ZIP_SIGNATURE, TorchArchive
from lightning_cfg.errors import format_name_list
from lightning_cfg.utils.filesystem import PathLike, is_local, resolve_filesystem, strip_credentials
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

__all__ = ["CheckpointFile", "StandIn", "StoredTensor", "is_checkpoint", "open_checkpoint"]

type FileFormat = Literal["torch", "sharded", "safetensors"]

_LEGACY_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ZIP_END_SIGNATURE = b"PK\x05\x06"
_ZIP_END_RECORD_SIZE = 22
_SIGNATURE_SIZE = 32


@dataclass(frozen=True)
class CheckpointFile:
    """An open checkpoint. ``contents`` outlives it, but tensors can be read only while it is open.

    Attributes:
        name: The path or URL, without credentials.
        format: The file format.
        is_local: Whether the file is on a local filesystem.
        contents: The top-level dict.
        archive: The zip archive, if ``format`` is ``"torch"``.
    """

    name: str
    format: FileFormat
    is_local: bool
    contents: dict[Any, Any]
    archive: TorchArchive | None = None
    _verified_storages: set[StoredStorage] = field(default_factory=set)

    @property
    def is_incremental(self) -> bool:
        """Whether the file needs the tensor store of its run."""
        return self.archive is not None and self.archive.is_incremental

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise a ``CheckpointError`` for any failure, naming the file and the corrupt tensors."""
        with translate_read_errors(self.name):
            try:
                yield
            except CorruptStorageError as error:
                names = format_name_list(self._find_tensor_names(error.storage), 4)
                raise CorruptionError(f"the tensor {names} is corrupt: {error}") from None

    def verify_storage(self, storage: StoredStorage) -> None:
        """Verify the checksum of ``storage``, reading it at most once."""
        if storage not in self._verified_storages:
            if storage.locate_bytes().checksum is not None:
                deque(storage.iter_chunks(), maxlen=0)
            self._verified_storages.add(storage)

    def _find_tensor_names(self, storage: StoredStorage) -> list[str]:
        paths = (
            str(path)
            for path, value in iter_placeholders(self.contents)
            if (value.storage if isinstance(value, StoredTensor) else value) == storage
        )
        return list(dict.fromkeys(paths))


@contextmanager
def open_checkpoint(path: PathLike) -> Iterator[CheckpointFile]:
    """Open a ``torch.save`` file, a sharded checkpoint directory or a safetensors file, on any filesystem.

    In ``contents``, tensors are ``StoredTensor``, and objects other than plain data are ``StandIn``. The
    containers are as the file defines them, so they can be deep, shared or cyclic.

    Raises:
        CorruptCheckpointError: If the file is truncated, or its structure or its pickle is damaged.
        UnsupportedFormatError: If the file has another format.
        CheckpointError: If the file is missing or the filesystem fails. Its ``__cause__`` is an ``OSError``.
    """
    wait_for_pending_writes()
    name = strip_credentials(os.fspath(path))
    with ExitStack() as exit_stack:
        with translate_read_errors(name), defer_garbage_collection():
            filesystem, filesystem_path = _resolve_path(path)
            file_format: FileFormat
            archive = None
            if _is_directory(filesystem, filesystem_path):
                file_format, contents = "sharded", _read_directory(filesystem, filesystem_path, exit_stack)
            else:
                byte_range = exit_stack.enter_context(
                    closing(OpenFile(filesystem, filesystem_path))
                ).get_range()
                file_format = _detect_format(byte_range)
                if file_format == "torch":
                    archive = TorchArchive(byte_range, EntryLocator(filesystem, filesystem_path))
                contents = archive.read_object() if archive else read_safetensors(byte_range)
            if not isinstance(contents, dict):
                type_name = contents.name if isinstance(contents, StandIn) else type(contents).__name__
                raise UnsupportedContentError(
                    f"it holds a {type_name}, expected a dict. Save a checkpoint or a state_dict()."
                )
        yield CheckpointFile(name, file_format, is_local(filesystem), contents, archive)


@contextmanager
def open_archive(path: PathLike) -> Iterator[TorchArchive]:
    """Open the zip archive of a ``torch.save`` file without parsing its pickle.

    It raises the same errors as ``open_checkpoint``, but does not wait for pending writes.
    """
    with ExitStack() as exit_stack:
        with translate_read_errors(strip_credentials(os.fspath(path))):
            filesystem, filesystem_path = _resolve_path(path)
            if _is_directory(filesystem, filesystem_path):
                raise UnsupportedContentError("it is a directory, expected a single torch.save file.")
            byte_range = exit_stack.enter_context(closing(OpenFile(filesystem, filesystem_path))).get_range()
            if _detect_format(byte_range) != "torch":
                raise UnsupportedContentError("it is a safetensors file, expected a torch.save file.")
            archive = TorchArchive(byte_range, EntryLocator(filesystem, filesystem_path))
        yield archive


def is_checkpoint(path: str) -> bool:
    """Return whether ``path`` is a file or a sharded checkpoint directory."""
    with translate_read_errors(path), translate_filesystem_errors():
        try:
            filesystem, filesystem_path = resolve_filesystem(path)
        except ValueError:  # fsspec does not know the protocol, but the user's program may.
            return False
        index_path = posixpath.join(filesystem_path, INDEX_FILE)
        return bool(filesystem.isfile(filesystem_path) or filesystem.isfile(index_path))


def _resolve_path(path: PathLike) -> tuple[Any, str]:
    with translate_filesystem_errors():
        try:
            filesystem, filesystem_path = resolve_filesystem(path)
        except ValueError as error:
            raise UnsupportedContentError(f"{error}. Check the URL.") from None
        filesystem.invalidate_cache(filesystem_path)  # A running job replaces its last checkpoint.
    return filesystem, filesystem_path


def _is_directory(filesystem: Any, path: str) -> bool:
    # Over HTTP, `isdir` would download the file to search it for links.
    with translate_filesystem_errors():
        return not path.startswith(HTTP_PREFIXES) and bool(filesystem.isdir(path))


def _detect_format(byte_range: ByteRange) -> Literal["torch", "safetensors"]:
    head = byte_range.get_subrange(0, min(byte_range.size, _SIGNATURE_SIZE)).read()
    if head.startswith(ZIP_SIGNATURE):
        return "torch"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if not head:
        raise CorruptionError("it is empty, as after an interrupted save or copy")
    if ZIP_SIGNATURE.startswith(head) or not any(head):
        raise CorruptionError("it is truncated or starts with zeros, as after an interrupted save or copy")
    if _LEGACY_MAGIC_NUMBER in head:
        raise UnsupportedContentError(
            "it is in the format of torch before 1.6. If you trust the file, convert it with "
            "torch.save(torch.load(old, weights_only=False), new), which can run code in it."
        )
    if head.startswith(b"version https://git-lfs"):
        raise UnsupportedContentError("it is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if byte_range.size >= _ZIP_END_RECORD_SIZE:
        end_record = byte_range.get_subrange(byte_range.size - _ZIP_END_RECORD_SIZE, len(_ZIP_END_SIGNATURE))
        if end_record.read() == _ZIP_END_SIGNATURE:
            return "torch"  # Reading the first member will report the damaged header.
    raise UnknownSignatureError(
        f"it is neither a torch.save archive nor a safetensors file (it starts with {head[:12]!r}). "
        "Check the path."
    )


def _read_directory(filesystem: Any, directory: str, exit_stack: ExitStack) -> Any:
    with translate_filesystem_errors():
        paths = {posixpath.basename(path): path for path in filesystem.ls(directory, detail=False)}
    if INDEX_FILE not in paths:
        if METADATA_FILE in paths or any(name.endswith(".distcp") for name in paths):
            raise CorruptionError(f"it is a sharded checkpoint whose {INDEX_FILE} file is missing")
        names = sorted(name for name in paths if name.endswith((".ckpt", ".safetensors", ".pt", ".bin")))
        remedy = f"Pass a file in it, such as {names[-1]}." if names else "Pass a checkpoint file."
        raise UnsupportedContentError(
            f"it is a directory without the {INDEX_FILE} file of a sharded checkpoint. {remedy}"
        )
    with translate_filesystem_errors():
        file_sizes = dict(zip(paths, filesystem.sizes(list(paths.values())), strict=True))
    return read_sharded(file_sizes, lambda name: OpenFile(filesystem, paths[name]), exit_stack)
