"""Incremental checkpoints, whose unchanged storages are written once per run, by content hash.

An incremental checkpoint is a ``torch.save`` archive that lacks the members of those storages. A manifest
member maps each to a file in the run's tensor store. Importing this module does not import torch.
"""

import hashlib
import json
import os
import pickle
import posixpath
import shutil
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple, NoReturn

from zlib_ng.zlib_ng import crc32

from lightning_cfg.checkpoint.reader.byte_source import (
    READ_CHUNK_BYTES,
    ByteRange,
    CorruptionError,
    UnsupportedFormatError,
    translate_read_errors,
)
from lightning_cfg.checkpoint.reader.checkpoint_file import open_archive, open_checkpoint
from lightning_cfg.checkpoint.reader.store_entries import ENTRY_NAME_PATTERN, EntryFile, EntryLocator
from lightning_cfg.checkpoint.reader.stored_weights import ProgressCallback
from lightning_cfg.checkpoint.reader.torch_zip import (
    LOCAL_HEADER,
    PICKLE_MEMBER,
    STORAGE_MEMBER_PREFIX,
    TorchArchive,
)
from lightning_cfg.checkpoint.record import resolve_checkpoint_path
from lightning_cfg.checkpoint.schema import (
    INCREMENTAL_PICKLE_MEMBER,
    MANIFEST_MEMBER,
    TENSOR_STORE_DIRECTORY,
    StoreReference,
)
from lightning_cfg.checkpoint.verification import iter_member_chunks, verify_file
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError
from lightning_cfg.utils.filesystem import (
    TEMPORARY_NAME_PATTERN,
    PathLike,
    create_directory,
    is_local,
    open_atomic,
    resolve_filesystem,
    strip_credentials,
    sync_directory,
)

#: A smaller storage stays in the checkpoint, because a file occupies at least one filesystem block.
MIN_ENTRY_BYTES = 4096

_PICKLE_PROTOCOL = 2
_ALIGNMENT = 64
_ZIP64_FIELD_BYTES = 20
_PADDING_HEADER = struct.Struct("<2sH")
_VERSION_FIELDS = ("size", "mtime", "ino", "ETag", "LastModified", "generation", "created")


def incremental_checkpoint_requires_lightning_cfg() -> NoReturn:
    """Raise the error that ``torch.load`` gives for an incremental checkpoint. Files store this name."""
    raise CheckpointError(
        "torch.load cannot read an incremental checkpoint. Use lightning_cfg.load or the lightning_cfg "
        "callbacks, or convert it with `lightning-cfg export CHECKPOINT -o full.ckpt`."
    )


class _TorchLoadError:
    """Fails when it is unpickled, so that no ``torch.load`` option returns a part of the checkpoint."""

    def __reduce__(self) -> tuple[Any, ...]:
        return incremental_checkpoint_requires_lightning_cfg, ()


class _MemberHistory(NamedTuple):
    checksum: int
    global_step: Any
    is_constant: bool


