"""Find the runs under a directory and the settings in which they differ. Imports no torch."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_cfg.checkpoint.compare import ABSENT, are_settings_equal
from lightning_cfg.checkpoint.directory.listing import (
    ARCHIVE_DIRECTORY,
    CHECKPOINT_EXTENSION,
    LAST_STEM,
    RunDirectory,
    RunMetadata,
    is_checkpoint_name,
)
from lightning_cfg.checkpoint.directory.status import STATUS_FILE_NAME, RunStatus, StatusRecord, read_status
from lightning_cfg.checkpoint.reader.byte_source import translate_read_errors
from lightning_cfg.checkpoint.reader.stored_weights import ProgressCallback
from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.checkpoint.schema import (
    CHECKPOINT_KEY,
    CONFIG_SECTION,
    FORMAT_VERSION,
    TENSOR_STORE_DIRECTORY,
)
from lightning_cfg.config.settings import iter_settings
from lightning_cfg.errors import CheckpointError
from lightning_cfg.reporting.overview import BestScore, RunOverview
from lightning_cfg.utils.filesystem import PathLike, is_local, resolve_filesystem
from lightning_cfg.utils.key_paths import KeyPath

_SKIPPED_DIRECTORIES = frozenset({"__pycache__", "node_modules"})
_REMOTE_READER_COUNT = 16


class ListedRun(NamedTuple):
    """The latest state of one run."""

    #: The run's path, relative to the listed directory.
    name: str
    #: None if the run has saved no checkpoint.
    checkpoint: str | None
    step: int | None
    best: BestScore | None
    settings: dict[KeyPath, Any]
    run_id: str | None
    #: None if the run recorded no status.
    status: RunStatus | None


class RunListing(NamedTuple):
    """The runs that were read, and an error message for each file that could not be."""

    runs: list[ListedRun]
    errors: list[str]


def list_runs(directory: PathLike, progress: ProgressCallback | None = None) -> RunListing:
    """Read the latest state of each run at or below ``directory``. An unreadable run hides no other."""
    root = os.fspath(directory)
    names = find_run_directories(root, include_unsaved=True)
    listing = RunListing([], [])
    with ThreadPoolExecutor(1 if is_local(resolve_filesystem(root)[0]) else _REMOTE_READER_COUNT) as executor:
        try:
            results = executor.map(lambda name: _read_directory(root, name), names)
            for done_count, result in enumerate(results, 1):
                listing.runs.extend(result.runs)
                listing.errors.extend(result.errors)
                if progress:
                    progress(done_count, len(names))
        finally:
            executor.shutdown(cancel_futures=True)
    return RunListing(_merge_nested_runs(listing.runs), listing.errors)


def find_run_directories(root: str, *, include_unsaved: bool = False) -> list[str]:
    """Return the directories at or below ``root`` that hold checkpoints, relative to it.

    Hidden directories are skipped. ``include_unsaved`` adds those that hold only a status file.
    """
    with translate_read_errors(root):
        filesystem, root_path = resolve_filesystem(root)
        filesystem.invalidate_cache()
        if not filesystem.isdir(root_path):
            raise CheckpointError(f"{root} is not a directory. Pass a directory that contains runs.")
        names = []
        for parent, subdirectories, files in filesystem.walk(root_path):
            sharded_checkpoints = list(filter(is_checkpoint_name, subdirectories))
            skipped = {*_SKIPPED_DIRECTORIES, *sharded_checkpoints}
            has_checkpoints = sharded_checkpoints or any(map(is_checkpoint_name, files))
            if has_checkpoints or (include_unsaved and STATUS_FILE_NAME in files):
                names.append(posixpath.relpath(parent, root_path))
                skipped |= {"snapshots", TENSOR_STORE_DIRECTORY}
            subdirectories[:] = [
                name for name in subdirectories if name not in skipped and not name.startswith(".")
            ]
    return sorted(names)


def find_differing_settings(runs: Sequence[ListedRun]) -> list[KeyPath]:
    """Return the paths of the settings whose value is not equal in all ``runs``."""

    def has_different_values(path: KeyPath) -> bool:
        first, *others = (run.settings.get(path, ABSENT) for run in runs)
        return not all(are_settings_equal(first, other) for other in others)

    return list(filter(has_different_values, dict.fromkeys(path for run in runs for path in run.settings)))


def _read_directory(root: str, name: str) -> RunListing:
    listing = RunListing([], [])
    path = root if name == "." else posixpath.join(root, name)
    with _collect_errors(listing.errors), translate_read_errors(path):
        directory = RunDirectory(path)
        status = None
        if STATUS_FILE_NAME in directory.names:
            with _collect_errors(listing.errors):
                status = read_status(path)
        checkpoints = [
            checkpoint
            for checkpoint in _find_latest_checkpoints(directory)
            if not _is_archive_link(directory.get_path(checkpoint))
        ]
        for checkpoint in checkpoints:
            label = name if len(checkpoints) == 1 else posixpath.join(name, checkpoint).removeprefix("./")
            with _collect_errors(listing.errors):
                listing.runs.append(_read_saved_run(label, posixpath.join(path, checkpoint), status))
        if status and not checkpoints:
            listing.runs.append(_describe_unsaved_run(name, status))
    return listing


@contextmanager
def _collect_errors(messages: list[str]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        messages.append(str(error))


def _find_latest_checkpoints(directory: RunDirectory) -> list[str]:
    """Return the name of the latest checkpoint of each run in ``directory``."""
    if len(directory.checkpoints) == 1:
        return directory.checkpoints
    if last := directory.find_complete(LAST_STEM + CHECKPOINT_EXTENSION):
        # ModelCheckpoint adds a version number to the last checkpoint of each later run.
        return [last, *(name for name in directory.checkpoints if name.startswith(f"{LAST_STEM}-v"))]
    latest_by_run: dict[object, str] = {}
    for name in sorted(directory.checkpoints, key=lambda name: directory.read_metadata(name).step):
        metadata = directory.read_metadata(name)
        latest_by_run[metadata.run or metadata.directories or name] = name
    return list(latest_by_run.values())


def _is_archive_link(path: str) -> bool:
    """Return whether ``path`` is the symlink that archiving leaves at the path of a best checkpoint."""
    return os.path.islink(path) and os.readlink(path).lstrip("./").startswith(f"{ARCHIVE_DIRECTORY}/")


def _read_saved_run(name: str, checkpoint: str, status: StatusRecord | None) -> ListedRun:
    overview = RunOverview.from_path(checkpoint)
    record, settings = overview.record, dict(iter_settings(overview.settings))
    run_id = RunMetadata.from_checkpoint(record.contents).run
    run_status = status.status if status and status.run_id == run_id else None
    return ListedRun(name, record.name, record.global_step, overview.best, settings, run_id, run_status)


def _describe_unsaved_run(name: str, status: StatusRecord) -> ListedRun:
    # RunRecord applies the size limits and the redaction that a checkpoint's config gets.
    record = RunRecord(name, {CHECKPOINT_KEY: {"format": FORMAT_VERSION, CONFIG_SECTION: status.config}})
    settings = dict(iter_settings(RunOverview(record, None).settings))
    return ListedRun(name, None, status.step, None, settings, status.run_id, status.status)


def _merge_nested_runs(runs: list[ListedRun]) -> list[ListedRun]:
    """Merge into its run each subdirectory that a ``filename`` with slashes created."""
    runs_by_name = {run.name: run for run in runs}
    for run in runs:
        segments = run.name.split("/")
        for end in range(len(segments)):
            parent = runs_by_name.get("/".join(segments[:end]) or ".")
            if segments[end] == ARCHIVE_DIRECTORY or parent is None or parent.name == run.name:
                continue
            if run.run_id is not None and parent.run_id == run.run_id:
                del runs_by_name[run.name]
                if run.checkpoint and (parent.checkpoint is None or (run.step or 0) > (parent.step or 0)):
                    runs_by_name[parent.name] = run._replace(name=parent.name, status=parent.status)
                break
    return list(runs_by_name.values())
