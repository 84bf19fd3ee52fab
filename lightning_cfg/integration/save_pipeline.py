"""The stages of every save of a Trainer: collect, check ownership, stage, write and commit.

Lightning's ``strategy.save_checkpoint`` is the only point that every save passes in its final form: callback
hooks are skipped for weights-only saves, and sharded saves bypass ``CheckpointIO``.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_cfg.checkpoint.pending_writes import BackgroundWriter
from lightning_cfg.checkpoint.schema import CHECKPOINT_KEY, FORMAT_VERSION
from lightning_cfg.checkpoint.staging import (
    PickledCheckpoint,
    StagingBuffer,
    fits_in_memory,
    pickle_checkpoint,
)
from lightning_cfg.checkpoint.writer import copy_checkpoint, link_checkpoint, write_checkpoint
from lightning_cfg.errors import emit_warning
from lightning_cfg.integration import checkpoint_io
from lightning_cfg.integration.call_stack import is_handling_exception
from lightning_cfg.integration.collectives import is_true_on_all_ranks, run_on_all_ranks, run_on_rank_zero
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.sharded_save import AsyncShardWriter, count_shard_bytes, write_shards
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.integration.write_signal import WriteSignal
from lightning_cfg.utils.filesystem import PathLike

type AsyncMode = bool | Literal["auto"]


class DirectoryOwner(Protocol):
    """The owner of a Trainer's checkpoint directories, which registers itself with the pipeline."""

    @property
    def is_archive_pending(self) -> bool:
        """Whether the directories still hold a run that this fit will archive."""

    def begin_writing(self) -> None:
        """Archive or back up the existing files. Call on all ranks, once a batch has trained."""

    def check_save(self, path: str) -> bool:
        """Return whether to save to ``path``, or raise. Called on rank zero, and uses no collective."""

    def save_last_checkpoint(self) -> str | None:
        """Save the current state as each directory's last checkpoint, and return the first path."""


@dataclass
class SaveRequest:
    """One save of a checkpoint callback. A plain ``trainer.save_checkpoint`` has only ``path``.

    Attributes:
        path: The destination.
        second_path: Another name for the same checkpoint.
        is_second_path_link: Whether ``second_path`` is a symlink rather than a copy.
        async_mode: Whether to write in the background.
        write_file: Replaces ``write_checkpoint``, on rank zero.
        on_commit: Called on rank zero, in the writing thread, once both names are durable.
        on_failure: Called on every rank, possibly twice, if the checkpoint was not written.
        is_written: Whether this rank knows that both names are durable.
    """

    path: str
    second_path: str | None = None
    is_second_path_link: bool = False
    async_mode: AsyncMode = False
    write_file: Callable[[Any, str], None] | None = None
    on_commit: Callable[[], None] = lambda: None
    on_failure: Callable[[], None] = lambda: None
    is_written: bool = False


