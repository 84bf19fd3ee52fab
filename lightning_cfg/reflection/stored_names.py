"""Convert between classes, functions and constants and the dotted names that graphs store."""

import functools
import importlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

MAIN_MODULE = "__main__"

_MAX_MODULE_DEPTH = 32  # Bounds the cost of a name with any number of dots.
# Public module names outlive the private modules that define torch's classes.
_PUBLIC_TORCH_MODULES = ("torch.nn", "torch.nn.functional", "torch", "torch.optim")
# The prefixes that other Python versions store, and their current spelling.
_MOVED_PREFIXES = {"pathlib._local.": "pathlib."}
# The types whose instances have a `__name__` and a `__module__`, but no `__qualname__`.
_NAMED_CONSTANT_TYPES = frozenset({"sentinel", "ParamSpec", "TypeAliasType", "TypeVar", "TypeVarTuple"})


def cache_per_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache the result for each class, with weak keys: a class from ``parametrize`` holds its module."""
    results: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def get_result(cls: type) -> T:
        try:
            return results[cls]
        except KeyError:
            return results.setdefault(cls, function(cls))

    return get_result


def get_qualified_name(target: Any) -> str:
    """Return the dotted name of the definition of ``target``, or ``""`` if it does not record one."""
    if inspect.isroutine(target) and isinstance(owner := getattr(target, "__self__", None), type):
        return f"{get_qualified_name(owner)}.{target.__name__}"
    cls = type(target)
    if hasattr(target, "__qualname__"):
        name = target.__qualname__
    elif cls.__name__ in _NAMED_CONSTANT_TYPES and cls.__module__ in ("builtins", "typing"):
        name = target.__name__
    elif (cls.__module__, cls.__name__) == ("functools", "_PlaceholderType"):
        return "functools.Placeholder"
    else:
        return str(target) if cls.__module__ == "torch" else ""  # A dtype, layout or memory format.
    module_name = getattr(getattr(target, "__objclass__", target), "__module__", None)
    return f"{normalize_module_name(module_name)}.{name}"


def normalize_module_name(module_name: str | None) -> str | None:
    """Return ``__main__`` for the name under which a spawned worker imports the script."""
    return MAIN_MODULE if module_name == "__mp_main__" else module_name


def find_stored_name(target: Any) -> str | None:
    """Return a name that ``resolve_name`` resolves to ``target``, or None."""
    qualified_name = get_qualified_name(target)
    short_name = getattr(target, "__name__", "")
    public_modules = _PUBLIC_TORCH_MODULES if qualified_name.startswith("torch.") else ()
    module_name = getattr(target, "__module__", None)
    public_names = (f"{public_module}.{short_name}" for public_module in public_modules)
    for name in (*public_names, qualified_name, f"{module_name}.{short_name}"):
        resolved = resolve_name(name)
        if resolved is target or (inspect.isroutine(resolved) and resolved == target):
            return name
    # A lambda or a generated class can be bound to another name in its module.
    bindings = vars(sys.modules[module_name]).items() if module_name in sys.modules else ()
    prefix = normalize_module_name(module_name)
    return next((f"{prefix}.{key}" for key, value in bindings if value is target), None)


def split_module_name(name: str) -> tuple[str, list[str]]:
    """Split ``name`` into its longest prefix that is an imported module, and the remaining attributes."""
    segments = name.split(".")
    for end in range(min(len(segments) - 1, _MAX_MODULE_DEPTH), 0, -1):
        if sys.modules.get(module_name := ".".join(segments[:end])) is not None:
            return module_name, segments[end:]
    return "", segments


def resolve_name(name: str) -> Any:
    """Return the object that ``name`` denotes in the imported modules, or None.

    A ``lazy import`` statement that the program has executed counts as an import. No property and no
    ``__getattr__`` runs.
    """
    for old_prefix, new_prefix in _MOVED_PREFIXES.items():
        if name.startswith(old_prefix):
            name = new_prefix + name.removeprefix(old_prefix)
    module_name, attributes = split_module_name(name)
    resolved: Any = sys.modules.get(module_name)
    for attribute in attributes:
        if not issubclass(type(resolved), ModuleType | type):
            return None
        owner, resolved = resolved, inspect.getattr_static(resolved, attribute, None)
        if type(resolved) in (staticmethod, classmethod, ClassMethodDescriptorType):
            resolved = resolved.__get__(None, owner)
        elif (type(resolved).__module__, type(resolved).__name__) == ("builtins", "lazy_import"):
            try:
                resolved = getattr(owner, attribute)
            except ImportError:
                return None
    return None if _is_proxy_class(type(resolved)) else resolved


def import_lazy_modules(name: str) -> None:
    """Import each module in the dotted ``name`` that a ``lazy import`` of the program has deferred."""
    segments = name.split(".")[:-1][:_MAX_MODULE_DEPTH]
    for module_name in itertools.accumulate(segments, "{}.{}".format):
        if module_name in vars(sys).get("lazy_modules", ()):
            importlib.import_module(module_name)


@cache_per_class
def _is_proxy_class(cls: type) -> bool:
    """Return whether inspecting an instance of ``cls`` runs its code, as for a library's import proxy."""
    methods = (inspect.getattr_static(cls, name, None) for name in ("__getattr__", "__getattribute__"))
    if issubclass(cls, type) or cls.__module__ == "typing" or not any(map(inspect.isfunction, methods)):
        return False
    return "torch.nn.modules.module.Module" not in get_mro_names(cls)


def get_main_module_name() -> str | None:
    """Return the name under which another program would import the running script."""
    main_module = sys.modules[MAIN_MODULE]
    if spec := getattr(main_module, "__spec__", None):
        return str(spec.name)
    return Path(file).stem if (file := getattr(main_module, "__file__", None)) else None


def get_mro_names(cls: type) -> list[str]:
    """Return the names of ``cls`` and its bases, which identify a library's class without importing it."""
    return [get_qualified_name(base) for base in cls.__mro__]
