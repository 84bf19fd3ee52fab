"""The functions that stored graphs and Fiddle files call.

Their names and parameters are part of the format, and must not change.
"""

import base64
import collections
import dataclasses
import functools
import inspect
import io
import re
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from lightning_cfg.errors import GraphError, emit_warning
from lightning_cfg.params.frozen_method import restore_frozen_methods
from lightning_cfg.params.wrappers import unwrap_module
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.blobs import decode_blob, wrap_buffer
from lightning_cfg.reflection.bytecode import unwrap_function
from lightning_cfg.reflection.generated_types import check_type_expression, is_tuple_with_mixins
from lightning_cfg.reflection.inner_functions import find_inner_code
from lightning_cfg.reflection.module_classes import HOOK_ATTRIBUTES, get_original_class, make_default_state
from lightning_cfg.reflection.omitted_value import OmittedValue
from lightning_cfg.reflection.registry import registry
from lightning_cfg.reflection.stored_names import get_qualified_name, resolve_name
from lightning_cfg.reflection.tensor_spec import GRADIENT_HOOKS, TensorSpec
from lightning_cfg.utils.filesystem import resolve_filesystem

_EMPTY: Mapping[str, Any] = types.MappingProxyType({})


def blank(cls: Any) -> Any:
    """Return an uninitialized instance of ``cls``, without running any of its code."""
    builtin_base = next(
        base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinMethodType)
    )
    shell = builtin_base.__new__(cls)
    if issubclass(cls, nn.Module):
        vars(shell).update(make_default_state(cls))
    return shell


def submodule(parent: nn.Module, name: str, cls: type) -> Any:
    """Return the child ``name`` of ``parent`` if its class is ``cls``, or else an uninitialized instance."""
    child = parent._modules.get(name)
    return (
        unwrap_module(child)
        if child is not None and get_original_class(type(unwrap_module(child))) is cls
        else blank(cls)
    )


def checked(shell: Any, cls: type) -> Any:
    """Return ``shell``, after checking that its class is ``cls``."""
    if get_original_class(type(shell)) is not cls:
        raise GraphError(
            f"Expected a {get_qualified_name(cls)}, but got a {get_qualified_name(type(shell))}."
        )
    return shell


def module(
    shell: Any,
    state: Mapping[str, Any] = _EMPTY,
    parameters: Mapping[str, Any] = _EMPTY,
    buffers: Mapping[str, Any] = _EMPTY,
    modules: Mapping[str, Any] = _EMPTY,
    non_persistent: Sequence[str] = (),
    slots: Mapping[str, Any] = _EMPTY,
    raw_state: Any = None,
) -> nn.Module:
    """Apply recorded state to ``shell``, which is a module or the class of a new one.

    ``raw_state`` is the argument for a ``__setstate__`` that does not take the usual attributes.
    """
    if isinstance(shell, type):
        shell = blank(shell)
    elif shell._modules:
        wrappers = {id(unwrap_module(child)): child for child in shell._modules.values() if child is not None}
        modules = {name: wrappers.get(id(child), child) for name, child in modules.items()}
    if raw_state is not None:
        shell.__setstate__(raw_state)
    attributes = vars(shell)
    for registry_name, recorded in (
        ("_parameters", parameters),
        ("_buffers", buffers),
        ("_modules", modules),
    ):
        attributes[registry_name] = dict(recorded)
        for name in recorded.keys() & attributes.keys():
            del attributes[name]
    attributes.update(_non_persistent_buffers_set=set(non_persistent), training=True)
    (type(shell) if raw_state is None else nn.Module).__setstate__(shell, {**attributes, **state})
    _copy_annotation(shell, state)
    _set_slots(shell, slots)
    for name in state.keys() & HOOK_ATTRIBUTES:
        _reserve_hook_ids(state[name])
    if parametrize.is_parametrized(shell):
        _restore_parametrizations(shell)
    restore_frozen_methods(shell)
    result: nn.Module = shell
    return result


def _reserve_hook_ids(hooks: Mapping[int, Any]) -> None:
    # Hook ids come from a counter that restarts in every process, and an id must not be assigned twice.
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for key in hooks)])


def _copy_annotation(wrapper: Any, state: Mapping[str, Any]) -> None:
    """Copy ``__annotate__`` from the wrapped function, as ``functools.update_wrapper`` did."""
    if inspect.isroutine(wrapped := state.get("__wrapped__")) and hasattr(wrapped, "__annotate__"):
        vars(wrapper).setdefault("__annotate__", wrapped.__annotate__)


def _set_slots(shell: Any, slots: Mapping[str, Any]) -> None:
    for name, value in slots.items():
        object.__setattr__(shell, name, value)


