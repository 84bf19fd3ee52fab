"""Track the position in one training loader, and continue from a saved position.

A tracker iterates the user's own loader, so it yields the same batches and draws the same random numbers.
"""

import copy
import inspect
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, override

from lightning.fabric.utilities.data import sized_len
from rich.console import Console
from rich.progress import track
from torch.utils import data

from lightning_cfg.integration.torch_dataloader import (
    get_index_sampler_name,
    has_live_workers,
    has_standard_iterator,
    is_task_outstanding,
    replace_attributes,
    start_prefetching,
)
from lightning_cfg.resume.consumed_samples import ConsumedSamples, get_sample_indices
from lightning_cfg.resume.recorded_iterator import DataSources, PassLog, PassPosition, compute_checksum
from lightning_cfg.resume.worker_signals import protect_workers
from lightning_cfg.resume.worker_state import (
    WorkerReport,
    WorkerState,
    decode_worker_states,
    encode_worker_states,
    start_workers,
)

# These use the global generators before their first index at the latest.
_EAGER_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def make_tracker(loader: Any) -> "LoaderTracker":
    """Return the tracker for the kind of ``loader``."""
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulTracker(loader)
    is_standard = has_standard_iterator(loader) and not has_live_workers(loader)
    if is_standard and not isinstance(loader.dataset, data.IterableDataset):
        return MapStyleTracker(loader)
    return ReplayTracker(loader, reports_workers=is_standard and loader.persistent_workers)


