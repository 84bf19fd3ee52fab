"""Inspect module classes, and create the state that their base class's constructor would set."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from lightning_cfg.integration.module_attributes import LIGHTNING_MODULE_NAMES
from lightning_cfg.reflection.stored_names import cache_per_class, get_qualified_name

#: The attributes of a module that hold its hooks.
HOOK_ATTRIBUTES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, OrderedDict))
TRANSFORMERS_MODEL_NAME = "transformers.modeling_utils.PreTrainedModel"

# Sharding hooks belong to one run, and transformers installs its hooks again when it needs them.
_RUNTIME_HOOK_MODULES = ("torch.distributed.", "transformers.utils.output_capturing")


def get_original_class(cls: type) -> type:
    """Return the class from which FSDP or ``parametrize`` generated ``cls``, or else ``cls``."""
    if len(cls.__bases__) == 2 and cls.__bases__[0].__name__ == "FSDPModule":
        return get_original_class(cls.__bases__[1])
    if cls.__module__ == "torch.nn.utils.parametrize" and cls.__name__.startswith("Parametrized"):
        return get_original_class(cls.__bases__[0])
    return cls


def find_module_blocker(cls: type) -> str | None:
    """Return the code of the reason why state alone cannot rebuild a module of ``cls``, or None."""
    if issubclass(cls, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "generated_code"
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return "custom_reduce"
    return None


def is_runtime_hook(value: Any) -> bool:
    """Return whether ``value`` is a hook that a library installs for the current run only."""
    is_hook = callable(value) and not isinstance(value, nn.Module | type)
    return is_hook and (getattr(value, "__module__", None) or "").startswith(_RUNTIME_HOOK_MODULES)


def make_default_state(cls: type) -> dict[str, Any]:
    """Return the attributes of a new ``nn.Module`` or ``LightningModule``, whichever ``cls`` extends."""
    base_class, is_transformers_model = _find_framework_base(cls)
    if is_transformers_model:
        _register_recordable_outputs(cls)
    return vars(base_class())


@cache_per_class
def _find_framework_base(cls: type) -> tuple[type[nn.Module], bool]:
    """Return the framework's base class of ``cls``, and whether ``cls`` is a transformers model."""
    bases = {get_qualified_name(base): base for base in cls.__mro__}
    base_class = next((bases[name] for name in LIGHTNING_MODULE_NAMES if name in bases), nn.Module)
    return base_class, TRANSFORMERS_MODEL_NAME in bases


def _register_recordable_outputs(cls: Any) -> None:
    # The constructor fills this global table. Without its entry, `output_hidden_states=True` returns None.
    registry = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", {})
    dict.setdefault(registry, str(cls), cls._can_record_outputs)