def _restore_parametrizations(shell: Any) -> None:
    names = [
        name for name, item in shell.parametrizations.items() if type(item) is parametrize.ParametrizationList
    ]
    cls = type(shell)
    if names and get_original_class(cls) is cls:
        parametrize._inject_new_class(shell)
    for name in names:
        if not hasattr(type(shell), name):
            parametrize._inject_property(shell, name)


def instance(
    shell: Any,
    state: Mapping[str, Any] = _EMPTY,
    slots: Mapping[str, Any] = _EMPTY,
    items: Any = None,
    raw_state: Any = None,
) -> Any:
    """Apply recorded state to ``shell``, which is an object or the class of a new one."""
    if isinstance(shell, type):
        shell = blank(shell)
    if isinstance(shell, dict):
        base: Any = collections.OrderedDict if isinstance(shell, collections.OrderedDict) else dict
        for key, value in (items or {}).items():
            base.__setitem__(shell, key, value)
    elif items is not None:
        refill(shell, items)
    if raw_state is not None or (state and hasattr(type(shell), "__setstate__")):
        shell.__setstate__(dict(state) if raw_state is None else raw_state)
    elif state:
        vars(shell).update(state)
        _copy_annotation(shell, state)
    _set_slots(shell, slots)
    return shell


def refill(shell: Any, items: Any) -> Any:
    """Fill a container that was created empty, because its own items refer to it."""
    (shell.update if isinstance(items, dict) else shell.extend)(items)
    return shell


def tensor(spec: str, data: Any = None, attributes: Mapping[str, Any] = _EMPTY) -> torch.Tensor:
    """Return a tensor or parameter from a tensor or nested lists, or on the meta device without ``data``."""
    parsed_spec = TensorSpec.parse(spec)
    dtype, shape = resolve_name(f"torch.{parsed_spec.dtype}"), parsed_spec.shape
    if not isinstance(dtype, torch.dtype):
        raise GraphError(f"This version of torch has no dtype {parsed_spec.dtype!r}.")
    needs_grad = parsed_spec.mode in ("trainable", "requires_grad")
    result: torch.Tensor
    if shape is None:
        lazy: Any = nn.UninitializedParameter if parsed_spec.is_parameter else nn.UninitializedBuffer
        result = lazy(needs_grad, dtype=dtype)
    else:
        if data is None:
            result = torch.empty(shape, dtype=dtype, device="meta")
        elif isinstance(data, torch.Tensor):
            result = data if data.dtype is dtype else data.detach().to(dtype)
        else:
            result = torch.tensor(data, dtype=dtype).reshape(shape)
        if result.shape != shape:
            raise GraphError(f"Expected the shape {list(shape)}, but the data has {list(result.shape)}.")
        if parsed_spec.is_parameter != isinstance(result, nn.Parameter):
            result = nn.Parameter(result, needs_grad) if parsed_spec.is_parameter else result.detach()
        result.requires_grad_(needs_grad)
    vars(result).update(attributes)
    if hooks := vars(result).pop(GRADIENT_HOOKS, None):
        result._backward_hooks = hooks
        _reserve_hook_ids(hooks)
    return result


def inner_function(
    outer: Any,
    name: str,
    which: str | None = None,
    closure: Mapping[str, Any] = _EMPTY,
    defaults: tuple[Any, ...] | None = None,
    kwdefaults: dict[str, Any] | None = None,
    attributes: Mapping[str, Any] = _EMPTY,
) -> Any:
    """Return a lambda or inner function, from the current code of the function that encloses it."""
    code = find_inner_code(outer, name, which, set(closure))
    enclosing = unwrap_function(outer)
    assert enclosing is not None
    cells = tuple(types.CellType(closure[variable]) for variable in code.co_freevars)
    function = types.FunctionType(code, enclosing.__globals__, name, defaults, cells)
    function.__qualname__ = f"{enclosing.__qualname__}.<locals>.{name}"
    function.__kwdefaults__ = kwdefaults
    vars(function).update(attributes)
    return function


def bind(function: Any, owner: Any) -> Any:
    """Return ``function`` as a method of ``owner``."""
    return types.MethodType(function, owner)


def weak(referent: Any, is_proxy: bool) -> Any:
    """Return a weak reference or proxy."""
    return weakref.proxy(referent) if is_proxy else weakref.ref(referent)


def without_gradients(function: Callable[..., Any]) -> Any:
    """Return ``function`` decorated with ``torch.no_grad``."""
    return torch.no_grad()(function)


def no_hook(*args: Any) -> None:
    """Do nothing. Replaces a hook that belonged to a runtime object."""


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose signature Fiddle cannot read."""
    return function(*args, **kwargs)


def partial(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return a partial that keeps positional arguments positional, unlike ``fdl.Partial``."""
    return functools.partial(function, *args, **kwargs)


