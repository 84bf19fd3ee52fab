"""Carry the random state of each loader worker to the training process, and back into a new worker."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_cfg.integration.torch_dataloader import (
    call_before_each_pass,
    fetch_batches,
    replace_attributes,
    transform_batches,
)
from lightning_cfg.resume.recorded_iterator import DataSources
from lightning_cfg.resume.state_codec import decode_state, encode_state


class WorkerState(NamedTuple):
    """What makes a new worker equal to an existing one."""

    #: The pickled generator states, or None if the worker has only been seeded. It is unpickled at a save.
    random: bytes | None = None
    #: The indices of the batches that the worker has loaded since, which training never used.
    discarded_batches: tuple[Any, ...] = ()
    #: The encoded attributes of an iterable dataset.
    attributes: Mapping[str, Any] | None = None


class WorkerReport(NamedTuple):
    """What a worker sends in place of a batch. As a named tuple, it supports ``pin_memory``."""

    batch: Any
    worker_id: int
    random: bytes
    #: The pickled ``WorkerState`` from before the pass, with the first batch of an iterable dataset's pass.
    pass_start: bytes | None


def encode_worker_states(states: Mapping[int, WorkerState]) -> list[Any]:
    """Return ``states`` as checkpoint data."""
    return [
        {
            "id": worker_id,
            "random": encode_state(state.random and pickle.loads(state.random)),
            "discarded_batches": encode_state(state.discarded_batches),
            "attributes": state.attributes,
        }
        for worker_id, state in states.items()
    ]


def decode_worker_states(entries: list[Any]) -> dict[int, WorkerState]:
    """Return the states that ``encode_worker_states`` encoded."""
    return {
        entry["id"]: WorkerState(
            entry["random"] and pickle.dumps(decode_state(entry["random"])),
            decode_state(entry["discarded_batches"]),
            entry["attributes"],
        )
        for entry in entries
    }


def start_workers(
    loader: DataLoader[Any],
    states: Mapping[int, WorkerState],
    receive_report: Callable[[WorkerReport], Any],
) -> Iterator[Any]:
    """Return ``iter(loader)`` with new workers that begin in ``states``.

    ``receive_report`` is called for each batch that the iterator returns, and returns the batch.
    """
    worker = _Worker(loader, states)
    with replace_attributes(loader, collate_fn=worker.collate_samples, worker_init_fn=worker.initialize):
        iterator = iter(loader)
    transform_batches(iterator, receive_report)
    return iterator


class _Worker:
    """The ``worker_init_fn`` and ``collate_fn`` of a loader. Each worker process has its own copy."""

    def __init__(self, loader: DataLoader[Any], states: Mapping[int, WorkerState]) -> None:
        self._user_init_fn = loader.worker_init_fn
        self._user_collate_fn = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._is_persistent = loader.persistent_workers
        self._states = dict(states)
        self._pass_start: bytes | None = None

    def initialize(self, worker_id: int) -> None:
        if self._user_init_fn is not None:
            self._user_init_fn(worker_id)
        worker_info = get_worker_info()
        assert worker_info is not None
        dataset, state = worker_info.dataset, self._states.get(worker_id, WorkerState())
        self._worker_id = worker_id
        self._sources = DataSources({"dataset": dataset, "collate_fn": self._user_collate_fn})
        if state.random:
            self._sources.random.restore_state(pickle.loads(state.random))
        if state.attributes:
            self._sources.attributes.restore_state(state.attributes)
        if state.discarded_batches:
            fetch_batches(dataset, state.discarded_batches, self._is_batched, self._user_collate_fn)
        if self._is_persistent and isinstance(dataset, IterableDataset):
            call_before_each_pass(dataset, self._record_pass_start)

    def collate_samples(self, samples: Any) -> WorkerReport:
        batch = self._user_collate_fn(samples)
        pass_start, self._pass_start = self._pass_start, None
        return WorkerReport(batch, self._worker_id, self._dump_random_state(), pass_start)

    def _record_pass_start(self) -> None:
        state = WorkerState(self._dump_random_state(), attributes=self._sources.attributes.capture_state())
        self._pass_start = pickle.dumps(state)

    def _dump_random_state(self) -> bytes:
        return pickle.dumps(self._sources.random.capture_state())
