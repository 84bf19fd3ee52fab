"""Record the status of a fit in its checkpoint directories."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_cfg.checkpoint.directory import status as status_file
from lightning_cfg.checkpoint.directory.status import RunStatus, StatusRecord, read_status, write_status
from lightning_cfg.utils.filesystem import strip_credentials


class StatusRecorder:
    """Write ``running`` with a periodic heartbeat, then the outcome of the fit. Use it on rank zero only.

    A failed write is logged and never fails the fit.

    Args:
        trainer: The Trainer that runs the fit.
        directories: The run's checkpoint directories.
        run_id: The ID that the run's checkpoints store.
        config: The run's config as plain data, with secrets redacted.
    """

    def __init__(
        self, trainer: Trainer, directories: Sequence[str], run_id: str, config: Mapping[Any, Any] | None
    ) -> None:
        self._trainer = trainer
        self._directories = directories
        self._run_id = run_id
        self._config = dict(config or {})
        self._heartbeat_thread: threading.Thread | None = None
        self._is_finished = threading.Event()

    def start(self) -> None:
        """Write ``running`` and start the heartbeat. Further calls have no effect."""
        if self._heartbeat_thread is not None:
            return
        for directory in self._directories:
            self._write_status(directory, RunStatus.RUNNING)
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="lightning-cfg-status", daemon=True
        )
        self._heartbeat_thread.start()

    def finish(self, exception: BaseException | None = None) -> None:
        """Stop the heartbeat and write the outcome. Has no effect before ``start`` or when called again."""
        if self._heartbeat_thread is None or self._is_finished.is_set():
            return
        self._is_finished.set()
        self._heartbeat_thread.join()
        self._update_status(self._classify_outcome(exception))

    def _classify_outcome(self, exception: BaseException | None) -> RunStatus:
        trainer = self._trainer
        if exception is not None:
            # Lightning reports SIGTERM as a SystemExit and SIGINT as a KeyboardInterrupt.
            return RunStatus.FAILED if isinstance(exception, Exception) else RunStatus.INTERRUPTED
        has_reached_limit = 0 <= trainer.max_steps <= trainer.global_step or (
            trainer.max_epochs is not None
            and 0 <= trainer.max_epochs <= trainer.current_epoch
            and trainer.is_last_batch
        )
        return (
            RunStatus.STOPPED_EARLY if trainer.should_stop and not has_reached_limit else RunStatus.FINISHED
        )

    def _send_heartbeats(self) -> None:
        while not self._is_finished.wait(status_file.HEARTBEAT_INTERVAL_SECONDS):
            if self._trainer.state.stopped:
                return  # The fit ended without reaching `finish`, so the heartbeat must time out.
            self._update_status(RunStatus.RUNNING)

    def _update_status(self, status: RunStatus) -> None:
        """Write ``status`` to each directory that has not been deleted or taken over by another run."""
        for directory in self._directories:
            try:
                record = read_status(directory)
            except Exception:  # Ownership cannot be confirmed; the next heartbeat retries.
                continue
            if record is not None and record.run_id == self._run_id:
                self._write_status(directory, status)

    def _write_status(self, directory: str, status: RunStatus) -> None:
        try:
            write_status(
                directory, StatusRecord(self._run_id, status, self._trainer.global_step, self._config)
            )
        except Exception as error:  # fsspec backends raise their own exception classes.
            rank_zero_info(strip_credentials(f"Cannot write the run status to {directory}: {error}"))
