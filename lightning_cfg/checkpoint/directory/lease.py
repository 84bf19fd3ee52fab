"""Hold the checkpoint directories for one fit. Existing files are unchanged until the first write."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import ClassVar
from weakref import WeakSet

from lightning_cfg.checkpoint.directory.archive import archive_run
from lightning_cfg.checkpoint.directory.listing import (
    CORRUPT_SUFFIX,
    FOREIGN_SUFFIX,
    RESUMED_SUFFIX,
    STEP_SUFFIX,
    RunDirectory,
    RunMetadata,
    canonicalize_path,
)
from lightning_cfg.checkpoint.directory.lock import WriterMarker, lock_directory
from lightning_cfg.checkpoint.directory.ownership import ChangeLister, DirectoryRequest, RunPlan, plan_run
from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.checkpoint.writer import copy_checkpoint, replace_link_with_copy
from lightning_cfg.utils.filesystem import is_local, remove_path


class DirectoryLease:
    """Exclusive use of a fit's directories. The constructor acquires all of them or raises.

    Args:
        requests: The directories, each once.
        resume_path: The checkpoint that the fit resumes from.
        previous_run: The run of the Trainer's previous fit.
        list_changes: Describes, for an error message, how another run differs.
        is_abandoned: Returns whether the fit has ended. An exception in another callback can end a fit
            without a call to ``release``, so the next lease in this process releases an abandoned one.

    Attributes:
        run: The ownership decision.
        has_started_writing: Whether archiving and backups are done.
        saved_steps: The steps at which this fit has saved, which identify its checkpoints.
    """

    _open_leases: ClassVar["WeakSet[DirectoryLease]"] = WeakSet()
    _is_abandoned: Callable[[], bool]

    def __init__(
        self,
        requests: Sequence[DirectoryRequest],
        resume_path: str | None = None,
        previous_run: RunPlan | None = None,
        list_changes: ChangeLister = lambda _: [],
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        for lease in list(self._open_leases):
            if lease._is_abandoned():
                lease.release()
        with ExitStack() as resources:
            for request in requests:
                resources.enter_context(lock_directory(request.path))
            self.initial_listings = [request.list_directory() for request in requests]
            self.run = plan_run(requests, self.initial_listings, resume_path, previous_run, list_changes)
            self._markers = [WriterMarker(listing) for listing in self.initial_listings]
            for marker in self._markers:
                resources.callback(marker.remove_file)
            self._resources = resources.pop_all()
        self._requests = requests
        self._resume_path = resume_path
        self._is_abandoned = is_abandoned
        self._stale_last_files: dict[str, tuple[str, RunMetadata]] = {}
        self.has_started_writing = False
        self.saved_steps: set[int] = set()
        self._open_leases.add(self)

    @property
    def is_held(self) -> bool:
        """Whether the lease has not been released."""
        return self in self._open_leases

    def prepare_write(self) -> None:
        """Check for a concurrent writer. The first call also archives or backs up the existing files.

        Raises:
            FolderError: If another fit has written to one of the directories.
        """
        markers = [marker for marker in self._markers if not (self.has_started_writing and marker.exists())]
        listings = [marker.create_file(self.run.id, self.saved_steps) for marker in markers]
        if self.has_started_writing:
            return
        for request, directory in zip(self._requests, listings, strict=True):
            if archive_name := self.run.archive_names.get(request.path):
                archive_run(directory, archive_name, link_best=request.link_archived_best)
            elif request.path in self.run.continued_directories:
                self._back_up_last(request, directory)
        self.has_started_writing = True

    def remove_stale_last(self, directory_path: str) -> None:
        """Remove a ``last.ckpt`` that this fit does not update. Call after writing a newer checkpoint."""
        if stale_file := self._stale_last_files.pop(directory_path, None):
            path, metadata = stale_file
            if RunMetadata.read(path) == metadata:  # Otherwise a `ModelCheckpoint` keeps it current.
                remove_path(path)

    def release(self) -> None:
        """Wait for background writes, then remove the markers and unlock the directories."""
        wait_for_pending_writes()
        self._open_leases.discard(self)
        self._resources.close()

    def _back_up_last(self, request: DirectoryRequest, directory: RunDirectory) -> None:
        """Copy ``last.ckpt`` if replacing it would lose a state."""
        name = directory.find_complete(request.last_name)
        if name is None:
            return
        path, metadata = directory.get_path(name), directory.read_metadata(name)
        if suffix := self._choose_backup_suffix(request, path, metadata):
            copy_checkpoint(path, directory.get_path(request.last_name + suffix))
        if not request.saves_last:
            self._stale_last_files[request.path] = path, metadata
        elif request.writes_in_place and is_local(directory.filesystem):
            replace_link_with_copy(path)

    def _choose_backup_suffix(
        self, request: DirectoryRequest, path: str, metadata: RunMetadata
    ) -> str | None:
        if request.is_last_corrupt or (metadata.step < 0 and not request.writes_in_place):
            return CORRUPT_SUFFIX
        if metadata.run is None and metadata.step >= 0:  # It may be another run's.
            return FOREIGN_SUFFIX + self.run.id
        if canonicalize_path(path) == self.run.resume_path:
            return RESUMED_SUFFIX
        if self._resume_path and metadata.progress > RunMetadata.read(self._resume_path).progress:
            return f"{STEP_SUFFIX}{metadata.step or metadata.batch_count}"
        return None
