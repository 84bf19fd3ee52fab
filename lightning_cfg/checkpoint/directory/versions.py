"""Allocate and find the ``version_<n>`` subdirectories that give each run of a sweep its own directory."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from itertools import count

from lightning_cfg.checkpoint.directory.listing import RunDirectory, as_mapping
from lightning_cfg.checkpoint.directory.lock import check_writable
from lightning_cfg.utils.filesystem import create_directory

#: Holds the digests of the version's settings. Creating it exclusively allocates the version.
VERSION_FILE_NAME = ".version.json"

_VERSION_NAME_PATTERN = re.compile(r"version_(0|[1-9][0-9]{0,8})")


def allocate_version(root_path: str, digests: Mapping[str, str]) -> str:
    """Create the next version below ``root_path`` and return its path. Concurrent jobs get distinct ones."""
    check_writable(root_path)
    root = RunDirectory(root_path)
    numbers = count(max(_list_version_numbers(root), default=-1) + 1)
    while True:
        name = f"version_{next(numbers)}"
        create_directory(root.filesystem, posixpath.join(root.filesystem_path, name))
        try:
            with root.filesystem.open(f"{root.filesystem_path}/{name}/{VERSION_FILE_NAME}", "xb") as stream:
                stream.write(json.dumps(dict(digests)).encode())
        except FileExistsError:
            continue
        return root.get_path(name)


def iter_matching_versions(root_path: str, digests: Mapping[str, str]) -> Iterator[str]:
    """Yield the path of each version that was allocated with all of ``digests``, newest first."""
    root = RunDirectory(root_path)
    for number in sorted(_list_version_numbers(root), reverse=True):
        name = f"version_{number}"
        try:
            stored = json.loads(
                root.filesystem.cat_file(f"{root.filesystem_path}/{name}/{VERSION_FILE_NAME}")
            )
        except (FileNotFoundError, NotADirectoryError, ValueError):  # A logger's, or just being allocated.
            continue
        if digests.items() <= as_mapping(stored).items():
            yield root.get_path(name)


def is_version_name(name: str) -> bool:
    """Return whether ``name`` has the form ``version_<n>``."""
    return _VERSION_NAME_PATTERN.fullmatch(name) is not None


def _list_version_numbers(root: RunDirectory) -> list[int]:
    return [int(name.removeprefix("version_")) for name in root.names if is_version_name(name)]
