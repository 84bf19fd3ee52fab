"""Write, copy and link checkpoints atomically: a checkpoint's name always refers to a complete one."""

import os
import posixpath
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, cast

import torch

from lightning_cfg.checkpoint.staging import PickledCheckpoint
from lightning_cfg.utils.filesystem import (
    CHUNK_BYTES,
    PathLike,
    copy_remote_file,
    create_directory,
    is_local,
    open_atomic,
    resolve_filesystem,
    stage_path,
    sync_path,
)


def write_checkpoint(
    checkpoint: Any, path: PathLike, serialize: Callable[[Any, BinaryIO], None] = torch.save
) -> None:
    """Stream a ``PickledCheckpoint``, or any other value through ``serialize``, to ``path``."""
    filesystem, filesystem_path = resolve_filesystem(path)
    create_directory(filesystem, posixpath.dirname(filesystem_path))
    # `last.ckpt` may be a symlink to the best checkpoint, which must not change.
    with open_atomic(path, follow_symlink=False) as stream:
        sink = _ChunkedSink(stream)
        if isinstance(checkpoint, PickledCheckpoint):
            checkpoint.write_to(cast(BinaryIO, sink))
        else:
            serialize(checkpoint, cast(BinaryIO, sink))
        if isinstance(sink.error, OSError) and sink.error.errno:
            sink.error.filename = filesystem_path
        if sink.error is not None:
            raise sink.error


def copy_checkpoint(source: str, target: str) -> None:
    """Copy a checkpoint within one filesystem. The copy has its own inode, and may be a reflink."""
    filesystem, source_path = resolve_filesystem(source)
    target_path = resolve_filesystem(target)[1]
    if not is_local(filesystem):
        copy_remote_file(filesystem, source_path, target_path)
        return
    with stage_path(target_path) as temporary_path:
        _copy_contents(source_path, temporary_path)
        sync_path(temporary_path)


def link_checkpoint(source: str, target: str) -> None:
    """Make ``target`` a symlink to the local checkpoint ``source``, or a copy where symlinks fail."""
    with suppress(OSError), stage_path(target) as temporary_path:  # Windows requires a privilege.
        os.symlink(os.path.relpath(source, os.path.dirname(target)), temporary_path)
        return
    copy_checkpoint(source, target)


def replace_link_with_copy(path: str) -> None:
    """Replace a local symlink or hard link with a copy, so that writing in place changes no other file."""
    files = [entry.path for entry in os.scandir(path)] if os.path.isdir(path) else [path]
    if os.path.islink(path) or any(os.path.isfile(file) and os.stat(file).st_nlink > 1 for file in files):
        copy_checkpoint(path, path)


def _copy_contents(source: str, target: str) -> None:
    """Copy without metadata. ``shutil.copytree`` fails on a mount that rejects ``chmod``."""
    if not os.path.isdir(source):
        shutil.copyfile(source, target)
        return
    os.mkdir(target)
    for name in os.listdir(source):
        _copy_contents(os.path.join(source, name), os.path.join(target, name))


class _ChunkedSink:
    """Writes torch's bytes in bounded chunks, and keeps the exception that torch would replace."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        if self.error is None:
            try:
                for start in range(0, len(view), CHUNK_BYTES):
                    self.stream.write(view[start : start + CHUNK_BYTES])
            except BaseException as error:
                self.error = error
        return len(view)

    def flush(self) -> None:
        """Do nothing: the stream is flushed when it is closed."""