def new(cls: Any, /, *args: Any) -> Any:
    """Create an instance without calling ``__init__``."""
    return cls.__new__(cls, *args)


def constant(name: str) -> Any:
    """Return an allowlisted object that Fiddle's JSON cannot name, such as a dtype or a built-in."""
    resolved = resolve_name(name)
    if not allowlist.is_allowlisted(resolved):
        raise GraphError(f"{name!r} is not an allowlisted constant or pure function.")
    return resolved


def kernel_function(name: str) -> Any:
    """Return a new instance of the module in which the ``kernels`` package wraps a function."""
    resolved = resolve_name(name)
    if not allowlist.is_kernel_function(resolved):
        raise GraphError(f"{name} is not a kernel function here. Install the `kernels` package.")
    return type(resolved)()


def recompose(cls: type, data: Any) -> Any:
    """Return the instance that the decomposer of ``cls`` builds from ``data``."""
    return registry.decomposers[cls].recompose(data)


def unavailable(what: str, reason: str) -> NoReturn:
    """Raise the error for a value that is not stored."""
    raise GraphError(f"Cannot build {what}: {reason}.")


def omitted_value(path: str, code: str) -> OmittedValue:
    """Return the placeholder for an omitted attribute that inference reads."""
    return OmittedValue(path, code)


def subscript(origin: Any, arguments: Any) -> Any:
    """Return the type expression ``origin[arguments]``."""
    check_type_expression(origin, arguments)
    return origin[arguments]


def named_tuple_class(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...]) -> Any:
    """Return a named tuple class that was created at run time."""
    return collections.namedtuple(name, fields, defaults=defaults, rename=True)


def tuple_subclass(name: str, bases: tuple[type, ...]) -> type:
    """Return a tuple class with an empty body that was created at run time."""
    if not is_tuple_with_mixins(bases):
        raise GraphError(f"The bases of {name} must be tuple classes, and mixins without a constructor.")
    return type(name, bases, {})


def read_blob(path: str, head: str) -> Any:
    """Return a large value from its file under ``snapshots/values``."""
    filesystem, filesystem_path = resolve_filesystem(path)
    return decode_blob(head, wrap_buffer(bytearray(filesystem.cat_file(filesystem_path))))


def from_base64(text: str) -> bytes:
    """Decode bytes from base64."""
    return base64.b64decode(text, validate=True)


def read_only(content: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a read-only view of ``content``."""
    return types.MappingProxyType(content)


def generator(device: str, state: bytes) -> torch.Generator:
    """Return a generator with ``state``, or a seeded CPU generator if ``device`` is unavailable."""
    torch_device = torch.device(device)
    if (
        torch_device.type != "cpu"
        and (torch_device.index or 0) >= torch.get_device_module(torch_device).device_count()
    ):
        emit_warning(
            f"This machine has no {torch_device}, so a generator of that device is reseeded on the CPU."
        )
        return torch.Generator().manual_seed(zlib.crc32(state))
    return torch.Generator(torch_device).set_state(torch.tensor(list(state), dtype=torch.uint8))


def array_from_buffer(buffer: torch.Tensor, dtype: Any, shape: list[int], order: str) -> Any:
    """Return a NumPy array that shares the memory of the byte tensor ``buffer``."""
    array: Any = buffer.numpy().view(sys.modules["numpy"].lib.format.descr_to_dtype(dtype))
    return array.reshape(shape, order=order)


def array_from_npy(content: bytes) -> Any:
    """Return a NumPy array from the content of an ``.npy`` file."""
    return sys.modules["numpy"].lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def array_item(array: Any) -> Any:
    """Return the scalar in a zero-dimensional NumPy array."""
    return array[()]


def object_array(items: list[Any], shape: list[int]) -> Any:
    """Return a NumPy array of Python objects."""
    return sys.modules["numpy"].fromiter(items, object, len(items)).reshape(shape)


def tokenizer(definition: str) -> Any:
    """Return a ``tokenizers.Tokenizer`` from its JSON definition."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)


def omegaconf(content: Any, struct: bool = False, readonly: bool = False) -> Any:
    """Return a ``DictConfig`` or ``ListConfig`` with escaped interpolations, so that no resolver runs."""
    from omegaconf import OmegaConf

    def escape_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escape_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(escape_value, value))
        if dataclasses.is_dataclass(value):
            raise GraphError("OmegaConf would read interpolations in a dataclass. Give a mapping instead.")
        return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    if isinstance(content, str):
        raise GraphError("OmegaConf would parse text, with its interpolations. Give a mapping or a list.")
    config = OmegaConf.create(escape_value(content), flags={"allow_objects": True})
    OmegaConf.set_struct(config, struct or None)
    OmegaConf.set_readonly(config, readonly or None)
    return config
