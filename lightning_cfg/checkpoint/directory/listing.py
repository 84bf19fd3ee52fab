"""List a run directory's checkpoints and read their run metadata, without torch or tensor data."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.checkpoint.reader.byte_source import CheckpointIOError
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.schema import CHECKPOINT_KEY, DIRECTORY_SECTION
from lightning_cfg.errors import CheckpointError
from lightning_cfg.utils.filesystem import (
    REPLACED_SUFFIX,
    PathLike,
    is_local,
    resolve_filesystem,
    strip_credentials,
)

LAST_STEM = "last"
CHECKPOINT_EXTENSION = ".ckpt"
ARCHIVE_DIRECTORY = "archive"

# Suffixes after `last.ckpt`. No file with one of them is a candidate for `find_last`.
RESUMED_SUFFIX = ".resumed"
STEP_SUFFIX = ".step-"
FOREIGN_SUFFIX = ".before-"
CORRUPT_SUFFIX = ".corrupt"
NONFINITE_SUFFIX = ".nonfinite"
_BACKUP_SUFFIXES = (RESUMED_SUFFIX, STEP_SUFFIX, FOREIGN_SUFFIX, CORRUPT_SUFFIX, NONFINITE_SUFFIX)

_FIELD_TYPES = {
    **dict.fromkeys(["run", "path", "pool", "monitor", "mode", "best"], str),
    "score": float,
    "step": int,
    "batch_count": int,
}


@dataclass(frozen=True)
class RunMetadata:
    """What a checkpoint records about its run.

    Attributes:
        run: The run ID, or None unless a Trainer with a ``PoolCheckpoint`` wrote the checkpoint.
        path: The directory that the checkpoint was written for.
        pool: The pool key.
        monitor: The metric of the ranking.
        mode: The direction of the ranking.
        best: The best checkpoint so far, relative to the directory so that the directory can move.
        score: The score of ``best``.
        step: The global step, or -1 if the checkpoint is unreadable.
        batch_count: The number of batches trained.
        is_resumable: Whether the checkpoint holds the optimizer states.
        directories: The directory of each of the run's checkpoint callbacks.
    """

    run: str | None = None
    path: str | None = None
    pool: str | None = None
    monitor: str | None = None
    mode: str | None = None
    best: str | None = None
    score: float | None = None
    step: int = -1
    batch_count: int = 0
    is_resumable: bool = False
    directories: frozenset[str] = frozenset()

    @property
    def progress(self) -> tuple[int, int]:
        """A sort key for the checkpoints of one run. Stepping a raw optimizer leaves ``step`` at 0."""
        return self.step, self.batch_count

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "RunMetadata":
        """Return the metadata in a checkpoint's contents, ignoring values of the wrong type."""
        states = [as_mapping(state) for state in as_mapping(checkpoint.get("callbacks")).values()]
        states = [state for state in states if isinstance(state.get("dirpath"), str)]
        batch_totals = _get_nested(checkpoint, "loops", "fit_loop", "epoch_loop.batch_progress", "total")
        values = {
            **(_get_nested(checkpoint, CHECKPOINT_KEY, DIRECTORY_SECTION) or _read_lightning_ranking(states)),
            "step": checkpoint.get("global_step"),
            "batch_count": batch_totals.get("processed"),
        }
        return cls(
            **{
                name: values[name]
                for name, kind in _FIELD_TYPES.items()
                if isinstance(values.get(name), kind)
            },
            is_resumable="lr_schedulers" in checkpoint,
            directories=frozenset(state["dirpath"] for state in states),
        )

    @classmethod
    def read(cls, path: PathLike) -> "RunMetadata":
        """Return a file's metadata: empty if it is missing, corrupt or in a custom ``CheckpointIO``'s format.

        Raises:
            CheckpointIOError: On an I/O error, which says nothing about the file's contents.
        """
        try:
            with open_checkpoint(path) as checkpoint_file:
                return cls.from_checkpoint(as_mapping(checkpoint_file.contents))
        except CheckpointIOError:
            raise
        except CheckpointError:
            return cls()


