"""An object factory whose cost is bounded by the size of the file and a fixed budget."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_cfg import make
from lightning_cfg.errors import GraphError
from lightning_cfg.graph.builder import ObjectFactory
from lightning_cfg.graph.formats.data_file import get_storage_id
from lightning_cfg.graph.trust.audit import TrustPolicy
from lightning_cfg.graph.trust.budget import Budget, BudgetError, TensorMeter
from lightning_cfg.graph.trust.call_costs import (
    CostCheck,
    check_exact_type,
    check_mapping,
    check_nothing,
    get_cost_check,
)
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.blobs import BUFFER_TYPE
from lightning_cfg.reflection.module_classes import HOOK_ATTRIBUTES
from lightning_cfg.reflection.registry import registry
from lightning_cfg.reflection.stored_names import find_stored_name, get_qualified_name
from lightning_cfg.reflection.tensor_spec import GRADIENT_HOOKS

_EMPTY: Mapping[str, Any] = {}
_MEMBER_ATTRIBUTES = frozenset({"_parameters", "_buffers", "_modules"})
# The most memory that one byte of JSON takes as Python objects.
_DECODED_BYTES_PER_BYTE = 24
_HOOKS = frozenset(HOOK_ATTRIBUTES)


class BoundedFactory(ObjectFactory):
    """Creates objects. Each call of an untrusted callable is first checked and charged to the budget."""

    def __init__(self, trust: TrustPolicy) -> None:
        self._trust = trust
        self._budget = Budget()
        # By the id of the callable. None if it is trusted.
        self._checks: dict[int, CostCheck | None] = {}
        # By storage id. The references prevent reuse of the ids.
        self._decoded_storages: dict[int | None, torch.Tensor] = {}
        self._shared_modules: list[nn.Module] = []
        # The calls that `GraphBuilder` makes itself. The file still determines their arguments.
        self._builder_checks: dict[int, CostCheck] = {
            id(make.inner_function): _check_inner_function,
            id(make.instance): self._check_instance,
            id(make.module): _check_module,
            id(make.tensor): _check_tensor,
        }

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if builder_check := self._builder_checks.get(id(target)):
            builder_check(self._budget, *args, **kwargs)
            result = target(*args, **kwargs)
            if target is make.module or target is make.tensor:
                return result
        else:
            if id(target) not in self._checks:
                self._checks[id(target)] = (
                    None if self._is_trusted(target) else get_cost_check(target) or check_nothing
                )
            if (check := self._checks[id(target)]) is None:
                return target(*args, **kwargs)
            result = self._call_within_budget(check, target, args, kwargs)
        self._budget.record_call_result(result)
        return result

    def make_partial(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = functools.partial(target, *args, **kwargs)
        self._budget.record_call_result(result)
        return result

    def make_blob(self, head: str, data: Any) -> Any:
        if isinstance(data, torch.Tensor) and not head.startswith(BUFFER_TYPE):
            # Each decoding creates a new value, and any number of blobs can refer to one storage.
            storage_id = get_storage_id(data)
            if storage_id in self._decoded_storages:
                is_text = head.startswith(("bytes", "str"))
                self._budget.charge_allocation(data.numel() * (1 if is_text else _DECODED_BYTES_PER_BYTE))
            self._decoded_storages[storage_id] = data
        return super().make_blob(head, data)

    def mark_shared(self, module: Any) -> None:
        self._shared_modules.append(module)

    def finish(self) -> None:
        # `to` and `state_dict` visit a shared module once for each of its names.
        try:
            self._budget.charge_deep(self._shared_modules)
        except BudgetError as error:
            raise GraphError(f"Cannot build the model: its modules have too many aliases. {error}") from None

    def _call_within_budget(
        self, check: CostCheck, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            try:
                check(self._budget, *args, **kwargs)
            except TypeError as error:
                # Without a frame below this one, the arguments did not match the check's signature.
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                raise BudgetError("The cost of a call with these arguments is not known.") from None
            with TensorMeter(self._budget) if allowlist.is_torch_class(target) else nullcontext():
                return target(*args, **kwargs)
        except BudgetError as error:
            name = find_stored_name(target) or get_qualified_name(target)
            raise GraphError(f"{error} If you trust the file, pass trusted={[name]!r}.") from None

    def _is_trusted(self, target: Any) -> bool:
        return self._trust.is_trusted(target) or (isinstance(target, type) and target in registry.classes)

    def _check_instance(
        self,
        budget: Budget,
        instance_or_class: Any,
        state: Any = None,
        slots: Any = None,
        items: Any = None,
        raw_state: Any = None,
    ) -> None:
        cls = instance_or_class if isinstance(instance_or_class, type) else type(instance_or_class)
        if type(items) is list:
            budget.charge_shallow(items)
        elif items is not None:
            check_exact_type(items, dict)
            check_mapping(budget, items)
        if raw_state is None or self._is_trusted(cls):
            return
        check_exact_type(raw_state, tuple, list, dict)
        if issubclass(cls, RemovableHandle):
            _, key, others = raw_state
            check_exact_type(key, int)
            check_exact_type(others, tuple)
            budget.charge_shallow(others)


def _check_module(
    budget: Budget, instance_or_class: Any, state: Mapping[str, Any] = _EMPTY, **members: Any
) -> None:
    cls = instance_or_class if isinstance(instance_or_class, type) else type(instance_or_class)
    if cls is not instance_or_class:
        budget.charge_shallow(vars(instance_or_class))
    if not _MEMBER_ATTRIBUTES.isdisjoint(state):
        raise BudgetError("The state of a module must not contain _parameters, _buffers or _modules.")
    for name in _HOOKS.intersection(state):
        _check_hooks(budget, state[name])
    if issubclass(cls, nn.RNNBase):
        groups = (members.get(name, _EMPTY) for name in ("modules", "buffers", "parameters"))
        _check_recurrent_layer(budget, ChainMap(dict(state), *groups))


def _check_recurrent_layer(budget: Budget, state: Mapping[str, Any]) -> None:
    """Require the weight names, which ``RNNBase.__setstate__`` otherwise generates for ``num_layers``."""
    names = state.get("all_weights", state.get("_all_weights", [[""]]))
    check_exact_type(names, list)
    check_exact_type(names[0], list)
    check_exact_type(names[0][0], str)
    weights = state.get("_flat_weights", [])
    check_exact_type(weights, list)
    budget.charge_shallow(weights)


def _check_hooks(budget: Budget, hooks: Any) -> None:
    if not isinstance(hooks, dict):
        check_exact_type(hooks, dict)
    budget.charge_shallow(hooks)
    for key in hooks:
        check_exact_type(key, int)


def _check_tensor(
    budget: Budget, spec: str, data: Any = None, attributes: Mapping[str, Any] = _EMPTY
) -> None:
    if isinstance(data, torch.Tensor):
        budget.record_stored_tensor(data)
        if not f"torch.{spec}".startswith(f"{data.dtype}[") and get_storage_id(data):
            budget.charge_allocation(data.numel() * max(4, data.element_size()))
    elif data is not None:
        budget.charge_deep([data])
    if attributes.get(GRADIENT_HOOKS) is not None:
        _check_hooks(budget, attributes[GRADIENT_HOOKS])


def _check_inner_function(
    budget: Budget, outer: Any, name: Any, closure: Any = _EMPTY, attributes: Any = _EMPTY, **others: Any
) -> None:
    check_exact_type(name, str)
    for variables in (closure, attributes):
        check_exact_type(variables, dict)
        budget.charge_shallow(variables)
