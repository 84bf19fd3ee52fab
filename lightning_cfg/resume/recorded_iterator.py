"""Record one pass over a sampler or a loader, so that another process can replay it."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from lightning_cfg.resume.attribute_state import (
    Attribute,
    AttributeTracker,
    ContainerFingerprint,
    find_generators,
)
from lightning_cfg.resume.rng_state import RandomSources, RandomState
from lightning_cfg.resume.state_codec import decode_state, encode_state, get_tensor_bytes, is_dense_tensor

#: Bounds the record of a pass at about 2.5 MB per generator. The oldest states are dropped first.
MAX_DRAW_STATES = 512

_CHECKSUM_ITEM_COUNT = 4
_CHECKSUM_ELEMENT_COUNT = 64


class DataSources:
    """What determines the output of a loader: generators, and the counters and orders of its objects."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.random = RandomSources(find_generators(roots))
        self.attributes = AttributeTracker(lambda: roots, _is_iteration_state)

    def capture_state(self) -> dict[str, Any]:
        """Return the encoded state."""
        return {
            "random": encode_state(self.random.capture_state()),
            "attributes": self.attributes.capture_state(),
        }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Restore the result of ``capture_state``."""
        self.random.restore_state(decode_state(state["random"]))
        self.restore_attributes(state["attributes"])

    def restore_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Restore the attributes, and undo what an iterator that is no longer used did to the others."""
        self.attributes.reset_numbers(excluded=attributes)
        self.attributes.restore_state(attributes)


def _is_iteration_state(attribute: Attribute, baseline: Any) -> bool:
    """Select counters, and sequences that were reordered. Caches of samples and open handles are no state."""
    value = attribute.value
    if type(value) in (int, float):
        return baseline is None or type(baseline) in (int, float)
    is_map_style = isinstance(attribute.owner, Dataset) and not isinstance(attribute.owner, IterableDataset)
    if not isinstance(baseline, ContainerFingerprint) or (is_map_style and attribute.name != "indices"):
        return False
    if isinstance(value, torch.Tensor | np.ndarray):
        return bool(np.prod(value.shape) == baseline.length)
    return isinstance(value, list | dict) and len(value) == baseline.length


class PassPosition(NamedTuple):
    """A position in a pass."""

    log: "PassLog"
    item_count: int
    is_exhausted: bool
    last_item: Any

    def encode(self) -> dict[str, Any]:
        """Return what ``PassLog.replay`` needs to reach this position."""
        draw_count = self.item_count + self.is_exhausted
        return {
            "start_state": self.log.start_state,
            "first_draw_state": self.log.first_draw_state if draw_count else None,
            "draw_states": [
                [index, encode_state(state)] for index, state in self.log.draw_states if index < draw_count
            ],
            "item_count": self.item_count,
            "is_exhausted": self.is_exhausted,
            "checksum": compute_checksum(self.last_item),
        }


class PassLog:
    """The record of one pass.

    Args:
        sources: The state that the iterable reads.
        draws_lazily: Whether the iterable may use a generator after its first item. If other code uses
            the same generator in between, as dropout does, the state is recorded before each such item.
        summarize_item: Returns what is kept of the latest item, to verify a replay.
    """

    def __init__(
        self, sources: DataSources, draws_lazily: bool, summarize_item: Callable[[Any], Any] | None = None
    ) -> None:
        self.start_state: dict[str, Any] = {}
        self.first_draw_state: dict[str, Any] | None = None
        self.draw_states: deque[tuple[int, RandomState]] = deque(maxlen=MAX_DRAW_STATES)
        self._sources = sources
        self._draws_lazily = draws_lazily
        self._summarize_item = summarize_item
        self._item_count = 0
        self._is_exhausted = False
        self._last_item: Any = None
        self._state_after_use: RandomState = {}

    def get_position(self) -> PassPosition:
        """Return the current position, in constant time."""
        return PassPosition(self, self._item_count, self._is_exhausted, self._last_item)

    def start(self, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Begin the pass, and return an iterator that records it."""
        self.start_state = self._sources.capture_state()
        return self.record(make_iterator())

    def record(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the remaining items of ``iterator``, and record them as part of this pass."""
        if self.first_draw_state is None:
            self.first_draw_state = self._sources.capture_state()
        while not self._is_exhausted:
            state_before = self._sources.random.sample_state() if self._draws_lazily else None
            item = next(iterator, self)
            if state_before is not None:
                self._record_draw(state_before)
            if item is self:
                self._is_exhausted = True
                return
            self._count_item(item)
            yield item

    def replay(
        self,
        make_iterator: Callable[[], Iterator[Any]],
        saved: Mapping[str, Any],
        track_progress: Callable[[range], Iterable[int]] = iter,
    ) -> tuple[Iterator[Any], deque[Any], bool]:
        """Advance a new iterator to a saved position, and continue the saved record.

        Returns:
            The iterator, which is not recorded yet; the latest items if ``saved`` has a ``retained_count``;
            and whether the last item equals that of the saved pass.
        """
        self.start_state, self.first_draw_state = saved["start_state"], saved["first_draw_state"]
        self.draw_states.extend((index, decode_state(state)) for index, state in saved["draw_states"])
        draw_states = dict(self.draw_states)
        self._sources.restore_state(self.start_state)
        iterator = make_iterator()
        if self.first_draw_state is not None:
            self._sources.restore_state(self.first_draw_state)
        items: deque[Any] = deque(maxlen=saved.get("retained_count", 0))
        for index in track_progress(range(saved["item_count"] + saved["is_exhausted"])):
            if index in draw_states:
                self._sources.random.restore_state(draw_states[index])
            if (item := next(iterator, self)) is self:
                self._is_exhausted = True
                break
            self._count_item(item)
            items.append(item)
        position = (self._item_count, self._is_exhausted, compute_checksum(self._last_item))
        return iterator, items, position == (saved["item_count"], saved["is_exhausted"], saved["checksum"])

    def _count_item(self, item: Any) -> None:
        self._item_count += 1
        self._last_item = self._summarize_item(item) if self._summarize_item else item

    def _record_draw(self, state_before: RandomState) -> None:
        state_after = self._sources.random.sample_state()
        if state_after == state_before:
            return
        used_names = [name for name, state in state_after.items() if state != state_before[name]]
        disturbed = {
            name: state_before[name]
            for name in used_names
            if state_before[name] != self._state_after_use.get(name)
        }
        if disturbed and self._item_count:
            self.draw_states.append((self._item_count, disturbed))
        self._state_after_use.update({name: state_after[name] for name in used_names})


def compute_checksum(value: Any, checksum: int = 0, depth: int = 0) -> int:
    """Return a checksum of a bounded sample of a batch. It ignores objects and tensors on a device."""
    if isinstance(value, int | float | str | np.generic):
        return zlib.crc32(ascii(value[:256] if isinstance(value, str) else value).encode(), checksum)
    if is_dense_tensor(value) and value.is_cpu:
        step = value.numel() // _CHECKSUM_ELEMENT_COUNT + 1
        return zlib.crc32(get_tensor_bytes(value if step == 1 else value.reshape(-1)[::step]), checksum)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:: value.size // _CHECKSUM_ELEMENT_COUNT + 1].tobytes(), checksum)
    if depth < 3 and isinstance(value, Mapping | list | tuple):
        for item in islice(value.values() if isinstance(value, Mapping) else value, _CHECKSUM_ITEM_COUNT):
            checksum = compute_checksum(item, checksum, depth + 1)
    return checksum
