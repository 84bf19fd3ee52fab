"""Infer the constructor call of an object. An argument that is not known is opaque, and is never guessed."""

import dataclasses
import enum
import functools
import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import nn

from lightning_cfg.integration.module_attributes import HPARAMS_NAME_ATTRIBUTE
from lightning_cfg.reflection.allowlist import is_framework
from lightning_cfg.reflection.bytecode import find_own_init_attributes, find_stored_arguments
from lightning_cfg.reflection.handler_results import Call, Opaque
from lightning_cfg.reflection.module_classes import TRANSFORMERS_MODEL_NAME, get_original_class
from lightning_cfg.reflection.stored_names import get_mro_names, get_qualified_name, resolve_name
from lightning_cfg.utils.signatures import get_signature

UNKNOWN = Opaque("this argument", "unknown_argument")
_DATA_ARGUMENT = Opaque("this argument", "data_argument")
_MISSING = object()
# The size limits of a setting, such as per-channel means, column names, a config or a prompt.
_MAX_ELEMENTS, _MAX_ITEMS, _MAX_KEYS, _MAX_TEXT_LENGTH = 4, 32, 256, 2048
_MAX_DEPTH = 4


def infer_constructor_call(target: Any) -> Call | Opaque:
    """Infer the call from a library's own record, the hyperparameters and the stored arguments."""
    cls = get_original_class(type(target))
    names = get_mro_names(cls)
    if TRANSFORMERS_MODEL_NAME in names:
        return _infer_transformers_call(target)
    if "peft.peft_model.PeftModel" in names:
        peft = sys.modules["peft"]
        return Call(peft.get_peft_model, (target.get_base_model(), target.active_peft_config))
    if cls.__module__.startswith("torch.nn.modules."):
        return _infer_torch_layer_call(target, cls)

    parameters = get_named_parameters(cls)
    attributes = find_stored_arguments(cls)
    known = {name: getattr(target, attribute, UNKNOWN) for name, attribute in attributes.items()}
    hparams = getattr(target, "hparams_initial", {})
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    if hparams and isinstance(target, nn.Module):  # Lightning advises against saving modules.
        # A child that the constructor assigns may be derived from the argument, for example by slicing.
        forwarded_names = parameters.keys() - set(find_own_init_attributes(owner))
        known = {name: child for name, child in target.named_children() if name in forwarded_names} | known
    # The base classes of torch and Lightning accept any arguments only to forward them.
    is_variadic = (
        owner is not object
        and not is_framework(owner)
        and len(_get_init_signature(cls).parameters) > len(parameters) + 1
    )
    if is_variadic and not hparams:
        return Opaque(get_qualified_name(cls), "unknown_variadic")
    if (config_name := getattr(target, HPARAMS_NAME_ATTRIBUTE, None)) in parameters:
        known[config_name] = dict(hparams)  # `save_hyperparameters(config)`
    else:
        known |= {
            name: value
            for name, value in hparams.items()
            if name in parameters or (is_variadic and name[:1] != "_")
        }
    if not isinstance(target, nn.Module):  # A data module, or a callback with samples to show.
        known = {name: _DATA_ARGUMENT if _is_data(value) else value for name, value in known.items()}
    return Call(cls, kwargs=dict.fromkeys(parameters, UNKNOWN) | known)


def _is_data(value: Any, in_list: bool = False, depth: int = 0) -> bool:
    """Return whether ``value`` holds an array, many items, long text or a list of sentences."""
    if isinstance(value, str | bytes):
        return len(value) > _MAX_TEXT_LENGTH or (in_list and len(value.split()) > 2)
    if isinstance(shape := getattr(value, "shape", None), tuple) and not isinstance(value, type):
        return math.prod(shape) > _MAX_ELEMENTS
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        items = (_is_data(item, in_list, depth + 1) for item in value.values())
        return len(value) > _MAX_KEYS or any(items)
    if depth < _MAX_DEPTH and isinstance(value, list | tuple | set | frozenset):
        return len(value) > _MAX_ITEMS or any(_is_data(item, True, depth + 1) for item in value)
    return False


