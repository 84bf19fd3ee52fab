"""The position of one rank in all training loaders of a fit."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len

from lightning_cfg.integration import fit_loop
from lightning_cfg.integration.collectives import gather_from_ranks, run_on_all_ranks
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.torch_dataloader import has_live_workers
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.resume.consumed_samples import ConsumedSamples, split_samples
from lightning_cfg.resume.inexact import InexactReasons
from lightning_cfg.resume.loader_trackers import LoaderTracker, MapStyleTracker, StatefulTracker, make_tracker
from lightning_cfg.resume.rng_state import RandomSources, RandomState
from lightning_cfg.resume.state_codec import decode_state, encode_state

#: A save is at most two fetches ahead of training: a prefetched batch, and one whose step did not finish.
_MARKER_COUNT = 3


class _FetchMarker(NamedTuple):
    """The state before one fetch."""

    loader_markers: list[Any]
    cycled_flags: list[bool]
    random: RandomState | None


class DataLoaderState:
    """Makes Lightning iterate each training loader through a tracker.

    Attributes:
        random_sources: The generators that a marker records.
        is_suspended: Whether new iterators are empty, because ``restore_state`` will replace them.
    """

    def __init__(self, context: TrainerContext, saves_on_exception: bool) -> None:
        self.random_sources = RandomSources()
        self.is_suspended = False
        self._trainer = context.trainer
        self._saves_on_exception = saves_on_exception
        self._trackers: list[LoaderTracker] = []
        self._markers: dict[int, _FetchMarker] = {}
        self._has_full_markers: bool | None = None
        self._restored_iterators: dict[int, Iterator[Any]] = {}
        #: The loaders' entries of a finished epoch, which stay valid until the next pass starts.
        self._restored_entries: list[Any] | None = None
        self._is_substituted = self._has_dropped_workers = False
        for hook, interceptor in (
            (Hook.TRAIN_SETUP_DATA, self._set_up_data),
            (Hook.LOAD_LOADER_STATES, self._track_new_loaders),
        ):
            context.hooks.intercept(hook, Subscriber.DATALOADER_STATE, interceptor)
        context.hooks.subscribe(Hook.EPOCH_LOOP_START, Subscriber.DATALOADER_STATE, self._substitute_loaders)

    def close(self) -> None:
        """Release the loaders."""
        self._trackers, self._markers = [], {}

    def capture_state(self, batch_count: int, is_finished: bool) -> tuple[dict[str, Any], RandomState | None]:
        """Return the position after ``batch_count`` batches.

        Returns:
            The position, and the random state from before the next fetch if that fetch has already begun.
        """
        trainer = self._trainer
        fetch_count = (
            fit_loop.get_fetch_count(trainer) if fit_loop.fetches_in_training_step(trainer) else batch_count
        )
        markers = {} if is_finished else self._markers
        marker = markers.get(fetch_count) or _FetchMarker(
            [None] * len(self._trackers), self._get_flags(), None
        )
        is_prefetching = fit_loop.is_prefetching(trainer)
        entries = self._restored_entries or [
            {
                "layout": tracker.get_layout(),
                "position": tracker.encode_position(loader_marker or tracker.get_marker(), is_finished),
                "attributes": tracker.sources.attributes.capture_state() if is_finished else {},
            }
            for tracker, loader_marker in zip(self._trackers, marker.loader_markers, strict=True)
        ]
        state = {
            "loaders": entries,
            "world_size": trainer.world_size,
            "fetch_count": fetch_count,
            "cycled_flags": marker.cycled_flags,
            "prefetch_random": encode_state(marker.random) if is_prefetching else None,
        }
        next_marker = markers.get(fetch_count + is_prefetching)
        return state, next_marker.random if next_marker else None

    def compare_layouts(self, saved: Mapping[str, Any]) -> InexactReasons:
        """Return why an unfinished epoch cannot continue exactly with the current loaders."""
        differences = self._find_differences(saved)
        if not differences:
            return {}
        detail = ", ".join(differences.values())
        if self._can_rearrange(saved) and differences.keys() != {"num_workers"}:
            return {"data_order": detail}
        is_map_style = all(isinstance(tracker, MapStyleTracker) for tracker in self._trackers)
        return {
            "workers" if is_map_style and differences.keys() == {"num_workers"} else "data_position": detail
        }

    def restore_state(
        self, rank_states: Sequence[Mapping[str, Any]], is_finished: bool, run_checked: Callable[..., Any]
    ) -> InexactReasons:
        """Restore this rank's position, and return why it is not exact. Call this on every rank.

        Args:
            rank_states: The saved state of each rank. A rank without one takes rank zero's position.
            is_finished: Whether the saved epoch has no batch left.
            run_checked: Runs a function that reads the saved state, and raises its errors on all ranks.
        """
        trainer = self._trainer
        has_own_state = trainer.global_rank < len(rank_states)
        saved = rank_states[trainer.global_rank if has_own_state else 0]
        fit_loop.stop_workers(trainer, "train")
        reasons = {} if is_finished else run_checked(lambda: self.compare_layouts(saved))
        reasons = {
            code: text for items in gather_from_ranks(trainer, reasons) for code, text in items.items()
        }
        is_rearranged = reasons.keys() == {"data_order"}
        if not is_rearranged:
            is_verified = run_checked(lambda: self._restore_loaders(saved, is_finished, has_own_state))
            if not all(gather_from_ranks(trainer, is_verified or not has_own_state)) and not reasons:
                is_rearranged = not is_finished and all(
                    gather_from_ranks(trainer, self._can_rearrange(saved))
                )
                detail = "a replay of the loader did not reproduce the saved epoch"
                reasons = {"data_order" if is_rearranged else "data_position": detail}
        fetch_count = self._rearrange_epoch(rank_states, saved, run_checked) if is_rearranged else None
        self.is_suspended = False
        if is_finished:
            self._restored_iterators = {index: iter(()) for index in range(len(self._trackers))}
        run_checked(lambda: self._restart_fetcher(saved, fetch_count, is_finished))
        return reasons

    def _restart_fetcher(self, saved: Mapping[str, Any], fetch_count: int | None, is_finished: bool) -> None:
        trainer = self._trainer
        with self._substitute_loaders():
            count = int(saved["fetch_count"]) if fetch_count is None else fetch_count
            fit_loop.restart_fetcher(trainer, count, saved["cycled_flags"])
        if fit_loop.is_prefetching(trainer) and not is_finished:
            self.random_sources.restore_state(decode_state(saved["prefetch_random"]) or {})
            fit_loop.prefetch_batch(trainer)

    def _restore_loaders(self, saved: Mapping[str, Any], is_finished: bool, has_own_state: bool) -> bool:
        is_verified = is_complete = len(saved["loaders"]) == len(self._trackers)
        for index, (tracker, entry) in enumerate(zip(self._trackers, saved["loaders"], strict=False)):
            old, new, position = entry["layout"], tracker.get_layout(), dict(entry["position"])
            has_same_workers = old["num_workers"] == new["num_workers"]
            if old["kind"] != new["kind"] or (not has_same_workers and isinstance(tracker, StatefulTracker)):
                is_complete = False
                continue
            if position and not (has_same_workers and has_own_state):
                position["workers"] = []
            if old["batch_size"] and new["batch_size"] and position.get("passes"):
                # Skip as many samples as were consumed, rounded down to whole batches.
                last_pass = position["passes"][-1]
                item_count = last_pass["item_count"] * old["batch_size"] // new["batch_size"]
                position["passes"] = [*position["passes"][:-1], {**last_pass, "item_count": item_count}]
            is_resized = old["dataset_length"] != new["dataset_length"]
            if is_finished and (is_resized or old != new) and not isinstance(tracker, StatefulTracker):
                position, is_complete = {}, False
            self._restored_iterators[index], is_same_pass = tracker.restore_position(position, is_finished)
            is_verified &= is_same_pass
            if is_finished and not is_resized:
                tracker.sources.restore_attributes(entry["attributes"])
        self._restored_entries = saved["loaders"] if is_finished and is_complete and has_own_state else None
        return is_verified or (is_finished and not is_complete)

    def _rearrange_epoch(
        self,
        rank_states: Sequence[Mapping[str, Any]],
        saved: Mapping[str, Any],
        run_checked: Callable[..., Any],
    ) -> int:
        """Divide the unconsumed samples among the ranks, and return the index of the first batch."""
        trainer, tracker = self._trainer, self._trackers[0]
        assert isinstance(tracker, MapStyleTracker)
        self._restored_iterators = {}
        fit_loop.stop_workers(trainer, "train")
        consumed = ConsumedSamples(tracker.get_layout()["dataset_length"])
        run_checked(
            lambda: consumed.restore(state["loaders"][0]["position"]["consumed"] for state in rank_states)
        )
        order, batch_size = run_on_all_ranks(
            trainer, lambda: tracker.draw_epoch_order(saved["loaders"][0]["position"])
        )
        orders, batch_sizes = zip(*gather_from_ranks(trainer, (order, batch_size)), strict=True)
        remaining = consumed.select_remaining(orders)
        batches = split_samples(remaining, max(batch_sizes), trainer.global_rank, trainer.world_size)
        if tracker.loader.drop_last and len(remaining) % (max(batch_sizes) * trainer.world_size):
            batches = batches[: len(remaining) // (max(batch_sizes) * trainer.world_size)]
        # The epoch ends at its usual batch index, where validation and schedulers are due.
        batch_count = max(0, (sized_len(tracker.loader) or len(batches)) - len(batches))
        fit_loop.set_batch_count(trainer, batch_count)
        if not trainer.is_global_zero:
            consumed = ConsumedSamples(tracker.get_layout()["dataset_length"])
        self._restored_iterators[0] = tracker.start_rearranged_pass(batches, consumed)
        return batch_count

    def _find_differences(self, saved: Mapping[str, Any]) -> dict[str, str]:
        pairs = {
            "world_size": (saved["world_size"], self._trainer.world_size),
            "loader count": (len(saved["loaders"]), len(self._trackers)),
        }
        differences = {}
        for tracker, entry in zip(self._trackers, saved["loaders"], strict=False):
            layout = tracker.get_layout()
            pairs |= {
                key: (entry["layout"][key], new) for key, new in layout.items() if entry["layout"][key] != new
            }
            if not (layout["in_order"] and entry["layout"]["in_order"]):
                differences["in_order"] = "in_order=False"
            if entry["position"].get("sampler", True) is None:
                differences["rearranged"] = "an earlier resume rearranged this epoch"
        return {
            key: f"{key}: {old} -> {new}" for key, (old, new) in pairs.items() if old != new
        } | differences

    def _can_rearrange(self, saved: Mapping[str, Any]) -> bool:
        return (
            len(self._trackers) == len(saved["loaders"]) == 1
            and isinstance(self._trackers[0], MapStyleTracker)
            and self._trackers[0].get_layout()["dataset_length"] is not None
            and sized_len(self._trackers[0].loader) is not None
            and saved["loaders"][0]["position"].get("consumed") is not None
        )

    def _set_up_data(self, call_next: Callable[[], None]) -> None:
        try:
            call_next()
        finally:
            self._end_substitution()
        if self._has_dropped_workers:
            self._has_dropped_workers = False
            gc.collect()  # A tracker and a persistent iterator refer to each other.

    def _track_new_loaders(self, call_next: Callable[[], None]) -> None:
        """Update the trackers. Lightning calls this between requesting the loaders and iterating them."""
        call_next()
        previous = dict(enumerate(self._trackers))
        self._trackers = [
            previous.pop(index)
            if index in previous and previous[index].loader is loader
            else make_tracker(loader)
            for index, loader in enumerate(fit_loop.get_loaders(self._trainer, "train"))
        ]
        self._has_dropped_workers = any(has_live_workers(tracker.loader) for tracker in previous.values())
        self._begin_substitution()

    @contextmanager
    def _substitute_loaders(self, data_fetcher: Any = None) -> Iterator[None]:
        self._begin_substitution()
        try:
            yield
        finally:
            self._end_substitution()

    def _begin_substitution(self) -> None:
        self._is_substituted = True
        proxies = [_LoaderProxy(self, index, tracker.loader) for index, tracker in enumerate(self._trackers)]
        fit_loop.replace_train_loaders(self._trainer, proxies)

    def _end_substitution(self) -> None:
        if self._is_substituted:
            self._is_substituted = False
            fit_loop.replace_train_loaders(self._trainer, [tracker.loader for tracker in self._trackers])

    def _open_iterator(self, index: int, is_first_pass: bool) -> Iterator[Any]:
        if self.is_suspended:
            return iter(())
        if index == 0 and is_first_pass:
            self._markers, self._has_full_markers = {}, None
        if (iterator := self._restored_iterators.pop(index, None)) is None:
            self._restored_entries = None
            iterator = self._trackers[index].start_pass()
        return _MarkingIterator(iterator, self._mark_fetch) if index == 0 else iterator

    def _mark_fetch(self) -> None:
        fetch_count = fit_loop.get_fetch_count(self._trainer)
        if fetch_count in self._markers:  # The first loader has been exhausted and restarted.
            return
        if self._has_full_markers is None:
            self._has_full_markers = self._saves_on_exception or fit_loop.is_prefetching(self._trainer)
        is_full = self._has_full_markers
        self._markers.pop(fetch_count - _MARKER_COUNT, None)
        self._markers[fetch_count] = _FetchMarker(
            [
                item.get_marker() if is_full or not isinstance(item, StatefulTracker) else None
                for item in self._trackers
            ],
            self._get_flags(),
            self.random_sources.capture_state() if is_full else None,
        )

    def _get_flags(self) -> list[bool]:
        return fit_loop.get_cycled_flags(self._trainer) if len(self._trackers) > 1 else []


class _LoaderProxy:
    """The iterable that Lightning's epoch iterator holds in place of a loader."""

    def __init__(self, state: DataLoaderState, index: int, loader: Any) -> None:
        self._state, self._index, self._loader = state, index, loader
        self._is_first_pass = True

    def __iter__(self) -> Iterator[Any]:
        is_first_pass, self._is_first_pass = self._is_first_pass, False
        return self._state._open_iterator(self._index, is_first_pass)

    def __len__(self) -> int:
        return len(self._loader)


class _MarkingIterator:
    """Calls a function before each ``next``, also after exhaustion, which a generator could not."""

    def __init__(self, iterator: Iterator[Any], mark_fetch: Callable[[], None]) -> None:
        self._iterator, self._mark_fetch = iterator, mark_fetch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._mark_fetch()
        return next(self._iterator)
