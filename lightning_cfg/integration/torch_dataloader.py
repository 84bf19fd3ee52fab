"""The private parts of torch's ``DataLoader`` that an exact resume needs."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, _DatasetKind


@contextmanager
def replace_attributes(owner: object, **replacements: Any) -> Iterator[None]:
    """Replace instance attributes temporarily. A ``DataLoader`` rejects ordinary assignment to some."""
    originals = {name: vars(owner)[name] for name in replacements}
    vars(owner).update(replacements)
    try:
        yield
    finally:
        vars(owner).update(originals)


def has_standard_iterator(loader: object) -> bool:
    """Return whether ``iter(loader)`` runs only ``DataLoader``'s own code."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name) is getattr(DataLoader, name)
        for name in ("__iter__", "_get_iterator", "_index_sampler")
    )


def has_live_workers(loader: object) -> bool:
    """Return whether the next ``iter(loader)`` reuses persistent workers."""
    return (
        bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None
    )


def get_index_sampler_name(loader: DataLoader[Any]) -> str:
    """Return the attribute of ``loader`` that yields the indices of each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def transform_batches(iterator: Any, transform: Callable[[Any], Any]) -> None:
    """Make a loader's iterator return ``transform(batch)``, also to other users of persistent workers."""
    # A strong reference would be a cycle, which delays the shutdown of the workers.
    iterator._next_data = partial(_get_transformed_batch, weakref.ref(iterator), transform)


def _get_transformed_batch(reference: Any, transform: Callable[[Any], Any]) -> Any:
    iterator = reference()
    return transform(type(iterator)._next_data(iterator))


def start_prefetching(iterator: Any, indices: Iterator[Any], first_worker_id: int) -> None:
    """Give ``indices`` to an iterator that was created with none, and send the first to a given worker."""
    iterator._sampler_iter = indices
    if iterator._num_workers:
        for _ in range(first_worker_id):
            next(iterator._worker_queue_idx_cycle)
        for _ in range(iterator._prefetch_factor * iterator._num_workers):
            iterator._try_put_index()


def is_task_outstanding(iterator: Any, task_index: int) -> bool:
    """Return whether a multi-process iterator has yet to return the batch of a task."""
    return task_index in iterator._task_info


def fetch_batches(dataset: Any, index_batches: Iterable[Any], is_batched: bool, collate: Any) -> None:
    """Load and discard batches of a map-style dataset, in the way that a worker loads them."""
    fetcher = _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, is_batched, collate, False)  # type: ignore[no-untyped-call]
    for indices in index_batches:
        fetcher.fetch(indices)


def call_before_each_pass(dataset: Any, function: Callable[[], None]) -> None:
    """Call ``function`` before each pass of this worker over ``dataset``. Use only in a worker process."""
    create_fetcher: Any = _DatasetKind.create_fetcher

    def create_fetcher_after_call(kind: int, fetched_dataset: Any, *args: Any) -> Any:
        if fetched_dataset is dataset:
            function()
        return create_fetcher(kind, fetched_dataset, *args)

    _DatasetKind.create_fetcher = staticmethod(create_fetcher_after_call)  # type: ignore[method-assign]
