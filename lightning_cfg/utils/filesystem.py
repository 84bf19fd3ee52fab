"""Atomic file operations on any fsspec filesystem."""

import io
import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

PathLike = str | os.PathLike[str]
TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{12}\.partial")
#: The suffix of a directory while it is being replaced.
REPLACED_SUFFIX = ".replaced"
CHUNK_BYTES = 8 << 20

_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\w)\?[^\s'\"=?]*=[^\s'\"]*")


def strip_credentials(text: str) -> str:
    """Remove the user, the password and the query (the secret of a signed URL) from each URL in ``text``."""
    return _URL_SECRETS.sub("", text) if "://" in text else text


def resolve_filesystem(path: PathLike) -> "tuple[AbstractFileSystem, str]":
    """Return the filesystem of a path or URL, and the path within it."""
    from fsspec.core import url_to_fs  # Importing fsspec takes longer than loading a config.

    filesystem, filesystem_path = url_to_fs(os.fspath(path))
    return filesystem, filesystem_path


def is_local(filesystem: "AbstractFileSystem") -> bool:
    """Return whether ``filesystem`` is the operating system's."""
    from fsspec.implementations.local import LocalFileSystem

    return isinstance(filesystem, LocalFileSystem)


def path_exists(path: PathLike) -> bool:
    """Return whether a path or URL exists now, ignoring cached listings."""
    filesystem, filesystem_path = resolve_filesystem(path)
    filesystem.invalidate_cache(filesystem_path)
    return bool(filesystem.exists(filesystem_path))


def get_bucket_name(filesystem: "AbstractFileSystem", path: str) -> str | None:
    """Return the bucket that holds ``path``, or None if ``filesystem`` is not an object store."""
    return (path.partition("/")[0] or None) if filesystem.async_impl else None


def create_directory(filesystem: "AbstractFileSystem", path: str) -> None:
    """Create a directory and its parents, except in an object store, where that would create a bucket."""
    if get_bucket_name(filesystem, path) is None:
        filesystem.makedirs(path, exist_ok=True)


@contextmanager
def open_atomic(path: PathLike, *, follow_symlink: bool = True) -> Iterator[BinaryIO]:
    """Open a stream whose bytes replace the file when the block ends, unless the block raises.

    A local file is synced, and keeps its permissions where the filesystem supports them.

    Args:
        path: A path or URL.
        follow_symlink: Whether to replace the target of a symlink, rather than the symlink itself.
    """
    filesystem, filesystem_path = resolve_filesystem(path)
    if not is_local(filesystem):
        open_remote = _open_upload if _supports_commit(filesystem, filesystem_path) else _open_renamed
        with open_remote(filesystem, filesystem_path) as stream:
            yield stream
        filesystem.invalidate_cache(filesystem_path)
        return

    target = os.path.realpath(filesystem_path) if follow_symlink else filesystem_path
    with stage_path(target) as temporary_path, _WriteBackStream(io.FileIO(temporary_path, "xb")) as stream:
        with suppress(OSError):  # There is no earlier file, or the mount rejects `chmod`.
            shutil.copymode(target, temporary_path)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def copy_remote_file(filesystem: "AbstractFileSystem", source: str, target: str) -> None:
    """Copy a file within a remote filesystem: on the server if the backend can, else through this process."""
    try:
        filesystem.cp_file(source, target)
    except NotImplementedError:
        with (
            filesystem.open(source, "rb") as source_stream,
            _open_upload(filesystem, target) as target_stream,
        ):
            shutil.copyfileobj(source_stream, target_stream, CHUNK_BYTES)
    filesystem.invalidate_cache(target)


@contextmanager
def stage_path(target: str) -> Iterator[str]:
    """Yield an unused local path, and commit it to ``target`` unless the block raises."""
    temporary_path = make_temporary_path(target)
    try:
        yield temporary_path
        commit_path(temporary_path, target)
    finally:
        remove_local_path(temporary_path)


