"""Keep loader workers alive when a scheduler sends SIGTERM to every process of a job.

The death of a worker raises an error in the training process, which then cannot reach a batch boundary.
"""

import ctypes
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_cfg.integration.torch_dataloader import has_standard_iterator, replace_attributes


@contextmanager
def protect_workers(loaders: Iterable[Any]) -> Iterator[None]:
    """Make the workers that start in this context ignore SIGTERM until ``release_workers`` is called."""
    with ExitStack() as stack:
        for loader in loaders:
            if has_standard_iterator(loader) and loader.num_workers:
                is_protected = _get_shared_flag(os.getpid())
                is_protected.value = True
                initialize = functools.partial(_initialize_worker, is_protected, loader.worker_init_fn)
                stack.enter_context(replace_attributes(loader, worker_init_fn=initialize))
        yield


def release_workers() -> None:
    """Let SIGTERM end the workers again, which is how the interpreter stops them at exit."""
    if _get_shared_flag.cache_info().currsize:
        _get_shared_flag(os.getpid()).value = False


@functools.cache
def _get_shared_flag(process_id: int) -> Any:
    return multiprocessing.RawValue(ctypes.c_bool)


def _initialize_worker(is_protected: Any, user_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    def handle_sigterm(signal_number: int, frame: Any) -> None:
        if not is_protected.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, handle_sigterm)
    if user_init_fn is not None:
        user_init_fn(worker_id)
