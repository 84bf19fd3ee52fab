"""Move a run's files to ``archive/``, so that another run can use the directory."""

import os
import posixpath
from contextlib import suppress
from itertools import count

from lightning_cfg.checkpoint.directory.listing import ARCHIVE_DIRECTORY, RunDirectory, is_checkpoint_name
from lightning_cfg.checkpoint.directory.status import STATUS_FILE_NAME
from lightning_cfg.checkpoint.tensor_store import TensorStore
from lightning_cfg.utils.filesystem import copy_remote_file, create_directory, is_local

_AUXILIARY_NAMES = ("snapshots", "best_k_models.yaml", STATUS_FILE_NAME)


def choose_archive_name(directory: RunDirectory, label: str) -> str:
    """Return ``archive/<label>``, with a number if archiving there would overwrite a file."""
    names = _list_archivable_names(directory)
    candidates = (f"{ARCHIVE_DIRECTORY}/{label}" + (f"-v{number}" if number else "") for number in count())
    return next(
        candidate
        for candidate in candidates
        if not any(
            directory.filesystem.exists(f"{directory.filesystem_path}/{candidate}/{name}") for name in names
        )
    )


def archive_run(directory: RunDirectory, archive_name: str, *, link_best: bool) -> None:
    """Move the run's files to ``archive_name``.

    Args:
        directory: The run's directory.
        archive_name: The destination, relative to ``directory``.
        link_best: Whether a local symlink keeps the path of the best checkpoint valid.
    """
    best_name = directory.find_best() or _find_latest_ranked(directory)
    tensor_store = TensorStore(directory.path)
    tensor_store.archive(directory.get_path(archive_name))
    for name in _list_archivable_names(directory):
        _move_entry(directory, name, f"{archive_name}/{name}")
    tensor_store.collect_garbage()
    if link_best and best_name and is_local(directory.filesystem):
        link_path, target = directory.get_path(best_name), directory.get_path(f"{archive_name}/{best_name}")
        with suppress(OSError):  # Without symlinks, the path stays unused.
            os.symlink(os.path.relpath(target, os.path.dirname(link_path)), link_path)


def list_archived_names(directory: RunDirectory) -> set[str]:
    """Return the names that the checkpoints of archived runs had in ``directory``."""
    archives = directory.list_names(ARCHIVE_DIRECTORY) if ARCHIVE_DIRECTORY in directory.names else []
    names = archives
    for _ in range(directory.depth + 1):
        names = [child for name in names for child in directory.list_names(name)]
    return {name.split("/", 2)[2] for name in names if is_checkpoint_name(name, directory.extension)}


def _find_latest_ranked(directory: RunDirectory) -> str | None:
    """Return the ``best_model_path`` of a run that monitored no metric."""
    names = [name for name in directory.checkpoints if not name.startswith("last")]
    return max(names, key=lambda name: directory.read_metadata(name).progress, default=None)


def _list_archivable_names(directory: RunDirectory) -> list[str]:
    # The last checkpoint moves last: if archiving is interrupted, the directory still belongs to that run.
    last_name = directory.find_last()
    auxiliary_names = [name for name in _AUXILIARY_NAMES if name in directory.names]
    return auxiliary_names + sorted(directory.list_run_files(), key=lambda name: name == last_name)


def _move_entry(directory: RunDirectory, name: str, new_name: str) -> None:
    filesystem = directory.filesystem
    source, target = f"{directory.filesystem_path}/{name}", f"{directory.filesystem_path}/{new_name}"
    if is_local(filesystem):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(source, target)
        return
    for path in filesystem.find(source):  # `mv` would read a `[` in a name as a pattern.
        new_path = target + path.removeprefix(source)
        create_directory(filesystem, posixpath.dirname(new_path))
        copy_remote_file(filesystem, path, new_path)
        filesystem.rm_file(path)
