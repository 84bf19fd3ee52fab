"""Run checkpoint writes on a background thread, and let this process's readers wait for them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

_THREAD_NAME_PREFIX = "lightning_cfg-checkpoint-writer"

#: One function per write that may be unfinished, which blocks until it is finished. The set is process-wide
#: because a reader such as ``load`` has a path and no Trainer.
pending_writes: set[Callable[[], object]] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pending_writes.clear)  # The child has no writer thread.


def wait_for_pending_writes() -> None:
    """Block until every background write has succeeded or failed. A writer thread does not wait."""
    if pending_writes and not threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        for wait_for_write in pending_writes.copy():
            wait_for_write()


class BackgroundWriter:
    """Runs jobs in order on one thread. After a failure, it skips jobs until ``raise_error`` is called."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._last_future: Future[None] | None = None
        self._error: BaseException | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @property
    def is_idle(self) -> bool:
        """Whether every submitted job has ended."""
        return self._last_future is None or self._last_future.done()

    def submit_job(self, job: Callable[[], object]) -> None:
        """Queue ``job`` after the earlier jobs."""
        self._executor = self._executor or ThreadPoolExecutor(1, _THREAD_NAME_PREFIX)
        self._last_future = self._executor.submit(self._run_job, job)
        pending_writes.add(self.wait_until_idle)

    def wait_until_idle(self) -> None:
        """Block until every submitted job has ended."""
        if self._last_future is not None:
            wait([self._last_future])

    def raise_error(self) -> None:
        """Wait for the jobs and stop the thread, then raise a failed job's exception, once."""
        self.wait_until_idle()
        pending_writes.discard(self.wait_until_idle)
        if self._executor is not None:
            self._executor.shutdown()
        error, self._error, self._executor, self._last_future = self._error, None, None, None
        if error is not None:
            raise error

    def _run_job(self, job: Callable[[], object]) -> None:
        try:
            if self._error is None:
                job()
        except BaseException as error:
            self._error = error