class RunDirectory:
    """The listing of a checkpoint directory on any filesystem, at the time of construction.

    Subdirectories belong to other runs, except for checkpoints ``depth`` levels down whose metadata names
    this run: a ``filename`` with slashes puts them there.

    Attributes:
        names: Every entry of the directory.
        checkpoints: The relative names of the run's checkpoints.
    """

    def __init__(self, path: PathLike, *, extension: str = CHECKPOINT_EXTENSION, depth: int = 0) -> None:
        wait_for_pending_writes()
        self.filesystem, self.filesystem_path = resolve_filesystem(path)
        self.path = self.filesystem_path if is_local(self.filesystem) else os.fspath(path).rstrip("/")
        self.extension, self.depth = extension, depth
        self._metadata: dict[str, RunMetadata] = {}
        self.names = self.list_names("")
        self.checkpoints = self._select_checkpoints(self.names)
        if depth:
            self.checkpoints += self._find_nested_checkpoints()

    def list_again(self) -> "RunDirectory":
        """Return a new listing of the same directory."""
        return RunDirectory(self.path, extension=self.extension, depth=self.depth)

    def list_names(self, subdirectory: str) -> list[str]:
        """Return the entries of a subdirectory, relative to this directory; none if it does not exist."""
        parent = posixpath.join(self.filesystem_path, subdirectory).rstrip("/") or "/"
        self.filesystem.invalidate_cache(parent)
        try:
            paths = self.filesystem.ls(parent, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != parent)
        return sorted(posixpath.join(subdirectory, name) for name in names)

    def get_path(self, name: str) -> str:
        """Return the path or URL of ``name``."""
        return posixpath.join(self.path, name)

    def find_name(self, path: PathLike) -> str | None:
        """Return the name of ``path`` if it is one of this run's checkpoints or backups, else None."""
        name = get_relative_name(canonicalize_path(path), canonicalize_path(self.path))
        return name if name in self.list_run_files() else None

    def list_run_files(self) -> list[str]:
        """Return the names of the backups of ``last.ckpt`` and of the run's checkpoints."""
        backups = [
            name
            for name, (stem, suffix) in zip(self.names, map(posixpath.splitext, self.names), strict=True)
            if stem.endswith(self.extension) and suffix.startswith(_BACKUP_SUFFIXES)
        ]
        return [*backups, *self.checkpoints]

    def read_metadata(self, name: str) -> RunMetadata:
        """Return the metadata of ``name``, which is read once."""
        if name not in self._metadata:
            self._metadata[name] = RunMetadata.read(self.get_path(name))
        return self._metadata[name]

    def find_complete(self, name: str) -> str | None:
        """Return ``name``, or its predecessor if a sharded save was killed between its two renames."""
        return next((found for found in (name, name + REPLACED_SUFFIX) if found in self.checkpoints), None)

    def find_last(self) -> str | None:
        """Return the name of ``last.ckpt``, or else of the checkpoint with the most steps."""
        return self.find_complete(LAST_STEM + self.extension) or self._find_furthest(self.checkpoints)

    def read_latest_metadata(self) -> RunMetadata:
        """Return the metadata of the last checkpoint or, if that is unreadable, of the furthest other one."""
        name = self.find_last()
        if name and self.read_metadata(name).step < 0:
            name = self._find_furthest([name, *self.list_run_files()])
        return self.read_metadata(name) if name else RunMetadata()

    def find_best(self) -> str | None:
        """Return the name of the checkpoint with the best monitored score."""
        latest = self.read_latest_metadata()
        if latest.best is None:
            return None
        if name := self._resolve_best(latest):
            return name
        # A second callback can replace the best checkpoint after `last.ckpt` was written.
        later = [other for other in map(self.read_metadata, self.checkpoints) if other.step >= latest.step]
        return next(filter(None, map(self._resolve_best, later)), None)

    def check_single_run(self) -> None:
        """Raise ``CheckpointError`` if ``ModelCheckpoint`` left the ``last`` files of several runs here."""
        numbered_names = [name for name in self.checkpoints if name.startswith(f"{LAST_STEM}-v")]
        last_name = self.find_complete(LAST_STEM + self.extension)
        if last_name and numbered_names and self.read_metadata(last_name).run is None:
            raise CheckpointError(
                f"{self.path} holds the last checkpoints of several runs: "
                f"{', '.join([last_name, *numbered_names])}. Pass the path of one of them."
            )

    def _find_furthest(self, names: list[str]) -> str | None:
        return max(names, key=lambda name: self.read_metadata(name).progress, default=None)

    def _resolve_best(self, metadata: RunMetadata) -> str | None:
        name = metadata.best
        if not name or not all(part and part != ".." for part in name.split("/")):
            return None
        if complete_name := self.find_complete(name):
            return complete_name
        return name if self.filesystem.exists(f"{self.filesystem_path}/{name}") else None

    def _select_checkpoints(self, names: list[str]) -> list[str]:
        names = [name for name in names if is_checkpoint_name(name, self.extension)]
        if ARCHIVE_DIRECTORY not in self.names or not is_local(self.filesystem):
            return names
        # An archived run's best checkpoint leaves a symlink at its previous path.
        archive_path = os.path.realpath(self.get_path(ARCHIVE_DIRECTORY))
        return [
            name
            for name in names
            if not get_relative_name(os.path.realpath(self.get_path(name)), archive_path)
        ]

    def _find_nested_checkpoints(self) -> list[str]:
        names = [name for name in self.names if name != ARCHIVE_DIRECTORY]
        for _ in range(self.depth):
            names = [child for name in names for child in self.list_names(name)]
        run_id, public_path = self.read_latest_metadata().run, strip_credentials(self.path)
        return [
            name
            for name in self._select_checkpoints(names)
            if (metadata := self.read_metadata(name)).path == public_path
            or (run_id and metadata.run == run_id)
        ]