class LoaderTracker(ABC):
    """Starts the passes over one loader, and knows the position in the current pass."""

    kind: str

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.sources = DataSources({"loader": loader})
        #: The state from which the workers' base seed was drawn.
        self._creation_state: Mapping[str, Any] = {}
        #: Replaced and never modified, because markers refer to it.
        self._worker_states: Mapping[int, WorkerState] = {}

    @property
    def worker_count(self) -> int:
        """The number of worker processes."""
        return self.loader.num_workers if isinstance(self.loader, data.DataLoader) else 0

    def get_layout(self) -> dict[str, Any]:
        """Return the settings that must be equal for a pass to continue exactly."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(self.loader if batch_sampler is None else batch_sampler, "batch_size", None)
        return {
            "kind": self.kind,
            "batch_size": batch_size if type(batch_size) is int else None,
            "num_workers": self.worker_count,
            "in_order": bool(not self.worker_count or self.loader.in_order),
            "dataset_length": sized_len(getattr(self.loader, "dataset", None)),
        }

    @abstractmethod
    def start_pass(self) -> Iterator[Any]:
        """Return ``iter(loader)``, tracked."""

    @abstractmethod
    def get_marker(self) -> Any:
        """Return the current position, in a form that later batches do not change."""

    @abstractmethod
    def encode_position(self, marker: Any, is_finished: bool) -> dict[str, Any]:
        """Return a marker as checkpoint data. ``is_finished`` says that the pass will not continue."""

    @abstractmethod
    def restore_position(self, saved: Mapping[str, Any], is_finished: bool) -> tuple[Iterator[Any], bool]:
        """Return an iterator over the rest of a saved pass, and whether it was verified to be that pass."""

    def _encode_workers(self, creation_state: Any, states: Mapping[int, WorkerState]) -> dict[str, Any]:
        return {"creation_state": creation_state, "workers": encode_worker_states(states)}

    def _restore_workers(self, saved: Mapping[str, Any]) -> None:
        self._creation_state, self._worker_states = (
            saved["creation_state"],
            decode_worker_states(saved["workers"]),
        )
        self.sources.restore_state(self._creation_state)

    def _reset_workers(self) -> None:
        if not has_live_workers(self.loader):
            self._creation_state, self._worker_states = self.sources.capture_state(), {}

    def _make_iterator(self, reports_workers: bool = True) -> Iterator[Any]:
        with protect_workers([self.loader]):
            if reports_workers and self.worker_count and not has_live_workers(self.loader):
                return start_workers(self.loader, self._worker_states, self._receive_report)
            iterator: Iterator[Any] = iter(self.loader)
            return iterator

    def _receive_report(self, report: WorkerReport) -> Any:
        self._worker_states = {**self._worker_states, report.worker_id: WorkerState(report.random)}
        return report.batch


class MapStyleTracker(LoaderTracker):
    """Tracks a ``DataLoader`` over a map-style dataset. A resume replays the sampler, and loads no sample."""

    kind = "map"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._sampler_name = get_index_sampler_name(loader)
        self._sampler = getattr(loader, self._sampler_name)
        self._open_sampler: Any = None
        self._reset_pass()

    @override
    def start_pass(self) -> Iterator[Any]:
        self._worker_states = self._add_discarded_batches(self._worker_states)
        self._reset_workers()
        return self._yield_batches(self._open_loader(self._start_sampler))

    @override
    def get_marker(self) -> Any:
        consumed = self._consumed
        workers = self._creation_state, self._worker_states
        return self._log.get_position(), consumed, consumed.batch_count, workers

    @override
    def encode_position(self, marker: Any, is_finished: bool) -> dict[str, Any]:
        position, consumed, batch_count, (creation_state, worker_states) = marker
        if is_finished:
            if not self.loader.persistent_workers:
                return {}
            return self._encode_workers(creation_state, self._add_discarded_batches(worker_states))
        return {
            **self._encode_workers(creation_state, worker_states),
            "sampler": None if self._is_rearranged else position.encode(),
            "batch_count": batch_count,
            "consumed": consumed.encode(batch_count),
        }

    @override
    def restore_position(self, saved: Mapping[str, Any], is_finished: bool) -> tuple[Iterator[Any], bool]:
        if not saved:
            return iter(()), True
        self._restore_workers(saved)
        iterator = self._open_loader(self._skip_sampler)
        self._reset_pass()
        if is_finished or saved["sampler"] is None:
            return iter(()), is_finished
        batch_count = saved["batch_count"]
        # The workers had been sent these indices, but training had not received their batches.
        prefetched_count = max(0, saved["sampler"]["item_count"] - batch_count)
        indices, prefetched, is_verified = self._log.replay(
            partial(iter, self._sampler), {**saved["sampler"], "retained_count": prefetched_count}
        )
        self._consumed.restore([saved["consumed"]])
        self._consumed.batch_count = batch_count
        self._first_worker_id = batch_count % (self.worker_count or 1)
        remaining = self._register_tasks(chain(prefetched, self._log.record(indices)))
        # The sampler may draw again as soon as the workers ask for indices, so they ask at the first batch.
        return self._yield_batches(iterator, remaining), is_verified

    def draw_epoch_order(self, saved: Mapping[str, Any]) -> tuple[list[int], int]:
        """Return this rank's samples of a whole epoch, if possible in saved order, and the batch size."""
        sampler_state = saved.get("sampler") or {}
        if state := sampler_state.get("first_draw_state") or sampler_state.get("start_state"):
            self.sources.restore_state(state)
        batches = [list(map(int, get_sample_indices(indices))) for indices in self._sampler]
        return list(chain.from_iterable(batches)), max(map(len, batches), default=1)

    def start_rearranged_pass(self, batches: Sequence[Any], consumed: ConsumedSamples) -> Iterator[Any]:
        """Return an iterator over ``batches`` in place of the sampler's. ``consumed`` holds the others."""
        self._reset_workers()
        iterator = self._open_loader(self._skip_sampler)
        self._reset_pass()
        self._consumed, self._is_rearranged = consumed, True
        is_scalar = self._sampler_name == "sampler" and isinstance(next(iter(self._sampler), None), int)
        indices = chain.from_iterable(batches) if is_scalar else iter(batches)
        return self._yield_batches(iterator, self._register_tasks(indices))

    def _reset_pass(self) -> None:
        sampler = self._sampler.sampler if type(self._sampler) is data.BatchSampler else self._sampler
        self._log = PassLog(self.sources, draws_lazily=type(sampler) not in _EAGER_SAMPLERS)
        self._consumed = ConsumedSamples(sized_len(self.loader.dataset))
        #: The indices of each batch that was requested and not yet returned, by task index.
        self._tasks: dict[int, Any] = {}
        self._first_worker_id = 0
        self._is_rearranged = False

    def _open_loader(self, open_sampler: Any) -> Iterator[Any]:
        self._open_sampler = open_sampler
        try:
            with replace_attributes(self.loader, **{self._sampler_name: _SamplerProxy(self)}):
                return self._make_iterator()
        finally:
            self._open_sampler = None

    def _start_sampler(self) -> Iterator[Any]:
        self._reset_pass()
        return self._register_tasks(self._log.start(partial(iter, self._sampler)))

    def _skip_sampler(self) -> Iterator[Any]:
        iter(self._sampler)  # A sampler that shuffles here does so before the workers' base seed is drawn.
        return iter(())

    def _register_tasks(self, index_batches: Iterable[Any]) -> Iterator[Any]:
        tasks = self._tasks
        for task_index, indices in enumerate(index_batches):
            tasks[task_index] = indices
            yield indices

    def _yield_batches(self, iterator: Iterator[Any], indices: Iterator[Any] | None = None) -> Iterator[Any]:
        tasks, consumed, is_ordered = self._tasks, self._consumed, self.get_layout()["in_order"]
        if indices is not None:
            start_prefetching(iterator, indices, self._first_worker_id)
        for batch in iterator:
            finished = tasks if is_ordered else (i for i in tasks if not is_task_outstanding(iterator, i))
            if (task_index := next(iter(finished), None)) is not None:
                consumed.add_batch(tasks.pop(task_index))
            yield batch

    def _add_discarded_batches(self, states: Mapping[int, WorkerState]) -> Mapping[int, WorkerState]:
        """Account for the prefetched batches of a pass that ends early, which persistent workers load."""
        states = dict(states)
        for task_index, indices in self._tasks.items() if has_live_workers(self.loader) else ():
            worker_id = (self._first_worker_id + task_index) % self.worker_count
            state = states.get(worker_id, WorkerState())
            states[worker_id] = state._replace(discarded_batches=(*state.discarded_batches, indices))
        return states