def make_temporary_path(target: str) -> str:
    """Return a hidden, unused path beside the local path ``target``, and create their directory."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    return _make_temporary_name(target)


def commit_path(temporary_path: str, target: str) -> None:
    """Rename a complete, synced local file, symlink or directory to ``target``.

    No portable call replaces a directory atomically, so the previous ``target`` has ``REPLACED_SUFFIX``
    between the two renames. A file never replaces a directory.
    """
    replaced_path = target + REPLACED_SUFFIX
    is_directory = os.path.isdir(temporary_path)
    if is_directory and os.path.lexists(target):
        remove_local_path(replaced_path)
        os.rename(target, replaced_path)
    os.replace(temporary_path, target)
    sync_directory(os.path.dirname(target))
    if is_directory:
        remove_local_path(replaced_path)


def remove_path(path: PathLike) -> None:
    """Remove a file on any filesystem, or a local directory, if it exists."""
    filesystem, filesystem_path = resolve_filesystem(path)
    if is_local(filesystem):
        remove_local_path(filesystem_path)
    elif filesystem.exists(filesystem_path):
        filesystem.rm_file(filesystem_path)


def remove_local_path(path: str) -> None:
    """Remove a local file, symlink or directory, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def sync_path(path: str) -> None:
    """Flush a local file, or a directory and everything in it, to the disk."""
    if os.path.isdir(path):
        for name in os.listdir(path):
            sync_path(os.path.join(path, name))
        sync_directory(path)
    else:
        _sync_descriptor(path, os.O_RDWR)  # Windows cannot sync a read-only descriptor.


def sync_directory(path: str) -> None:
    """Flush the list of names of a local directory to the disk."""
    with suppress(OSError):  # Windows and some network filesystems cannot sync a directory.
        _sync_descriptor(path, os.O_RDONLY)


def _sync_descriptor(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_temporary_name(target: str) -> str:
    return posixpath.join(os.path.dirname(target), f".{secrets.token_hex(6)}.partial")


def _supports_commit(filesystem: "AbstractFileSystem", path: str) -> bool:
    """Return whether the backend hides a file until ``commit``. Some silently ignore ``autocommit``."""
    if get_bucket_name(filesystem, path):
        return True
    probe_path = _make_temporary_name(path)
    with filesystem.open(probe_path, "wb", autocommit=False) as probe:
        probe.write(b"0")
    if filesystem.exists(probe_path):
        filesystem.rm_file(probe_path)
        return False
    probe.discard()
    return True


@contextmanager
def _open_upload(filesystem: "AbstractFileSystem", path: str) -> Iterator[BinaryIO]:
    upload = filesystem.open(path, "wb", autocommit=False)
    try:
        yield cast(BinaryIO, _EqualPartStream(upload))
        upload.close()
    except BaseException:
        upload.discard()
        with suppress(AttributeError):  # Otherwise a buffered file's finalizer uploads its buffer.
            upload.closed = True
        raise
    upload.commit()


@contextmanager
def _open_renamed(filesystem: "AbstractFileSystem", path: str) -> Iterator[BinaryIO]:
    temporary_path = _make_temporary_name(path)
    try:
        with filesystem.open(temporary_path, "wb") as stream:
            yield stream
        try:
            _rename_remote_file(filesystem, temporary_path, path)
        except NotImplementedError:  # The backend can neither rename nor copy.
            copy_remote_file(filesystem, temporary_path, path)
    finally:
        with suppress(OSError):
            filesystem.rm_file(temporary_path)


def _rename_remote_file(filesystem: "AbstractFileSystem", source: str, target: str) -> None:
    from fsspec import AbstractFileSystem

    if type(filesystem).mv is AbstractFileSystem.mv:  # The generic `mv` reads `[` in a name as a pattern.
        filesystem.cp_file(source, target)
    else:
        filesystem.mv(source, target)


class _EqualPartStream(io.RawIOBase):
    """Splits writes at an upload's block boundaries, since some stores require parts of equal size."""

    def __init__(self, upload: Any) -> None:
        self._upload = upload
        self._block_size = getattr(upload, "blocksize", None) or CHUNK_BYTES
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any, /) -> int:
        start = self._position
        remaining = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while remaining:
            chunk = remaining[: self._block_size - self._position % self._block_size]
            self._upload.write(chunk)
            self._position += len(chunk)
            remaining = remaining[len(chunk) :]
        return self._position - start


class _WriteBackStream(io.BufferedWriter):
    """Starts disk writes while the file grows rather than at the sync, and frees the written page cache."""

    _unflushed_bytes = 0

    def write(self, data: Any, /) -> int:
        byte_count = super().write(data)
        self._unflushed_bytes += byte_count
        if self._unflushed_bytes >= CHUNK_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed_bytes = 0
        return byte_count