class TensorStore:
    """Writes the incremental checkpoints of one run directory. Use it from one thread at a time.

    A storage is written to the store unless its content changed since the previous save. Entries are durable
    before the checkpoint that refers to them, and are deleted only after it, so a crash never leaves an
    incomplete checkpoint.

    Args:
        directory: The run directory. Checkpoints can be anywhere below it.
    """

    def __init__(self, directory: PathLike) -> None:
        self._directory = os.fspath(directory)
        self._history: dict[str, _MemberHistory] = {}
        self._verified_versions: dict[str, tuple[Any, ...]] = {}
        self._references_by_path: dict[str, tuple[tuple[Any, ...], set[str]]] = {}

    def save(self, checkpoint: dict[str, Any], stream: BinaryIO) -> None:
        """Write ``checkpoint`` to ``stream`` like ``torch.save``, and its constant storages to the store."""
        from torch.serialization import _open_zipfile_writer, _save

        entry_versions = self._list_entries()
        with _open_zipfile_writer(stream) as zip_writer:
            writer = _IncrementalWriter(zip_writer, self, checkpoint.get("global_step"), entry_versions)
            _save(checkpoint, writer, pickle, _PICKLE_PROTOCOL, False)  # type: ignore[no-untyped-call]
            manifest = json.dumps(writer.manifest).encode()
            zip_writer.write_record(MANIFEST_MEMBER, manifest, len(manifest))
        names = {reference["sha256"] for reference in writer.manifest.values()}
        self._verified_versions = {name: v for name, v in self._list_entries().items() if name in names}

    def collect_garbage(self) -> None:
        """Delete the entries that no file below the directory refers to, and those of interrupted saves.

        Raises:
            CheckpointError: If a file cannot be read because of an I/O error. No entry is deleted then.
        """
        filesystem, store_path = resolve_filesystem(self._get_store_url())
        entry_names = self._list_entries().keys()
        unreferenced = {name for name in entry_names if ENTRY_NAME_PATTERN.fullmatch(name)}
        for path, version in self._iter_files() if unreferenced else ():
            unreferenced -= self._find_references(path, version)
            if not unreferenced:
                break
        for name in {*unreferenced, *filter(TEMPORARY_NAME_PATTERN.fullmatch, entry_names)}:
            filesystem.rm_file(posixpath.join(store_path, name))
        if entry_names and is_local(filesystem):
            with suppress(OSError):  # It is not empty.
                os.rmdir(store_path)

    def archive(self, destination_directory: PathLike) -> None:
        """Link or copy every entry into the store of ``destination_directory``, before a move to it."""
        filesystem, store_path = resolve_filesystem(self._get_store_url())
        destination_url = TensorStore(destination_directory)._get_store_url()
        destination_path = resolve_filesystem(destination_url)[1]
        names = list(filter(ENTRY_NAME_PATTERN.fullmatch, self._list_entries()))
        if names:
            create_directory(filesystem, destination_path)
        for name in names:
            source_path = posixpath.join(store_path, name)
            if is_local(filesystem):
                with suppress(OSError):  # FAT and most mounted object stores have no hard links.
                    os.link(source_path, posixpath.join(destination_path, name))
                    continue
            with (
                filesystem.open(source_path, "rb") as source,
                open_atomic(f"{destination_url}/{name}") as target,
            ):
                shutil.copyfileobj(source, target, READ_CHUNK_BYTES)
        if names and is_local(filesystem):
            sync_directory(destination_path)
            sync_directory(os.path.dirname(destination_path))

    def add_storage(
        self, member_name: str, data: memoryview, global_step: Any, entry_versions: dict[str, tuple[Any, ...]]
    ) -> StoreReference | None:
        """Store ``data`` and return its reference, or return None if it changed since the previous save."""
        checksum = crc32(data)
        previous = self._history.get(member_name)
        is_constant = previous is None or (
            # A second save at the same step does not show that the storage has stopped changing.
            previous.checksum == checksum and (previous.is_constant or previous.global_step != global_step)
        )
        self._history[member_name] = _MemberHistory(checksum, global_step, is_constant)
        if not is_constant:
            return None
        reference = StoreReference(sha256=hashlib.sha256(data).hexdigest(), size=len(data), crc32=checksum)
        name = reference["sha256"]
        if name not in entry_versions or not self._is_entry_intact(reference, entry_versions[name]):
            self._write_entry(name, data, is_first=not entry_versions)
        self._verified_versions[name] = entry_versions.setdefault(name, ())
        return reference

    def _get_store_url(self) -> str:
        return posixpath.join(self._directory, TENSOR_STORE_DIRECTORY)

    def _list_entries(self) -> dict[str, tuple[Any, ...]]:
        filesystem, store_path = resolve_filesystem(self._get_store_url())
        files = (info for info in _list_directory(filesystem, store_path) if info["type"] != "directory")
        return {posixpath.basename(info["name"]): _get_version(info) for info in files}

    def _is_entry_intact(self, reference: StoreReference, version: tuple[Any, ...]) -> bool:
        """Return whether an existing entry is unaltered. It is read only if it is new or modified."""
        if self._verified_versions.get(reference["sha256"]) == version:
            return True
        if version[0] != reference["size"]:
            return False
        filesystem, path = resolve_filesystem(f"{self._get_store_url()}/{reference['sha256']}")
        byte_range = ByteRange(EntryFile(filesystem, path), 0, reference["size"], reference["crc32"])
        with translate_read_errors(path):
            try:
                for _ in byte_range.iter_chunks():
                    pass
            except CorruptionError:
                return False
        return True

    def _write_entry(self, name: str, data: memoryview, *, is_first: bool) -> None:
        filesystem, store_path = resolve_filesystem(self._get_store_url())
        if is_first:
            create_directory(filesystem, store_path)
            if is_local(filesystem):
                sync_directory(os.path.dirname(store_path))
        with open_atomic(f"{self._get_store_url()}/{name}") as stream:
            for start in range(0, len(data), READ_CHUNK_BYTES):
                stream.write(data[start : start + READ_CHUNK_BYTES])

    def _iter_files(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Yield the path and the version of every non-empty file outside tensor stores, breadth first."""
        filesystem, root = resolve_filesystem(self._directory)
        real_root = _get_real_path(filesystem, root)
        directories, visited = [root], {real_root}
        for directory in directories:
            listing = []
            with suppress(*([] if directory == root else [PermissionError])):  # Such as `lost+found`.
                listing = _list_directory(filesystem, directory)
            for info in listing:
                path = info["name"].rstrip("/")
                if info.get("islink"):  # A listing does not give the type of a symlink's target.
                    with suppress(FileNotFoundError):
                        info = filesystem.info(path)
                if info["type"] == "file" and info["size"] != 0:
                    yield path, _get_version(info)
                elif info["type"] == "directory" and not path.endswith(f"/{TENSOR_STORE_DIRECTORY}"):
                    real_path = _get_real_path(filesystem, path)
                    if real_path not in visited and not real_root.startswith(real_path.rstrip("/") + "/"):
                        visited.add(real_path)
                        directories.append(path)

    def _find_references(self, path: str, version: tuple[Any, ...]) -> set[str]:
        """Return the entries of this store that a file needs. A renamed checkpoint can have any file name."""
        if path in self._references_by_path and self._references_by_path[path][0] == version:
            return self._references_by_path[path][1]
        filesystem, root = resolve_filesystem(self._directory)
        try:
            with open_archive(self._directory.rstrip("/") + path.removeprefix(root.rstrip("/"))) as archive:
                names = {reference["sha256"] for reference in archive.references.values()}
        except (CorruptCheckpointError, UnsupportedFormatError):
            names = set()
        except CheckpointError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            return set()
        is_beside_store = posixpath.dirname(_get_real_path(filesystem, path)) == _get_real_path(
            filesystem, root
        )
        if names and not is_beside_store:  # An archived run has a store of its own.
            locator = EntryLocator(filesystem, path)
            with translate_read_errors(path):
                names = {name for name in names if not locator.has_entry_beside_checkpoint(name)}
        else:  # Only this result cannot change while the file stays the same.
            self._references_by_path[path] = (version, names)
        return names


class _IncrementalWriter:
    """Receives the records of ``torch.save``, and diverts constant storages to the tensor store."""

    def __init__(
        self,
        zip_writer: Any,
        store: TensorStore,
        global_step: Any,
        entry_versions: dict[str, tuple[Any, ...]],
    ) -> None:
        self._zip_writer = zip_writer
        self._store = store
        self._global_step = global_step
        self._entry_versions = entry_versions
        self.manifest: dict[str, StoreReference] = {}

    def write_record(self, name: str, data: Any, size: int) -> None:
        from lightning_cfg.checkpoint.reader.buffers import get_storage_memory

        if name == PICKLE_MEMBER:
            error_pickle = pickle.dumps(_TorchLoadError(), _PICKLE_PROTOCOL)
            self._zip_writer.write_record(PICKLE_MEMBER, error_pickle, len(error_pickle))
            name = INCREMENTAL_PICKLE_MEMBER
        elif name.startswith(STORAGE_MEMBER_PREFIX) and size >= MIN_ENTRY_BYTES:
            memory = get_storage_memory(data)
            if reference := self._store.add_storage(name, memory, self._global_step, self._entry_versions):
                self.manifest[name] = reference
                return
        self._zip_writer.write_record(name, data, size)


def _list_directory(filesystem: Any, path: str) -> list[dict[str, Any]]:
    filesystem.invalidate_cache(path)
    try:
        return list(filesystem.ls(path, detail=True))
    except FileNotFoundError:
        # A local listing also fails if one file disappears during it, and must not then appear empty.
        if filesystem.exists(path):
            return list(filesystem.ls(path, detail=True))
        return []


def _get_real_path(filesystem: Any, path: str) -> str:
    return os.path.realpath(path).replace(os.sep, "/") if is_local(filesystem) else path.rstrip("/")


def _get_version(info: dict[str, Any]) -> tuple[Any, ...]:
    """Return the size and the other fields of an fsspec listing that change when a file is rewritten."""
    return tuple(map(info.get, _VERSION_FIELDS))


def write_full_checkpoint(
    source: PathLike, destination: PathLike, *, progress: ProgressCallback | None = None
) -> None:
    """Write an ordinary ``torch.save`` file with the verified content of a checkpoint, in constant memory.

    Args:
        source: An incremental or ordinary checkpoint file, or a run directory for its last checkpoint.
        destination: The file to write. It is replaced atomically.
        progress: Called with the number of written bytes and the total number.

    Raises:
        CorruptCheckpointError: If a tensor is missing or altered.
        CheckpointError: If ``source`` is not a single ``torch.save`` file.
    """
    source = resolve_checkpoint_path(source)
    try:
        with (
            open_archive(source) as archive,
            open_atomic(destination) as stream,
            zipfile.ZipFile(_UnseekableWriter(stream), "w") as zip_file,
        ):
            _copy_members(archive, strip_credentials(source), zip_file, stream, progress)
    except CorruptCheckpointError:
        with suppress(UnsupportedFormatError), open_checkpoint(source) as file:
            verify_file(file)  # This error names the tensor.
        raise


def _copy_members(
    archive: TorchArchive,
    source_name: str,
    zip_file: zipfile.ZipFile,
    stream: BinaryIO,
    progress: ProgressCallback | None,
) -> None:
    # `.format_version` would promise torch its own member order and padding.
    names = [name for name in archive.member_sizes if name != ".format_version"]
    written_bytes, total_bytes = 0, sum(archive.member_sizes[name] for name in names)
    for name in sorted(names, key=lambda name: name != PICKLE_MEMBER):
        member = zipfile.ZipInfo(f"archive/{name}")
        header_size = LOCAL_HEADER.size + len(member.filename) + _PADDING_HEADER.size + _ZIP64_FIELD_BYTES
        padding = -(stream.tell() + header_size) % _ALIGNMENT  # `torch.load(mmap=True)` needs aligned data.
        member.extra = _PADDING_HEADER.pack(b"FB", padding) + bytes(padding)
        with zip_file.open(member, "w", force_zip64=True) as member_stream:
            for chunk in _iter_source_chunks(archive, source_name, name):
                member_stream.write(chunk)
                written_bytes += len(chunk)
                if progress is not None:
                    progress(written_bytes, total_bytes)


def _iter_source_chunks(archive: TorchArchive, source_name: str, member_name: str) -> Iterator[bytearray]:
    with translate_read_errors(source_name):
        yield from iter_member_chunks(archive, member_name)


class _UnseekableWriter:
    """Makes ``zipfile`` write sequentially, which an upload to an object store requires."""

    def __init__(self, stream: BinaryIO) -> None:
        self.write = stream.write

    def flush(self) -> None:
        """Do nothing: the stream is flushed when it is closed."""

    def close(self) -> None:
        """Do nothing: the caller closes the stream."""
