"""Exclude other fits from a checkpoint directory: by a file lock, and by a marker where locks cannot."""

import os
import re
import secrets
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from lightning_cfg.checkpoint.directory.listing import RunDirectory
from lightning_cfg.errors import FolderError
from lightning_cfg.utils.filesystem import (
    TEMPORARY_NAME_PATTERN,
    create_directory,
    get_bucket_name,
    is_local,
    path_exists,
    remove_path,
    resolve_filesystem,
)

LOCK_FILE_NAME = ".lock"

_MARKER_NAME_PATTERN = re.compile(r"\.[0-9a-f]{12}\.writer")


@contextmanager
def lock_directory(path: str) -> Iterator[None]:
    """Hold a directory's lock, which ends with the process. Only local filesystems have locks.

    Raises:
        FolderError: If the directory is not writable, or another fit holds its lock.
    """
    check_writable(path)
    if not is_local(resolve_filesystem(path)[0]):
        yield
        return
    lock = FileLock(os.path.join(path, LOCK_FILE_NAME), thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FolderError(
            f"Another run is writing to {path} right now. Wait for it or stop it, or set `checkpoint.dir` to "
            "another directory."
        ) from None
    except OSError:
        pass  # The filesystem has no locks, so only `WriterMarker` protects the directory.
    try:
        yield
    finally:
        # Unlink first: filelock rejects a lock on an unlinked file, so no two fits can hold one each.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def check_writable(path: str) -> None:
    """Raise ``FolderError`` now for a directory that would fail at the first save. Creates a local one."""
    filesystem, filesystem_path = resolve_filesystem(path)
    if bucket_name := get_bucket_name(filesystem, filesystem_path):
        try:
            with suppress(PermissionError):  # Access may be limited to a prefix.
                filesystem.info(bucket_name)
        except FileNotFoundError:
            raise FolderError(
                f"The checkpoint directory {path} is in the bucket {bucket_name!r}, which does not exist. "
                "Correct `checkpoint.dir`, or create the bucket."
            ) from None
    elif is_local(filesystem):
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
        effective_ids = os.access in os.supports_effective_ids
        if not (os.path.isdir(path) and os.access(path, os.W_OK, effective_ids=effective_ids)):
            raise FolderError(
                f"The checkpoint directory {path} cannot be written to. Check its permissions and its disk, "
                "or set `checkpoint.dir` to another directory. A fit there can resume from this one's files."
            )


class WriterMarker:
    """An empty file that identifies the fit that writes to a directory, across machines.

    A fit creates its marker before it lists the others, so of two concurrent fits at least one sees the
    other. A marker that existed at the start may be a killed run's, and is removed. If that run is alive,
    it finds its marker missing before its next save.
    """

    def __init__(self, initial_listing: RunDirectory) -> None:
        self._initial_listing = initial_listing
        self._initial_metadata = initial_listing.read_latest_metadata()
        self._name = f".{secrets.token_hex(6)}.writer"
        self._path = initial_listing.get_path(self._name)
        self._is_created = False

    def exists(self) -> bool:
        """Return whether the marker file exists."""
        return path_exists(self._path)

    def create_file(self, run_id: str, saved_steps: Container[int]) -> RunDirectory:
        """Create the marker, remove the temporary files of killed runs, and return a new listing.

        Raises:
            FolderError: If another fit has written since the initial listing.
        """
        initial = self._initial_listing
        create_directory(initial.filesystem, initial.filesystem_path)
        initial.filesystem.pipe_file(f"{initial.filesystem_path}/{self._name}", b"")
        self._is_created = True
        current = initial.list_again()
        new_names = set(current.names) - {self._name, *initial.names}
        latest = current.read_latest_metadata()
        is_own = latest.run == run_id and latest.step in saved_steps
        is_unchanged = latest.run is None or latest == self._initial_metadata
        if any(map(_MARKER_NAME_PATTERN.fullmatch, new_names)) or not (is_own or is_unchanged):
            self.remove_file()
            raise FolderError(
                f"Another run has written to {initial.path} since this one started. Give each run its own "
                "`checkpoint.dir`, or set `checkpoint.if_exists: version`."
            )
        for name in initial.names:
            if _MARKER_NAME_PATTERN.fullmatch(name) or TEMPORARY_NAME_PATTERN.fullmatch(name):
                with suppress(PermissionError):  # A bucket may deny deletion.
                    remove_path(initial.get_path(name))
        return current

    def remove_file(self) -> None:
        """Remove the marker, if this object created it."""
        if self._is_created:
            self._is_created = False
            with suppress(OSError):  # The next fit removes it.
                remove_path(self._path)