def convert_spec(spec: Any, live: Any) -> Any:
    """Convert a config's ``class_path`` or ``_target_`` mapping, from which ``live`` was built, to a call.

    A config spells paths, enums and functions as text, so those are taken from ``live``.
    """
    if not isinstance(spec, Mapping):
        if (
            isinstance(spec, list)
            and isinstance(live, list | tuple | nn.ModuleList)
            and len(spec) == len(live)
        ):
            return [convert_spec(item, live_item) for item, live_item in zip(spec, live, strict=True)]
        is_text_form = isinstance(spec, str) and (
            isinstance(live, PurePath | enum.Enum) or inspect.isroutine(live) or inspect.isclass(live)
        )
        return live if is_text_form else spec
    name = spec.get("class_path", spec.get("_target_"))
    if not isinstance(name, str):
        return live if dataclasses.is_dataclass(live) else spec
    if (
        live is not _MISSING
        and not isinstance(live, nn.Module)
        and (inspect.isroutine(live) or isinstance(live, functools.partial))
    ):
        return live
    if (target := resolve_name(name)) is None:
        return Opaque(name, "not_imported")
    if "class_path" in spec:
        arguments = {**(spec.get("init_args") or {}), **(spec.get("dict_kwargs") or {})}
    else:
        arguments = {key: value for key, value in spec.items() if not (key[:1] == key[-1:] == "_")}
    hparams = getattr(live, "hparams_initial", {})
    kwargs = {
        key: convert_spec(value, getattr(live, key, hparams.get(key, _MISSING)))
        for key, value in arguments.items()
    }
    args = tuple(convert_spec(value, _MISSING) for value in spec.get("_args_", ()))
    return Call(target, args, kwargs, partial=bool(spec.get("_partial_")))


def is_spec_of(spec: Any, live: Any) -> bool:
    """Return whether the config mapping ``spec`` names the class of ``live``."""
    name = spec.get("class_path", spec.get("_target_")) if isinstance(spec, Mapping) else None
    return isinstance(name, str) and resolve_name(name) is get_original_class(type(live))


def get_named_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the constructor parameters of ``cls``, without ``self`` and the variadic ones."""
    parameters = list(_get_init_signature(cls).parameters.values())[1:]
    return {
        item.name: item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    }


def _get_init_signature(cls: type) -> inspect.Signature:
    return get_signature(cls.__init__)  # type: ignore[misc]


def _infer_torch_layer_call(layer: Any, cls: type) -> Call | Opaque:
    children = dict(layer._modules)
    if cls is nn.Sequential:
        is_numbered = list(children) == [str(index) for index in range(len(children))]
        return Call(cls, tuple(children.values()) if is_numbered else (OrderedDict(children),))
    if cls in (nn.ModuleList, nn.ModuleDict):
        return Call(cls, (list(children.values()) if cls is nn.ModuleList else children,))
    kwargs = {}
    for name, parameter in get_named_parameters(cls).items():
        value = getattr(layer, name, parameter.default)
        if name == "bias" and not isinstance(value, bool):
            value = value is not None
        if name[:1] != "_" and name not in ("device", "dtype") and not _is_default(value, parameter):
            kwargs[name] = value
    # Most of torch's layers store each argument under its own name. Verify that on the meta device.
    with suppress(Exception), torch.device("meta"):
        if not children and cls(**kwargs).extra_repr() == layer.extra_repr():
            return Call(cls, kwargs=kwargs)
    return Opaque(get_qualified_name(cls), "unknown_arguments")


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    return type(value) is type(parameter.default) and value == parameter.default


def _infer_transformers_call(model: Any) -> Call:
    cls: Any = get_original_class(type(model))
    name = model.name_or_path
    # A model built from a downloaded config has the name too, but not the weights.
    if not (name and hasattr(model, "_weight_conversions")):
        return Call(cls, (model.config,))
    revision = getattr(model.config, "_commit_hash", None) or _find_cached_revision(name)
    pinned = {"revision": revision} if revision else {}
    return Call(cls.from_pretrained, (name,), {**pinned, "config": model.config, "dtype": model.dtype})


def _find_cached_revision(name: str) -> str | None:
    """Return the revision of a model whose config lacks it, if the cache holds exactly one."""
    cache = Path(sys.modules["huggingface_hub"].constants.HF_HUB_CACHE)
    revisions = [path.name for path in (cache / f"models--{name.replace('/', '--')}" / "snapshots").glob("*")]
    return revisions[0] if len(revisions) == 1 and not Path(name).exists() else None
