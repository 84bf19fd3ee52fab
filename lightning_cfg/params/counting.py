"""Count parameters: each once, at its logical size."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_cfg.params.scan import ModelScan, scan_model
from lightning_cfg.params.selector import Selector, SelectorLike
from lightning_cfg.params.summary_table import format_totals
from lightning_cfg.params.tensor_sizes import TensorSize, get_unsharded_sizes, measure_tensor
from lightning_cfg.params.tree import ModelNode

_ADDITIVE_FIELDS = ("total", "trainable", "unregistered", "buffers", "bytes", "buffer_bytes")


@dataclass(frozen=True)
class ParamCounts:
    """The result of ``count_params``.

    Attributes:
        total: The number of parameter elements.
        trainable: The part of ``total`` that requires a gradient.
        unregistered: The part of ``total`` that torch does not track.
        buffers: The number of buffer elements, which are not part of ``total``.
        bytes: The storage size of the parameters, over all ranks.
        buffer_bytes: The storage size of the buffers.
        by_dtype: The part of ``total`` for each dtype.
        lazy: The paths of uninitialized parameters, which are in no count.
        by_subtree: The counts of each subtree. A tied parameter counts only under its first path.
    """

    total: int
    trainable: int
    unregistered: int
    buffers: int
    bytes: int
    buffer_bytes: int
    by_dtype: Mapping[str, int]
    lazy: tuple[str, ...]
    by_subtree: Mapping[str, "ParamCounts"] = field(default_factory=dict, repr=False)

    @property
    def frozen(self) -> int:
        """The part of ``total`` that requires no gradient."""
        return self.total - self.trainable

    @property
    def complete(self) -> bool:
        """Whether every parameter is initialized, and therefore counted."""
        return not self.lazy

    def __str__(self) -> str:
        return format_totals(self.total, self.trainable, self.bytes, self.complete)


def count_params(model: object, match: SelectorLike | None = None, *, depth: int = 1) -> ParamCounts:
    """Count the parameters that ``walk_params`` finds, and the buffers.

    Args:
        model: A module, or any object that holds modules.
        match: A selector for the part to count. By default, the whole model.
        depth: The number of path segments in the keys of ``by_subtree``. A leaf may have fewer.

    Returns:
        The counts.

    Raises:
        SelectorError: If ``match`` is malformed or matches nothing.

    Example:
        >>> count_params(nn.Linear(3, 2), "weight").total
        6
    """
    with scan_model(model) as scan:
        return count_scan(scan, None if match is None else Selector(match), depth)


def count_scan(scan: ModelScan, selector: Selector | None = None, depth: int = 1) -> ParamCounts:
    """Count a scanned model, and store each parameter's counts on its node."""
    upper_nodes, subtree_roots = [], []
    stack = [(scan.root, 0)]
    while stack:
        node, level = stack.pop()
        if level < depth and (node.children or not level):
            upper_nodes.append(node)
            stack += [(child, level + 1) for child in reversed(node.children)]
        else:
            subtree_roots.append(node)
    selected = None if selector is None else selector.select(scan.root).get_originals()
    counter = _NodeCounter(get_unsharded_sizes(scan.wrappers), selected)
    parts = [counter.count_nodes(upper_nodes)]
    by_subtree: dict[str, ParamCounts] = {}
    for node in subtree_roots:
        if (part := counter.count_nodes(node.list_breadth_first())).total or part.buffers or part.lazy:
            by_subtree[node.path] = part
    parts += by_subtree.values()
    by_dtype: Counter[str] = Counter()
    for part in parts:
        by_dtype.update(part.by_dtype)
    return ParamCounts(
        **{name: sum(getattr(part, name) for part in parts) for name in _ADDITIVE_FIELDS},
        by_dtype=dict(by_dtype),
        lazy=tuple(path for part in parts for path in part.lazy),
        by_subtree=by_subtree,
    )


class _NodeCounter:
    """Counts disjoint groups of nodes. A buffer that is shared between groups counts in the first."""

    def __init__(self, unsharded_sizes: dict[int, int], selected: set[ModelNode] | None) -> None:
        self._unsharded_sizes = unsharded_sizes
        self._selected = selected
        self._counted_buffer_ids: set[int] = set()
        # The element size and the name of each dtype for which `numel` is the logical size.
        self._plain_dtypes: dict[torch.dtype, tuple[int, str]] = {}

    def count_nodes(self, nodes: Iterable[ModelNode]) -> ParamCounts:
        trainable_count = unregistered_count = total_bytes = 0
        by_dtype: dict[str, int] = {}
        lazy_paths = []
        buffers: list[torch.Tensor | None] = []
        for node in nodes if self._selected is None else filter(self._selected.__contains__, nodes):
            value = node.value
            if node.alias_of is not None:
                continue
            if not node.is_parameter:
                if isinstance(value, nn.Module) and (own_buffers := value.__dict__["_buffers"]):
                    buffers += own_buffers.values()
                continue
            plain_dtype = type(value) is nn.Parameter and self._plain_dtypes.get(value.dtype)
            if plain_dtype and (element_count := value.numel()):
                byte_count, dtype_name = element_count * plain_dtype[0], plain_dtype[1]
            elif is_lazy(value):
                lazy_paths.append(node.path)
                continue
            else:
                element_count, byte_count, dtype_name = self._measure_parameter(value)
            node.total = element_count
            total_bytes += byte_count
            by_dtype[dtype_name] = by_dtype.get(dtype_name, 0) + element_count
            if value.requires_grad:
                node.trainable = element_count
                trainable_count += element_count
            if not node.registered:
                unregistered_count += element_count
        buffer_count, buffer_bytes = self._count_buffers(buffers)
        return ParamCounts(
            total=sum(by_dtype.values()),
            trainable=trainable_count,
            unregistered=unregistered_count,
            buffers=buffer_count,
            bytes=total_bytes,
            buffer_bytes=buffer_bytes,
            by_dtype=by_dtype,
            lazy=tuple(lazy_paths),
        )

    def _count_buffers(self, buffers: Iterable[torch.Tensor | None]) -> tuple[int, int]:
        element_count = byte_count = 0
        for buffer in buffers:
            if buffer is not None and id(buffer) not in self._counted_buffer_ids and not is_lazy(buffer):
                self._counted_buffer_ids.add(id(buffer))
                is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
                size = (buffer.numel(), buffer.nbytes) if is_plain else measure_tensor(buffer)
                element_count += size[0]
                byte_count += size[1]
        return element_count, byte_count

    def _measure_parameter(self, tensor: torch.Tensor) -> TensorSize:
        size, element_size = measure_tensor(tensor), tensor.element_size()
        if (unsharded_count := self._unsharded_sizes.get(id(tensor))) is not None:
            return TensorSize(unsharded_count, unsharded_count * element_size, size.dtype_name)
        is_plain = tensor.is_floating_point() and 0 < size.byte_count == size.element_count * element_size
        if is_plain and not self._unsharded_sizes:
            self._plain_dtypes[tensor.dtype] = element_size, size.dtype_name
        return size
