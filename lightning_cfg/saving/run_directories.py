"""The checkpoint directories of a Trainer, acquired together on rank zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.directory.lease import DirectoryLease
from lightning_cfg.checkpoint.directory.listing import RunMetadata, canonicalize_path, get_relative_name
from lightning_cfg.checkpoint.directory.ownership import ChangeLister, DirectoryRequest, RunPlan
from lightning_cfg.checkpoint.schema import TENSOR_STORE_DIRECTORY
from lightning_cfg.checkpoint.tensor_store import TensorStore
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import CheckpointError, FolderError, emit_warning
from lightning_cfg.integration.call_stack import is_handling_exception
from lightning_cfg.integration.collectives import gather_from_ranks, run_on_all_ranks, run_on_rank_zero
from lightning_cfg.integration.model_checkpoint import ModelCheckpointAdapter
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.saving.run_status import StatusRecorder


@dataclass
class CheckpointCallbacks:
    """The ``PoolCheckpoint`` callbacks of the current Trainer call, published in ``attach``.

    Attributes:
        callbacks: The callbacks, in the Trainer's order.
        config: The first non-empty config among them.
        is_prepared: Whether their directories have been resolved and, for a fit, acquired.
    """

    callbacks: list[Any] = field(default_factory=list)
    config: RunConfig = field(default_factory=RunConfig)
    is_prepared: bool = False


class RunDirectories:
    """The directories of a Trainer's latest fit, and the save pipeline's ``DirectoryOwner``.

    The state is per Trainer, not per callback: a callback that is reused in a new Trainer starts a new run.

    Attributes:
        run: The run of the latest fit, or None if its directories were rejected.
        own_run: The run that the Trainer's state belongs to, which a fit without ``ckpt_path`` continues.
    """

    def __init__(self) -> None:
        self.run: RunPlan | None = None
        self.own_run: RunPlan | None = None
        self._requests: list[DirectoryRequest] = []
        self._callbacks: Sequence[ModelCheckpointAdapter] = []
        self._lease: DirectoryLease | None = None
        self._status: StatusRecorder | None = None
        self._tensor_stores: dict[str, TensorStore] = {}
        self._has_trained = False
        self._has_started_writing = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lease": None, "_status": None}

    @property
    def is_archive_pending(self) -> bool:
        """Whether the directories still hold a run that this fit will archive."""
        return bool(self.run and self.run.archive_names and not self._has_started_writing)

    def acquire(
        self,
        context: TrainerContext,
        requests_by_callback: Mapping[ModelCheckpointAdapter, DirectoryRequest],
        list_changes: ChangeLister,
        public_config: Mapping[Any, Any] | None,
    ) -> None:
        """Acquire every directory for a fit, and start the callbacks. Call on all ranks.

        Raises:
            FolderError: If a directory is locked, is not writable, or holds another run.
            CheckpointError: If the ranks would not resume from the same checkpoint.
        """
        self._trainer = trainer = context.trainer
        _check_same_checkpoint(trainer, context.checkpoint_path)
        self._release_lease()
        merged: dict[str, DirectoryRequest] = {}
        for request in requests_by_callback.values():
            merged[request.path] = merged.get(request.path, request).merge_with(request)
        self._requests, self._callbacks = list(merged.values()), list(requests_by_callback)
        self.run, self.own_run = None, self.get_continued_run(trainer)
        self._has_trained = self._has_started_writing = False
        self._tensor_stores = {}
        trainer_reference = ref(trainer)

        def is_abandoned() -> bool:
            return (owner := trainer_reference()) is None or owner.state.stopped

        def create_lease() -> RunPlan:
            self._lease = lease = DirectoryLease(
                self._requests, context.checkpoint_path, self.own_run, list_changes, is_abandoned
            )
            self._status = StatusRecorder(trainer, lease.run.directories, lease.run.id, public_config)
            for listing in lease.initial_listings:
                if TENSOR_STORE_DIRECTORY in listing.names:  # Its entries may become garbage.
                    self.get_tensor_store(listing.path)
            if not any(listing.checkpoints for listing in lease.initial_listings):
                self._status.start()
            return lease.run

        self.run = run_on_rank_zero(trainer, create_lease)
        for callback in self._callbacks:
            callback.start_fit(self.run)

    def get_continued_run(self, trainer: Trainer) -> RunPlan | None:
        """Return the run that a fit without ``ckpt_path`` would continue."""
        return self.own_run if trainer.global_step or trainer.current_epoch else None

    def adopt_run(self) -> None:
        """Record that the Trainer's state belongs to the run. Call once the state is fully restored."""
        if self.run and not self.is_archive_pending:
            self.own_run = self.run

    def begin_writing(self) -> None:
        """Archive or back up the existing files. Call on all ranks, once a batch has trained."""
        if self.run and not self._has_trained:
            if self.run.archive_names or self.run.continued_directories:
                self._has_started_writing |= run_on_rank_zero(self._trainer, self._prepare_write)
            self._has_trained, self.own_run = True, self.run

    def check_save(self, path: str) -> bool:
        """Return whether to save to ``path``. Called on rank zero.

        Raises:
            FolderError: If ``path`` is in a directory that belongs to another run.
        """
        if self._lease:
            self._lease.saved_steps.add(self._trainer.global_step)
        directory = self._find_directory(path)
        if directory is None:
            return True
        if not self._has_trained and is_handling_exception():
            return False  # The model is untrained or half restored, so the existing files are better.
        self._has_started_writing |= self._prepare_write()
        if self.run is None or (directory in self.run.archive_names and not self._has_started_writing):
            raise FolderError(
                f"Cannot save {path}: {directory} belongs to another run, because this Trainer's fit never "
                "trained there. Save to another directory."
            )
        return True

    def save_last_checkpoint(self) -> str | None:
        """Save the current state as each directory's last checkpoint, and return the first path."""
        savers: dict[str, ModelCheckpointAdapter] = {}
        for callback in sorted(self._callbacks, key=lambda callback: not callback.save_last):
            if callback.is_active:
                savers.setdefault(callback.directory, callback)
        paths = [callback.save_last_checkpoint(self._trainer) for callback in savers.values()]
        return next(filter(None, paths), None)

    def get_tensor_store(self, directory: str) -> TensorStore:
        """Return this fit's tensor store for ``directory``."""
        return self._tensor_stores.setdefault(directory, TensorStore(directory))

    def remove_obsolete_files(self, directory: str, *, has_resumable_save: bool) -> None:
        """Remove unreferenced tensors and, given a newer checkpoint, a ``last.ckpt`` that is not updated."""
        if self._lease and has_resumable_save:
            self._lease.remove_stale_last(directory)
        if directory in self._tensor_stores:
            self._tensor_stores[directory].collect_garbage()

    def wait_after_exception(self, exception: BaseException) -> None:
        """Wait for the pending save, and report its failure without replacing ``exception``."""
        try:
            get_save_pipeline(self._trainer).wait_for_writes()
        except Exception as error:
            exception.add_note(f"A background checkpoint write also failed: {error!r}")
            if not isinstance(exception, Exception):  # `SystemExit` prints no traceback.
                emit_warning(f"A background checkpoint write failed: {error!r}")

    def finish_callback(self, callback: ModelCheckpointAdapter, exception: BaseException | None) -> None:
        """End the saves of ``callback``, and release the directories once no callback is active."""
        callback.is_active = False
        if not any(other.is_active for other in self._callbacks):
            get_save_pipeline(self._trainer).release_resources()
            if self._status:
                self._status.finish(exception)
            self._release_lease()

    def _find_directory(self, path: str) -> str | None:
        canonical_path = canonicalize_path(path) if self._requests else ""
        for request in self._requests:
            name = get_relative_name(canonical_path, canonicalize_path(request.path))
            if name and name.count("/") <= request.depth:
                return request.path
        return None

    def _prepare_write(self) -> bool:
        if not (self._lease and self._lease.is_held and self._status):
            return False
        self._lease.prepare_write()
        self._status.start()
        return True

    def _release_lease(self) -> None:
        lease, self._lease, self._status = self._lease, None, None
        if lease:
            lease.release()


def _check_same_checkpoint(trainer: Trainer, path: str | None) -> None:
    """Raise on all ranks unless they resume from one state. Nodes can have different files at one path."""
    if trainer.world_size == 1:
        return
    metadata = run_on_all_ranks(trainer, lambda: RunMetadata.read(path) if path else None)
    found = gather_from_ranks(trainer, metadata and (metadata.run, metadata.step))
    if other_rank := next((rank for rank, state in enumerate(found) if state != found[0]), 0):
        first, other = (
            f"step {state[1]:,} of run {state[0]}" if state and state[1] >= 0 else "no checkpoint"
            for state in (found[0], found[other_rank])
        )
        raise CheckpointError(
            f"Only some ranks found the checkpoint to resume from: rank 0 found {first}, and rank "
            f"{other_rank} found {other}. Put the checkpoint directory on a filesystem that every rank can "
            "read."
        )
