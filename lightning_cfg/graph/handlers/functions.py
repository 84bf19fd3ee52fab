"""Serialize a function by its name, or else by its fingerprint inside the function that defines it."""

import dis
import functools
import types
from typing import Any

import torch

from lightning_cfg import make
from lightning_cfg.graph.handlers.modules import unwrap_compiled
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.graph.handlers.runtime_objects import get_owner_code
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.fingerprints import compute_fingerprint
from lightning_cfg.reflection.handler_results import Call, InnerFunction, Omitted, Opaque, Symbol
from lightning_cfg.reflection.inner_functions import list_inner_code
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import (
    MAIN_MODULE,
    find_stored_name,
    get_qualified_name,
    resolve_name,
)


def is_hydra_partial(target: Any) -> bool:
    """Return whether ``target`` is Hydra's subclass of ``partial``, which only adds checks of its config."""
    return isinstance(target, functools.partial) and type(target).__module__.startswith("hydra.")


def _serialize_function(function: types.FunctionType) -> Any:
    if find_stored_name(function):
        return Symbol(function)
    if (original := unwrap_compiled(function)) is not function:
        return original
    code = function.__code__
    cell_values = (cell.cell_contents for cell in function.__closure__ or ())
    closure = dict(zip(code.co_freevars, cell_values, strict=True))
    # LightningCLI's form of an argument such as `OptimizerCallable`.
    if function.__module__.startswith("jsonargparse.") and code.co_name == "partial_instance":
        arguments = {**closure["init_args"], **closure["dict_kwargs"]}
        return Call(closure["val_class"], kwargs=arguments, partial=True)
    if type(getattr(closure.get("ctx_factory"), "__self__", None)) is torch.no_grad:
        return Call(make.without_gradients, (closure["func"],))
    return _serialize_inner_function(function, closure)


def _serialize_inner_function(
    function: types.FunctionType, closure: dict[str, Any]
) -> InnerFunction | Opaque:
    code, name = function.__code__, get_qualified_name(function)
    outer = resolve_name(name.partition(".<locals>")[0]) if ".<locals>" in name else None
    if not any(candidate is code for candidate in list_inner_code(outer, code.co_name)):
        scope = "a script's top level" if name == f"{MAIN_MODULE}.<lambda>" else "a place that has no name"
        return Opaque(name, f"unnamed_scope: {scope}")
    instructions = dis.get_instructions(code)
    if any(item.opname == "STORE_DEREF" and item.argval in closure for item in instructions):
        return Opaque(name, "nonlocal_assignment")
    arguments = {
        "name": code.co_name,
        "which": compute_fingerprint(code),
        "closure": closure,
        "defaults": function.__defaults__,
        "kwdefaults": function.__kwdefaults__,
        "attributes": dict(vars(function)),
    }
    return InnerFunction(outer, {key: value for key, value in arguments.items() if value})


def _serialize_method(method: types.MethodType) -> Any:
    if isinstance(method.__self__, type):
        return Symbol(method)
    if owner_code := get_owner_code(method):
        return Omitted(codes.METHOD_OF + owner_code)
    return Call(make.bind, (method.__func__, method.__self__))


def _serialize_partial(target: "functools.partial[Any]") -> Any:
    if type(target) is not functools.partial and not is_hydra_partial(target):
        return serialize_by_protocol(target)
    if get_qualified_name(target.func).startswith("jsonargparse.") and target.args:
        # LightningCLI's other form of `OptimizerCallable`: the class is the last positional argument.
        return Call(target.args[-1], kwargs=dict(target.keywords), partial=True)
    return Call(target.func, target.args, dict(target.keywords), partial=True)


HANDLERS: dict[str, Handler] = {
    get_qualified_name(functools.partial): _serialize_partial,
    get_qualified_name(types.BuiltinFunctionType): Symbol,
    get_qualified_name(types.FunctionType): _serialize_function,
    get_qualified_name(types.MethodDescriptorType): Symbol,
    get_qualified_name(types.MethodType): _serialize_method,
}