class _SamplerProxy:
    """The sampler of a tracked iterator. A persistent iterator keeps it, also for passes by other code."""

    def __init__(self, tracker: MapStyleTracker) -> None:
        self._tracker = tracker

    def __iter__(self) -> Iterator[Any]:
        tracker = self._tracker
        sampler: Iterable[Any] = tracker._sampler
        if tracker._open_sampler is None:
            return iter(sampler)
        # The iterator holds this proxy by now, and capturing the state must find the real sampler.
        vars(tracker.loader)[tracker._sampler_name] = sampler
        indices: Iterator[Any] = tracker._open_sampler()
        return indices

    def __len__(self) -> int:
        return len(self._tracker._sampler)


class ReplayTracker(LoaderTracker):
    """Tracks any other iterable. A resume loads and discards the batches that were consumed."""

    kind = "replay"

    def __init__(self, loader: Any, reports_workers: bool) -> None:
        super().__init__(loader)
        self._reports_workers = reports_workers
        self._log = self._make_log()
        #: The passes that persistent workers have made since ``_worker_states``, without the current one.
        self._earlier_passes: tuple[PassPosition, ...] = ()
        self._pass_starts: dict[int, WorkerState] = {}

    @override
    def start_pass(self) -> Iterator[Any]:
        if inspect.isgenerator(self.loader) and self._log.start_state:  # It has only one pass.
            return self._log.record(self.loader)
        is_continued = has_live_workers(self.loader) and self._log.start_state
        self._earlier_passes = (*self._earlier_passes, self._log.get_position()) if is_continued else ()
        self._reset_workers()
        self._log = self._make_log()
        return self._log.start(self._open_loader)

    @override
    def get_marker(self) -> Any:
        return (*self._earlier_passes, self._log.get_position()), self._creation_state, self._worker_states

    @override
    def encode_position(self, marker: Any, is_finished: bool) -> dict[str, Any]:
        passes, creation_state, worker_states = marker
        if is_finished and not (has_live_workers(self.loader) or inspect.isgenerator(self.loader)):
            return {}
        return {
            **self._encode_workers(creation_state, worker_states),
            "passes": [position.encode() for position in passes],
        }

    @override
    def restore_position(self, saved: Mapping[str, Any], is_finished: bool) -> tuple[Iterator[Any], bool]:
        if not saved:
            return iter(()), True
        self._restore_workers(saved)
        iterator: Iterator[Any] = iter(())
        is_verified, self._earlier_passes = True, ()
        for pass_index, saved_pass in enumerate(saved["passes"]):
            if pass_index:
                self._earlier_passes += (self._log.get_position(),)
            self._log = self._make_log()
            start = {} if pass_index else {"start_state": self._creation_state}
            iterator, _, is_verified = self._log.replay(self._open_loader, saved_pass | start, _show_progress)
        return self._log.record(iterator), is_verified

    def _make_log(self) -> PassLog:
        draws_lazily = not (has_standard_iterator(self.loader) and self.worker_count)
        return PassLog(self.sources, draws_lazily, summarize_item=compute_checksum)

    def _open_loader(self) -> Iterator[Any]:
        self._pass_starts = {}
        return self._make_iterator(self._reports_workers)

    @override
    def _receive_report(self, report: WorkerReport) -> Any:
        if report.pass_start:
            self._pass_starts[report.worker_id] = pickle.loads(report.pass_start)
            if len(self._pass_starts) == self.worker_count:
                self._worker_states, self._earlier_passes = self._pass_starts, ()
        return report.batch


def _show_progress(indices: range) -> Iterable[int]:
    if not indices:
        return indices
    return track(indices, f"Replaying {len(indices):,} batches", console=Console(stderr=True))


class StatefulTracker(LoaderTracker):
    """Tracks a loader through its own ``state_dict``, and adds the random state of its workers."""

    kind = "stateful"

    @override
    def start_pass(self) -> Iterator[Any]:
        self._reset_workers()
        return self._make_iterator(self._can_report_workers())

    @override
    def get_marker(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()), self._creation_state, self._worker_states

    @override
    def encode_position(self, marker: Any, is_finished: bool) -> dict[str, Any]:
        return {"state_dict": marker[0], **self._encode_workers(*marker[1:])}

    @override
    def restore_position(self, saved: Mapping[str, Any], is_finished: bool) -> tuple[Iterator[Any], bool]:
        self._restore_workers(saved)
        self.loader.load_state_dict(copy.deepcopy(saved["state_dict"]))
        # torchdata applies a loaded state to its next iterator, which must not be that of the next epoch.
        if is_finished and not isinstance(self.loader, data.DataLoader):
            return iter(()), True
        return self._make_iterator(self._can_report_workers()), True

    def _can_report_workers(self) -> bool:
        """Return whether the loader is torchdata's, and does not replay batches from a state of its own."""
        loader = self.loader
        if not type(loader).__iter__.__module__.startswith("torchdata.") or not self.worker_count:
            return False
        is_replayed = isinstance(loader.dataset, data.IterableDataset) and not hasattr(
            loader.dataset, "state_dict"
        )
        return bool(loader.snapshot_every_n_steps == 1 and not is_replayed)
