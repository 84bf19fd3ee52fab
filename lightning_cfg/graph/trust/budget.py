"""The budget for the work that a file may request beyond the size of its own content."""

import decimal
import enum
import functools
import gc
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_cfg.errors import GraphError
from lightning_cfg.graph.formats.data_file import get_storage_id
from lightning_cfg.graph.nodes import MAX_NODES
from lightning_cfg.utils.plain_data import SCALAR_TYPES

MAX_BYTES = 1 << 30
MAX_TENSORS = 10_000

#: Returns the children of a value that an operation visits.
ChildGetter = Callable[[Any], Collection[Any]]

_ATOMIC_TYPES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum)
_FACTORY_FUNCTIONS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.tensor)
_COPY_FUNCTIONS = (torch.Tensor.clone, torch.Tensor.__deepcopy__, torch.full_like, torch.zeros_like)


class BudgetError(GraphError):
    """A call would exceed the budget, or its cost is not known."""


def has_identity_hash(value: Any) -> bool:
    cls: Any = type(value)
    return cls.__hash__ is object.__hash__


def get_printed_children(value: Any) -> Collection[Any]:
    """Return the children that hashing, comparing, converting or printing ``value`` visits."""
    if isinstance(value, nn.Module):
        return value._modules.values()
    return (
        ()
        if has_identity_hash(value) and not isinstance(value, functools.partial)
        else get_copied_children(value)
    )


def get_copied_children(value: Any) -> Collection[Any]:
    """Return the children that ``copy.deepcopy`` visits."""
    if type(value) in SCALAR_TYPES or isinstance(value, _ATOMIC_TYPES):
        return ()
    if type(value) is weakref.ReferenceType:
        return [value()]
    # `gc.get_referents` omits the keys of a dict whose keys are all strings.
    return [*value, *value.values()] if type(value) is dict else gc.get_referents(value)


class Budget:
    """The remaining values, bytes and tensors of one document. A charge beyond them raises ``BudgetError``.

    The first visit to a value in the file is free. Further visits, and values that calls create, are charged.
    """

    def __init__(self) -> None:
        self._remaining_values, self._remaining_bytes, self._remaining_tensors = (
            MAX_NODES,
            MAX_BYTES,
            MAX_TENSORS,
        )
        # By id. The references prevent reuse of the ids.
        self._visited: dict[int, Any] = {}
        self._call_results: dict[int, Any] = {}
        self._uncredited_tensors: list[torch.Tensor] = []
        self._credited_storages: set[int | None] = {None}

    def record_call_result(self, value: Any) -> None:
        """Record the result of a call. It is not in the file, so its first visit is charged too."""
        self._call_results[id(value)] = self._visited[id(value)] = value

    def is_call_result(self, value: Any) -> bool:
        return id(value) in self._call_results

    def record_stored_tensor(self, tensor: torch.Tensor) -> None:
        """Record a tensor of the file, which increases the allowance for allocations."""
        self._uncredited_tensors.append(tensor)

    def charge_values(self, value_count: int) -> None:
        self._remaining_values -= value_count
        if self._remaining_values < 0:
            raise BudgetError(
                f"Building would visit more than {MAX_NODES:,} values that are not in the file."
            )

    def charge_shallow(self, container: Collection[Any]) -> None:
        """Charge for iterating over ``container`` without visiting its items' children."""
        self.charge_values(len(container) - self._take_credit(container, len(container)))

    def charge_deep(
        self, values: Iterable[Any], get_children: ChildGetter = get_printed_children, repeat_count: int = 1
    ) -> list[Any]:
        """Charge for visiting each descendant once for every reference to it. Return the distinct ones."""
        sizes: dict[int, int] = {}
        distinct_values: list[Any] = []

        def measure_size(value: Any) -> int:
            if id(value) not in sizes:
                # A cycle exceeds any budget, except in `deepcopy` and torch, which memoize what they visit.
                is_memoized = get_children is get_copied_children or isinstance(value, nn.Module)
                sizes[id(value)] = 0 if is_memoized else 2 * self._remaining_values + MAX_NODES
                distinct_values.append(value)
                children = get_children(value)
                stored_count, implied_count = _count_own_values(value)
                self._remaining_values += self._take_credit(value, stored_count + len(children))
                sizes[id(value)] = (
                    stored_count + implied_count + len(children) + sum(map(measure_size, children))
                )
            return sizes[id(value)]

        try:
            self.charge_values(repeat_count * sum(map(measure_size, values)))
        except RecursionError:
            raise BudgetError("The arguments are nested too deeply.") from None
        return distinct_values

    def charge_allocation(self, byte_count: int, tensor_count: int = 0) -> None:
        # A stored tensor may be allocated again, for example by a handler's constructor, in a wider dtype.
        while self._uncredited_tensors:
            tensor = self._uncredited_tensors.pop()
            if (storage := get_storage_id(tensor)) not in self._credited_storages:
                self._credited_storages.add(storage)
                self._remaining_bytes += 4 * tensor.untyped_storage().nbytes()
                self._remaining_tensors += 1
        self._remaining_bytes -= byte_count
        self._remaining_tensors -= tensor_count
        if self._remaining_bytes < 0:
            raise BudgetError(
                f"Building would allocate more than {MAX_BYTES >> 30} GiB that are not in the file."
            )
        if self._remaining_tensors < 0:
            raise BudgetError(
                f"Building would create more than {MAX_TENSORS:,} tensors that are not in the file."
            )

    def _take_credit(self, value: Any, amount: int) -> int:
        """Return ``amount`` on the first visit to a value of the file, and 0 otherwise."""
        if not amount or id(value) in self._visited:
            return 0
        self._visited[id(value)] = value
        return amount


class TensorMeter(TorchFunctionMode):
    """Charges the budget for each tensor before torch creates it."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORY_FUNCTIONS or func in _COPY_FUNCTIONS:
            template = args[0] if func in _COPY_FUNCTIONS else func(*args, **{**kwargs, "device": "meta"})
            device = kwargs.get("device") or (
                template.device if func in _COPY_FUNCTIONS else torch.get_default_device()
            )
            self._budget.charge_allocation(
                0 if str(device) == "meta" else template.numel() * template.element_size(), 1
            )
        elif func is torch.Tensor.unbind:  # Iteration creates one tensor for each row.
            self._budget.charge_allocation(0, len(args[0]))
        return func(*args, **kwargs)


def _count_own_values(value: Any) -> tuple[int, int]:
    """Return how many values ``value`` stores, and how many more it implies, excluding its children."""
    if isinstance(value, str | bytes | bytearray):
        return len(value) >> 3, 0
    if isinstance(value, range):
        return 0, max(0, (value.stop - value.start) // value.step)
    if isinstance(value, int | decimal.Decimal):  # Arithmetic is quadratic in the length.
        bits = value.bit_length() if isinstance(value, int) else 4 * abs(value.adjusted())
        return 0, (bits >> 9) ** 2
    if isinstance(value, torch.Tensor):  # An expanded tensor has more elements than memory.
        return 0, max(0, value.numel() - value.untyped_storage().nbytes()) if get_storage_id(value) else 0
    if hasattr(type(value), "__array_interface__"):
        return (value.size, 0) if value.nbytes else (0, max(value.size, *value.shape, 0))
    return 0, 0
