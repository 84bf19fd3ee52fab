"""Find and read the tensor store entries that an incremental checkpoint refers to."""

import json
import mmap
import os
import posixpath
import re
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from lightning_cfg.checkpoint.reader.byte_source import (
    READ_CHUNK_BYTES,
    ByteRange,
    CorruptionError,
    translate_filesystem_errors,
)
from lightning_cfg.checkpoint.schema import TENSOR_STORE_DIRECTORY, StoreReference
from lightning_cfg.utils.filesystem import is_local

ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}")


def parse_manifest(data: bytes) -> dict[str, StoreReference]:
    """Return the references of a manifest by member name, validated so that none can name another path."""
    manifest: dict[str, StoreReference] = json.loads(data)
    for member_name, reference in manifest.items():
        are_numbers_valid = all(type(n) is int and n >= 0 for n in (reference["size"], reference["crc32"]))
        if not (are_numbers_valid and ENTRY_NAME_PATTERN.fullmatch(reference["sha256"])):
            raise ValueError(f"the tensor store reference of {member_name} is invalid")
    return manifest


class EntryLocator:
    """Finds entries in the tensor store beside a checkpoint, or else in those of its ancestor directories.

    No path is stored, so a run directory can move, and a checkpoint can be in a subdirectory of it.
    """

    def __init__(self, filesystem: Any, checkpoint_path: str) -> None:
        self._filesystem = filesystem
        self._checkpoint_path = checkpoint_path

    def has_entry_beside_checkpoint(self, name: str) -> bool:
        """Return whether the store in the checkpoint's own directory has the entry ``name``."""
        return self._find_entry(name, self._search_directories[:1]) is not None

    def _find_entry(self, name: str, directories: list[str]) -> tuple[str, int] | None:
        """Return the path and the size of the first entry ``name``, or None."""
        for directory in directories:
            path = posixpath.join(directory, TENSOR_STORE_DIRECTORY, name)
            with translate_filesystem_errors(), suppress(FileNotFoundError, NotADirectoryError):
                self._filesystem.invalidate_cache(path)
                return path, self._filesystem.size(path)
        return None

    def locate_entry(self, reference: StoreReference) -> ByteRange:
        """Return the bytes of an entry, or raise ``CorruptionError`` if it is missing or has another size."""
        entry_name = f"{TENSOR_STORE_DIRECTORY}/{reference['sha256']}"
        found = self._find_entry(reference["sha256"], self._search_directories)
        if found is None:
            raise CorruptionError(
                f"{entry_name} is missing; an incremental checkpoint needs the {TENSOR_STORE_DIRECTORY} "
                "directory of its run"
            )
        path, size = found
        if size != reference["size"]:
            raise CorruptionError(f"{entry_name} has {size:,} bytes, expected {reference['size']:,}")
        return ByteRange(EntryFile(self._filesystem, path), 0, size, reference["crc32"])

    @cached_property
    def _search_directories(self) -> list[str]:
        paths = [self._checkpoint_path]
        if is_local(self._filesystem):
            paths.insert(0, os.path.realpath(self._checkpoint_path).replace(os.sep, "/"))
        directories = []
        for path in paths:
            root, separator, inner_path = path.rpartition("://")
            parents = map(str, PurePosixPath(inner_path).parents)
            directories += [root + separator + parent for parent in parents if parent != "."]
        return list(dict.fromkeys(directories))


class EntryFile:
    """A ``ByteSource`` that is open only during a read: a store can have more entries than descriptors."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self.is_parallel = is_local(filesystem)

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill ``target`` with the bytes at ``offset``."""
        with translate_filesystem_errors():
            for start in range(0, len(target), READ_CHUNK_BYTES):
                chunk = target[start : start + READ_CHUNK_BYTES]
                if self._read_chunk(chunk, offset + start) != len(chunk):
                    raise EOFError(f"{self._path} became shorter while it was being read")

    def map_file(self) -> mmap.mmap:
        """Return a copy-on-write mapping that holds no file descriptor."""
        with open(self._path, "rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)

    def _read_chunk(self, target: memoryview, offset: int) -> int:
        if self.is_parallel:
            with open(self._path, "rb") as stream:
                stream.seek(offset)
                return stream.readinto(target)
        data = self._filesystem.cat_file(self._path, start=offset, end=offset + len(target))
        if len(data) > len(target):  # An HTTP server without range requests returns the entire file.
            data = data[offset : offset + len(target)]
        target[: len(data)] = data
        return len(data)