class SavePipeline:
    """The saves of one Trainer. At most one is pending, so staging needs one copy of the state.

    Without a ``directory_owner``, a save only collects this package's sections and is then Lightning's.

    Attributes:
        is_enabled: If false, every save is skipped. It must be equal on all ranks, and each Trainer call
            resets it.
        directory_owner: Set by ``PoolCheckpoint``.
    """

    def __init__(self) -> None:
        self.is_enabled = True
        self.directory_owner: DirectoryOwner | None = None
        self._request: SaveRequest | None = None
        self._pending: tuple[SaveRequest, WriteSignal] | None = None
        self._has_async_plugin = False
        self._has_reported_memory = False
        self._reported_collectors: set[str] = set()
        self._writer = BackgroundWriter()
        self._buffer = StagingBuffer()
        self._shard_writer = AsyncShardWriter()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_request": None, "_pending": None}

    def install(self, context: TrainerContext) -> None:
        """Subscribe to the Trainer's saves, for one Trainer call."""
        self._context, self.is_enabled = context, True
        context.hooks.intercept(Hook.TRAINER_SAVE_CHECKPOINT, Subscriber.SAVING, self._call_if_enabled)
        context.hooks.intercept(Hook.SAVE_CHECKPOINT, Subscriber.SAVING, self._run_stages)

    def register_owner(self, directory_owner: DirectoryOwner) -> None:
        """Make every save atomic, ordered and subject to ``directory_owner``."""
        self.directory_owner = directory_owner
        self._has_async_plugin |= checkpoint_io.install_streaming_io(self._trainer.strategy)
        self._context.hooks.subscribe(Hook.FIT_LOOP_RUN, Subscriber.SAVING, self._wait_afterwards)

    @property
    def is_archive_pending(self) -> bool:
        """Whether the checkpoint directories still hold a run that this fit will archive."""
        return self.directory_owner is not None and self.directory_owner.is_archive_pending

    @property
    def _trainer(self) -> Trainer:
        return self._context.trainer

    def begin_writing(self) -> None:
        """Make the checkpoint directories ready for this run's files. Call on all ranks, after a batch."""
        if self.directory_owner is not None:
            self.directory_owner.begin_writing()

    def save_last_checkpoint(self) -> str | None:
        """Write ``last.ckpt`` now, on all ranks. Return its path, or None without a ``PoolCheckpoint``."""
        path = self.directory_owner.save_last_checkpoint() if self.directory_owner else None
        self.finish_writes()
        return path

    def supports_background(self, async_mode: AsyncMode) -> bool:
        """Return whether ``async_mode`` selects background writes for this strategy, memory permitting."""
        strategy = self._trainer.strategy
        if not async_mode or not checkpoint_io.has_standard_save(strategy):
            return False
        return async_mode is True or self._has_async_plugin or checkpoint_io.uses_default_format(strategy)

    def save(self, request: SaveRequest, weights_only: bool) -> None:
        """Save the Trainer's state as ``request`` specifies. Call on all ranks."""
        self._request = request
        try:
            self._trainer.save_checkpoint(request.path, weights_only)
        except BaseException:
            if not (request.is_written or (self._pending and self._pending[0] is request)):
                request.on_failure()
            raise
        finally:
            self._request = None

    def run_after_writes(self, job: Callable[[], None]) -> None:
        """Run ``job`` on each rank once the pending save has succeeded. Call on all ranks."""
        if self._pending:
            self._writer.submit_job(job)
        else:
            run_on_all_ranks(self._trainer, job)

    def finish_writes(self, *, block: bool = True) -> None:
        """Wait for the pending save, and raise its failure on every rank. Call on all ranks.

        Args:
            block: If false, return at once while the write is in progress.
        """
        if self._pending is None or not (block or is_true_on_all_ranks(self._trainer, self._writer.is_idle)):
            return
        with self._clear_pending():
            run_on_all_ranks(self._trainer, self._writer.raise_error)

    def wait_for_writes(self) -> None:
        """Wait for the pending save without a collective, and raise this rank's failure."""
        self._writer.wait_until_idle()
        with self._clear_pending():
            self._writer.raise_error()

    def release_resources(self) -> None:
        """Free the staging memory and the writers' process group. No save may be pending."""
        self._buffer.release_memory()
        self._shard_writer.close()

    @contextmanager
    def _clear_pending(self) -> Iterator[None]:
        self._writer.wait_until_idle()  # An interrupt during the wait leaves the save pending.
        pending, self._pending = self._pending, None
        try:
            yield
        except Exception:
            if pending and not pending[0].is_written:
                pending[0].on_failure()
            raise
        finally:
            if pending:
                pending[1].close()

    @contextmanager
    def _wait_afterwards(self) -> Iterator[None]:
        """Let every callback's ``on_exception`` see complete files."""
        try:
            yield
        finally:
            self._writer.wait_until_idle()

    def _should_skip_save(self) -> bool:
        # The parent of spawned workers runs no stage, and holds the untrained model until they succeed.
        return not self.is_enabled or (self._context.stage is None and is_handling_exception())

    def _call_if_enabled(self, call_next: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not self._should_skip_save():
            call_next(*args, **kwargs)

    def _run_stages(
        self,
        call_next: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: PathLike,
        storage_options: Any = None,
    ) -> None:
        if self._should_skip_save():
            return
        failures = self._collect_sections(checkpoint)
        if self.directory_owner is None:
            call_next(checkpoint, filepath, storage_options=storage_options)
        else:
            request = self._request
            if request is None or request.path != filepath:  # A signal handler can save during a request.
                request = SaveRequest(os.fspath(filepath))
            if not (self.supports_background(request.async_mode) and self._write_later(checkpoint, request)):
                self._write_now(checkpoint, request, call_next, storage_options)
        # Warn after the write, since a program may turn warnings into errors.
        for name in failures.keys() - self._reported_collectors:
            self._reported_collectors.add(name)
            emit_warning(
                f"{name} could not add its record, so the checkpoint is saved without it: {failures[name]!r}"
            )

    def _collect_sections(self, checkpoint: dict[str, Any]) -> dict[str, Exception]:
        """Add this package's entry to ``checkpoint``, and return the failures by callback name."""
        sections: dict[str, Any] = {}
        failures = {}
        for callback_name, collect_sections in self._context.section_collectors:
            try:
                sections.update(collect_sections(self._trainer, checkpoint))
            except Exception as error:
                failures[callback_name] = error
        if sections:
            checkpoint[CHECKPOINT_KEY] = {"format": FORMAT_VERSION, **sections}
        return failures

    def _check_ownership(self, path: str) -> bool:
        owner = self.directory_owner
        return owner is None or not self._trainer.is_global_zero or owner.check_save(path)

    def _write_now(
        self, checkpoint: dict[str, Any], request: SaveRequest, call_next: Callable[..., None], options: Any
    ) -> None:
        """Write on this thread. Where the strategy permits, no collective precedes the commit.

        After an exception or a signal on one rank, the others may never reach a collective.
        """
        trainer, strategy = self._trainer, self._trainer.strategy
        is_independent = checkpoint_io.saves_without_collectives(strategy)

        def call_strategy(path: str) -> None:
            call_next(dict(checkpoint), path, storage_options=options)  # A sharded save pops keys.
            checkpoint_io.wait_for_async_io(strategy)

        def write_to(path: str) -> None:
            if request.write_file:
                if trainer.is_global_zero:
                    request.write_file(checkpoint, path)
            elif checkpoint_io.saves_shards(strategy):
                write_shards(trainer, call_strategy, path)
            elif is_independent:
                call_strategy(path)
            else:
                run_on_all_ranks(trainer, partial(call_strategy, path))

        def check_and_write() -> None:
            check = partial(self._check_ownership, request.path)
            if check() if is_independent else run_on_rank_zero(trainer, check):
                self._write_and_commit(request, write_to)

        self._writer.wait_until_idle()
        run_on_all_ranks(trainer, check_and_write)
        request.is_written = True
        if not is_handling_exception():
            self.finish_writes()

    def _write_later(self, checkpoint: dict[str, Any], request: SaveRequest) -> bool:
        """Stage the checkpoint and queue its write. Return False if there is too little memory."""
        trainer = self._trainer
        self.finish_writes()
        if not run_on_rank_zero(trainer, partial(self._check_ownership, request.path)):
            return True
        is_sharded = checkpoint_io.saves_shards(trainer.strategy)
        write_to = (self._stage_shards if is_sharded else self._stage_file)(checkpoint, request)
        if write_to is None:
            if not self._has_reported_memory:
                self._has_reported_memory = True
                rank_zero_info("Saving synchronously: a copy of the checkpoint does not fit in host memory.")
            return False
        signal = WriteSignal(trainer)

        def run_write() -> None:
            try:
                self._write_and_commit(request, write_to)
            except BaseException:
                if not request.is_written:
                    request.on_failure()
                raise
            finally:
                signal.send()

        self._pending = request, signal
        if is_sharded or trainer.is_global_zero:
            self._writer.submit_job(run_write)
        signal.start_waiting()
        return True

    def _stage_shards(self, checkpoint: dict[str, Any], request: SaveRequest) -> Callable[[str], None] | None:
        trainer = self._trainer
        if request.async_mode == "auto":
            node_bytes = count_shard_bytes(checkpoint) * trainer.num_devices
            if not is_true_on_all_ranks(trainer, fits_in_memory(node_bytes)):
                return None
        complete_write = self._shard_writer.start_write(trainer, checkpoint, request.path)
        return lambda path: complete_write() if path == request.path else self._copy_shards(request)

    def _copy_shards(self, request: SaveRequest) -> None:
        if self._trainer.is_global_zero and request.second_path:
            copy_checkpoint(request.path, request.second_path)

    def _stage_file(self, checkpoint: dict[str, Any], request: SaveRequest) -> Callable[[str], None] | None:
        strategy = self._trainer.strategy
        staged: PickledCheckpoint | dict[str, Any] = {}

        def stage_checkpoint() -> bool:
            nonlocal staged
            pickled = pickle_checkpoint(checkpoint)
            if request.async_mode == "auto" and not self._buffer.can_hold(pickled):
                return False
            staged = self._buffer.stage_checkpoint(pickled)
            if request.write_file or not checkpoint_io.uses_default_format(strategy):
                staged = staged.unpickle()
            return True

        if not run_on_rank_zero(self._trainer, stage_checkpoint):
            return None
        if isinstance(staged, PickledCheckpoint) or request.write_file:
            return partial(request.write_file or write_checkpoint, staged)

        def call_plugin(path: str) -> None:
            strategy.checkpoint_io.save_checkpoint(dict(staged), path)
            checkpoint_io.wait_for_async_io(strategy)

        return call_plugin

    def _write_and_commit(self, request: SaveRequest, write_to: Callable[[str], None]) -> None:
        is_global_zero = self._trainer.is_global_zero
        write_to(request.path)
        if request.second_path and not checkpoint_io.uses_default_format(self._trainer.strategy):
            write_to(request.second_path)
        elif request.second_path and is_global_zero:
            add_name = link_checkpoint if request.is_second_path_link else copy_checkpoint
            add_name(request.path, request.second_path)
        if is_global_zero:
            request.is_written = True
            request.on_commit()


def get_save_pipeline(trainer: Trainer) -> SavePipeline:
    """Return the save pipeline of ``trainer``."""
    return get_context(trainer).get_state(SavePipeline)


def install_save_pipeline(context: TrainerContext) -> None:
    """Route every save of the current Trainer call through the pipeline."""
    context.get_state(SavePipeline).install(context)