def is_checkpoint_name(name: str, extension: str = CHECKPOINT_EXTENSION) -> bool:
    """Return whether ``name`` is a checkpoint's. Hidden files are temporary files and the Tuner's."""
    is_hidden = posixpath.basename(name).startswith(".")
    return not is_hidden and name.removesuffix(REPLACED_SUFFIX).endswith(extension)


def find_last_checkpoint(path: PathLike) -> str | None:
    """Return the path of a run directory's latest checkpoint, or None if it holds none."""
    directory = RunDirectory(path)
    directory.check_single_run()
    name = directory.find_last()
    return name and directory.get_path(name)


def find_best_checkpoint(path: PathLike) -> str | None:
    """Return the path of a run directory's best checkpoint, or None if the run monitored no metric."""
    directory = RunDirectory(path)
    directory.check_single_run()
    name = directory.find_best()
    return name and directory.get_path(name)


def canonicalize_path(path: PathLike) -> str:
    """Return the canonical form of a path or URL. A symlink to a checkpoint is not followed."""
    filesystem, filesystem_path = resolve_filesystem(path)
    if not is_local(filesystem):
        return str(filesystem.unstrip_protocol(filesystem_path)).rstrip("/")
    if os.path.isdir(filesystem_path) and not filesystem_path.endswith(CHECKPOINT_EXTENSION):
        return os.path.realpath(filesystem_path)
    parent, name = os.path.split(filesystem_path)
    return os.path.join(os.path.realpath(parent), name)


def get_relative_name(path: str, directory: str) -> str | None:
    """Return ``path`` relative to ``directory`` by string comparison, or None if it is not below it."""
    path, prefix = path.replace(os.sep, "/"), directory.replace(os.sep, "/").rstrip("/") + "/"
    return path.removeprefix(prefix) if path.startswith(prefix) else None


def as_mapping(value: object) -> Mapping[str, Any]:
    """Return a value from a file if it is a mapping, else an empty mapping."""
    return value if isinstance(value, Mapping) else {}


def _get_nested(mapping: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    for key in keys:
        mapping = as_mapping(mapping.get(key))
    return mapping


def _read_lightning_ranking(callback_states: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    for state in callback_states:
        best_path, directory = state.get("best_model_path"), state["dirpath"]
        if state.get("monitor") and isinstance(best_path, str):
            best_name = get_relative_name(best_path, directory)
            return {"path": directory, "monitor": state["monitor"], "best": best_name}
    return {}
