"""Determine from bytecode which attributes a model's inference code reads.

The analysis compares names only, across all classes of the model. A name that two classes use therefore
counts for both, which stores more and never less.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from lightning_cfg.reflection.bytecode import Operation, get_operations, iter_nested_code, unwrap_function

# `load` promises equal results from these methods. What `on_save_checkpoint` reads is saved anyway.
_INFERENCE_HOOK = re.compile(
    r"forward|__call__|(predict|validation|test)_step|on_predict_\w+|on_(validation|test)_(\w+_)?start"
    r"|on_save_checkpoint|\w+_batch_(transfer|to_device)"
)
_TRAINING_HOOK = re.compile(
    r"__init__|on_(fit|train|validation|test|before|after|load)_\w+|training_step|configure_\w+|backward"
    r"|optimizer_\w+|lr_scheduler_step|teardown"
)
_DATA_HOOK = re.compile(r"setup|prepare_data|\w+_dataloader")
_STEP_HOOK = re.compile(r"forward|\w+_step|on_\w+_batch_\w+|on_\w+_backward")
_FRAMEWORK_PACKAGES = frozenset({"builtins", "lightning", "pytorch_lightning", "torch", "torchmetrics"})
_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "update"})
_MAX_OPERAND_LENGTH = 64


class AttributeUsage:
    """Classifies the methods of a model by when they run.

    Args:
        classes: The classes of the model's modules and of the objects that they hold.
        functions: The functions that the model holds in attributes.
    """

    def __init__(self, classes: Iterable[type], functions: Iterable[FunctionType]) -> None:
        self._code_by_name: dict[str, set[CodeType]] = {}
        for function in functions:
            self._add_function("forward", function)
        bases = {base for cls in classes for base in cls.__mro__ if not _is_framework_code(base)}
        for base in bases:
            for name, member in vars(base).items():
                if method := _get_member_function(member):
                    self._add_function(name, method)

        names = self._code_by_name.keys()
        self._forward = self._find_reachable(filter(_INFERENCE_HOOK.fullmatch, names))
        self._steps = self._find_reachable(filter(_STEP_HOOK.fullmatch, names))
        hooks = set(filter(_TRAINING_HOOK.fullmatch, names))
        # A user can call any public method. A private one counts only if more than the hooks use it.
        helpers = {name for name in self._find_reachable(hooks - {"__init__"}) if name.startswith("_")}
        data_methods = self._find_reachable(filter(_DATA_HOOK.fullmatch, names))
        self._inference = self._forward | self._find_reachable(names - hooks - helpers - data_methods)

    def is_read(self, name: str) -> bool:
        """Return whether any method reads ``name``."""
        return any(_reads_attribute(code, name) for code in self._iter_code(self._code_by_name))

    def is_appended_to(self, name: str) -> bool:
        """Return whether any method adds items to the container ``name``."""
        all_code = self._iter_code(self._code_by_name)
        return any(_find_uses(code, name) & (_MUTATORS - {"clear"}) for code in all_code)

    def is_extended(self, name: str) -> bool:
        """Return whether any method calls ``extend`` on the container ``name``."""
        return any("extend" in _find_uses(code, name) for code in self._iter_code(self._code_by_name))

    def is_read_by_forward(self, name: str) -> bool:
        """Return whether ``forward``, an evaluation step or a function that they call reads ``name``."""
        return any(_reads_attribute(code, name) for code in self._iter_code(self._forward))

    def is_read_by_inference(self, name: str) -> bool:
        """Return whether any code but the training hooks and their private helpers reads ``name``."""
        return any(_reads_attribute(code, name) for code in self._iter_code(self._inference))

    def is_set_between_steps(self, name: str) -> bool:
        """Return whether a method other than the constructor uses ``name``, but none that runs per batch."""
        users = {
            key
            for key, code_objects in self._code_by_name.items()
            if any(name in code.co_names for code in code_objects)
        }
        return bool(users - {"__init__"}) and users.isdisjoint(self._steps)

    def _add_function(self, name: str, function: FunctionType) -> None:
        """Add ``function``, and the global functions of its own package that it refers to."""
        code_objects = self._code_by_name.setdefault(name, set())
        if function.__code__ in code_objects:
            return
        nested_code = list(iter_nested_code(function.__code__))
        code_objects.update([function.__code__, *nested_code])
        for global_name in {name for code in (function.__code__, *nested_code) for name in code.co_names}:
            target = function.__globals__.get(global_name)
            if type(target) is FunctionType and _get_package(target) == _get_package(function):
                self._add_function(global_name, target)
        if name == "__init__":  # The model may call a function that its constructor defines.
            self._code_by_name.setdefault("<locals>", set()).update(nested_code)

    def _find_reachable(self, root_names: Iterable[str]) -> set[str]:
        reachable = set(root_names)
        pending = list(reachable)
        while pending:
            for code in self._code_by_name[pending.pop()]:
                callees = (self._code_by_name.keys() & code.co_names) - reachable - {"__init__"}
                reachable |= callees
                pending += callees
        return reachable

    def _iter_code(self, names: Collection[str]) -> Iterator[CodeType]:
        return (code for name in names for code in self._code_by_name[name])


def _get_package(target: Any) -> str:
    return (target.__module__ or "").partition(".")[0]


def _is_framework_code(cls: type) -> bool:
    return _get_package(cls) in _FRAMEWORK_PACKAGES and ".demos." not in cls.__module__


def _get_member_function(member: Any) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    return unwrap_function(member) if isinstance(member, FunctionType | staticmethod | classmethod) else None


@functools.lru_cache(maxsize=1 << 16)
def _reads_attribute(code: CodeType, name: str) -> bool:
    """Return whether the result of ``code`` can depend on the value of an attribute called ``name``."""
    if not {"getattr", "hasattr", "vars", "__dict__"}.isdisjoint(code.co_names):
        # A constant may be a part of a computed name, as in `getattr(self, f"{stage}_centers")`.
        constants = [value for value in code.co_consts if type(value) is str and value.strip("_")]
        if any(name == text or ("_" in (text[0], text[-1]) and text in name) for text in constants):
            return True
    if name not in code.co_names:
        return False
    uses = _find_uses(code, name)
    # A function that clears a container consumes it, and one that appends may limit its length.
    if code.co_name != "forward" and ("clear" in uses or (uses & _MUTATORS and "read" not in uses)):
        return False
    return not uses <= _MUTATORS


def _find_uses(code: CodeType, name: str) -> set[str]:
    operations = get_operations(code) if name in code.co_names else ()
    return {
        _classify_use(operations, index)
        for index, operation in enumerate(operations)
        if operation.name == "LOAD_ATTR" and operation.argument == name
    }


def _classify_use(operations: tuple[Operation, ...], index: int) -> str:
    """Return ``"read"``, ``"len"`` or the name of the mutator, for the attribute loaded at ``index``."""
    start = _get_start(operations[index])
    if index >= 2 and operations[index - 2].argument == "len" and operations[index + 1].name == "CALL":
        return "len"
    # Each operation that extends the expression `self.name` starts at the same source position.
    for operation in operations[index + 1 : index + _MAX_OPERAND_LENGTH]:
        symbol = operation.instruction.argrepr
        if _get_start(operation) != start or operation.name in ("CALL", "COPY") or symbol == "[]":
            continue
        if operation.name in ("STORE_SUBSCR", "DELETE_SUBSCR") or symbol == "+=":
            return "update"
        if operation.argument != "setdefault":
            is_mutator = operation.name == "LOAD_ATTR" and operation.argument in _MUTATORS
            return operation.argument if is_mutator else "read"
    return "read"


def _get_start(operation: Operation) -> tuple[Any, ...]:
    positions: Any = operation.instruction.positions
    return positions.lineno, positions.col_offset
