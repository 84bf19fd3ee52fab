"""Record which samples an epoch has used, and divide the others among new batches and ranks."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from lightning_cfg.resume.state_codec import UnsupportedStateError, decode_state, encode_state

_MAX_DATASET_LENGTH = 1 << 31
_FLUSH_INTERVAL = 256
#: A save may exclude the latest batches: one that was prefetched and one whose step did not finish.
_RETAINED_BATCH_COUNT = 4


class ConsumedSamples:
    """The dataset indices of the batches that one rank has taken from one pass."""

    def __init__(self, dataset_length: int | None) -> None:
        self.batch_count = 0
        self._sample_count = 0
        self._recent_batches: list[Any] = []
        is_known = dataset_length is not None and dataset_length <= _MAX_DATASET_LENGTH
        self._mask = np.zeros(dataset_length or 0, bool) if is_known else None

    def add_batch(self, indices: Any) -> None:
        """Record the indices of one batch."""
        self.batch_count += 1
        self._recent_batches.append(indices)
        if len(self._recent_batches) > _FLUSH_INTERVAL:
            self._flush_batches(len(self._recent_batches) - _RETAINED_BATCH_COUNT)

    def encode(self, batch_count: int) -> dict[str, Any] | None:
        """Return the samples of the first ``batch_count`` batches, or None if the indices are no integers."""
        retained_count = min(len(self._recent_batches), _RETAINED_BATCH_COUNT)
        self._flush_batches(len(self._recent_batches) - retained_count)
        indices = self._flatten_batches(
            self._recent_batches[: retained_count - self.batch_count + batch_count]
        )
        if self._mask is None or indices is None:
            return None
        bits = np.packbits(self._mask)
        np.bitwise_or.at(bits, indices >> 3, (128 >> (indices & 7)).astype(np.uint8))
        try:
            mask = encode_state(zlib.compress(bits.data, 1))
        except UnsupportedStateError:
            return None
        return {"mask": mask, "sample_count": self._sample_count + len(indices)}

    def restore(self, records: Iterable[Mapping[str, Any] | None]) -> bool:
        """Add the samples of saved records, and return whether all of them are known."""
        for record in records:
            if record is None or self._mask is None:
                self._mask = None
                return False
            content = zlib.decompressobj().decompress(decode_state(record["mask"]), len(self._mask) // 8 + 1)
            self._mask |= np.unpackbits(np.frombuffer(content, np.uint8), count=len(self._mask)).view(bool)
            self._sample_count += record["sample_count"]
        return True

    def select_remaining(self, rank_orders: Sequence[Sequence[int]]) -> list[int]:
        """Return the samples of an epoch that are not consumed, given each rank's order for a whole epoch."""
        assert self._mask is not None
        order = [index for indices in zip_longest(*rank_orders) for index in indices if index is not None]
        distinct = np.array(list(dict.fromkeys(order)), np.int64)
        # DistributedSampler pads with fewer repetitions than there are ranks. More mean replacement.
        if len(order) - len(distinct) >= len(rank_orders):
            return order[self._sample_count :]
        remaining: list[int] = distinct[~self._mask[distinct]].tolist()
        # A sampler that draws a subset may have drawn another one before.
        return remaining[: max(0, len(distinct) - int(np.count_nonzero(self._mask)))]

    def _flush_batches(self, batch_count: int) -> None:
        indices = self._flatten_batches(self._recent_batches[:batch_count])
        del self._recent_batches[:batch_count]
        if indices is None or self._mask is None:
            self._mask = None
        else:
            self._mask[indices] = True
            self._sample_count += len(indices)

    def _flatten_batches(self, batches: Sequence[Any]) -> Any:
        if self._mask is None:
            return None
        try:
            indices = np.fromiter(chain.from_iterable(map(get_sample_indices, batches)), np.int64)
        except (TypeError, ValueError, OverflowError):
            return None
        return indices if ((indices >= 0) & (indices < len(self._mask))).all() else None


def get_sample_indices(indices: Any) -> Any:
    """Return the dataset indices of one item of a sampler or a batch sampler."""
    return (indices,) if isinstance(indices, int | np.integer) else indices


def split_samples(samples: Sequence[int], batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """Return the batches of one rank. Every rank gets the same number of batches, and none is empty.

    A remainder of fewer samples than ranks joins the previous batch. Samples repeat only if there are fewer
    of them than ranks.
    """
    if 0 < len(samples) < world_size:
        return [[samples[rank % len(samples)]]]
    step_size = batch_size * world_size
    step_count = math.ceil(len(samples) / step_size) - (0 < len(samples) % step_size < world_size)
    ends = [*range(step_size, step_count * step_size, step_size), len(samples)]
    return [list(samples[step * step_size + rank : ends[step] : world_size]) for step in range(step_count)]
