"""Separate the state of a module that belongs to the model from the state that belongs to one run."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from lightning_cfg.graph.handlers.objects import is_copied_annotation
from lightning_cfg.graph.nodes import BUFFER, PARAMETER, SUBMODULE, TRANSIENT_BUFFER
from lightning_cfg.integration.module_attributes import (
    HPARAMS_ATTRIBUTE,
    INITIAL_HPARAMS_ATTRIBUTE,
    LIGHTNING_MODULE_NAMES,
    TRAINER_ATTRIBUTES,
)
from lightning_cfg.params.frozen_method import FrozenMethod
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.handler_results import Omitted
from lightning_cfg.reflection.module_classes import (
    HOOK_ATTRIBUTES,
    find_module_blocker,
    get_original_class,
    is_runtime_hook,
)
from lightning_cfg.reflection.stored_names import get_mro_names, get_qualified_name

type ModuleState = dict[str, Any]

BASE_ATTRIBUTES = tuple(vars(nn.Module()))
#: The attributes that every module has, and those that sharding and compiling add.
UNRECORDED_ATTRIBUTES = frozenset(
    {*BASE_ATTRIBUTES, "_compile_kwargs", "_compiled_call_impl", "_is_torch_compile"}
    | {"_distribute_module_applied", "_fsdp_use_orig_params", "_is_fsdp_managed_module"}
    | {"_output_capturing_hooks_installed"}
)


class ModuleClassInfo(NamedTuple):
    """What the serializer needs to know about a module class.

    Attributes:
        original_class: The class without generated subclasses.
        blocker: The code of the reason why state cannot rebuild its instances, or None.
        read_state: Returns the state of an instance, without changing the instance.
        has_slots: Whether a class in its MRO defines ``__slots__``.
    """

    original_class: type
    blocker: str | None
    read_state: Callable[[Any], Any]
    has_slots: bool

    @classmethod
    def from_class(cls, module_class: type) -> Self:
        """Inspect ``module_class``."""
        return cls(
            get_original_class(module_class),
            find_module_blocker(module_class),
            _make_state_reader(module_class),
            any(vars(base).get("__slots__") for base in module_class.__mro__),
        )


def list_recorded_attributes(state: ModuleState) -> tuple[str, ...]:
    """Return the names in ``state`` to record. A hook table is recorded whole, since handles refer to it."""
    skipped = UNRECORDED_ATTRIBUTES
    if any(map(state.get, HOOK_ATTRIBUTES)):
        tables = {name: state.get(name, {}) for name in HOOK_ATTRIBUTES}
        runtime_ids = {key for hooks in tables.values() for key in hooks if is_runtime_hook(hooks[key])}
        skipped -= {name for name, hooks in tables.items() if hooks.keys() - runtime_ids}
        if state.get("_is_full_backward_hook") is not None:
            skipped -= {"_is_full_backward_hook"}
    return tuple(name for name in state if name not in skipped)


def get_member_roles(state: ModuleState) -> str:
    """Return the roles of the parameters, buffers and submodules in ``state``, in that order."""
    roles = PARAMETER * len(state["_parameters"])
    for name in state["_buffers"]:
        roles += TRANSIENT_BUFFER if name in state["_non_persistent_buffers_set"] else BUFFER
    return roles + SUBMODULE * len(state["_modules"])


def unwrap_compiled(target: Any) -> Any:
    """Return the function inside any number of ``torch.compile`` wrappers."""
    while inspect.isfunction(target) and "_torchdynamo_orig_callable" in vars(target):
        target = vars(target)["_torchdynamo_orig_callable"]
    return target


def is_derived_attribute(module: nn.Module, name: str, value: Any) -> bool:
    """Return whether a rebuilt module has this attribute without its being stored.

    Compiling a method, or undoing a patch, leaves the module's own method as an instance attribute.
    """
    if not callable(value):
        return False
    method = unwrap_compiled(value)
    if inspect.ismethod(method) and method.__self__ is module:
        return method.__func__ is inspect.getattr_static(type(module), name, None)
    return isinstance(value, FrozenMethod) or is_copied_annotation(vars(module), name)


def _make_state_reader(cls: type) -> Callable[[Any], Any]:
    original_class: Any = get_original_class(cls)
    mro_names = get_mro_names(cls)
    state_filters = [state_filter for name, state_filter in _STATE_FILTERS.items() if name in mro_names]
    if original_class is not cls:
        state_filters.append(_drop_sharding_state)
    if not state_filters and original_class.__getstate__ is nn.Module.__getstate__:
        return vars

    def read_state(module: nn.Module) -> Any:
        state = original_class.__getstate__(module)
        if isinstance(state, dict) and "_modules" in state:
            state = dict(state)
            for state_filter in state_filters:
                state_filter(state)
        return state

    return read_state


def _drop_trainer_state(state: ModuleState) -> None:
    for name in TRAINER_ATTRIBUTES:
        state.pop(name, None)
    hparams, initial_hparams = state.get(HPARAMS_ATTRIBUTE), state.get(INITIAL_HPARAMS_ATTRIBUTE)
    if INITIAL_HPARAMS_ATTRIBUTE not in state and not hparams:
        state.pop(HPARAMS_ATTRIBUTE, None)
    # The deep copy of a module argument would store its weights twice.
    if isinstance(hparams, dict) and isinstance(initial_hparams, dict):
        state[INITIAL_HPARAMS_ATTRIBUTE] = copy.copy(initial_hparams)
        for name, value in hparams.items():
            if name in initial_hparams and isinstance(value, nn.Module):
                state[INITIAL_HPARAMS_ATTRIBUTE][name] = value
    # LightningCLI replaces this method with a partial that holds the live optimizer.
    keywords = getattr(getattr(state.get("configure_optimizers"), "__func__", None), "keywords", ())
    if "optimizer" in keywords:
        state["configure_optimizers"] = Omitted(codes.CLI_OPTIMIZER)


def _drop_sharding_state(state: ModuleState) -> None:
    for name in [name for name in state if name.startswith("__composable_api_")]:
        del state[name]


def _drop_metric_caches(state: ModuleState) -> None:
    state.update(_computed=None, _forward_cache=None, _device=torch.device("cpu"))
    if get_qualified_name(type(state.get("process_group"))).endswith("ProcessGroup"):
        state["process_group"] = Omitted(codes.PROCESS_GROUP, (None,))


_STATE_FILTERS: dict[str, Callable[[ModuleState], None]] = {
    **dict.fromkeys(LIGHTNING_MODULE_NAMES, _drop_trainer_state),
    "torchmetrics.metric.Metric": _drop_metric_caches,
}
