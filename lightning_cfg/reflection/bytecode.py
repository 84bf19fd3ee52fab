"""Read from bytecode which attributes a constructor assigns, and which arguments it stores."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_REGISTRATION_METHODS = ("add_module", "register_buffer", "register_module", "register_parameter")
_IGNORED_OPNAMES = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})


class Operation(NamedTuple):
    """An instruction. Each access to a local or closure variable is one ``load`` or ``assign``."""

    name: str
    argument: Any
    instruction: dis.Instruction


@functools.lru_cache(maxsize=4096)
def get_operations(code: CodeType) -> tuple[Operation, ...]:
    """Return the operations of ``code``, with fused instructions split and padding removed."""
    operations = []
    for instruction in dis.get_instructions(code):
        if accesses := re.findall(r"(LOAD|STORE)_(?:FAST|DEREF)", instruction.opname):
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for access, name in zip(accesses, names, strict=True):
                operations.append(Operation("load" if access == "LOAD" else "assign", name, instruction))
        elif instruction.opname not in _IGNORED_OPNAMES or instruction.is_jump_target:
            operations.append(Operation(instruction.opname, instruction.argval, instruction))
    return tuple(operations)


def unwrap_function(target: Any) -> FunctionType | None:
    """Return the Python function behind a method or decorator, or None if there is none."""
    function = inspect.unwrap(getattr(target, "__func__", target))
    return function if isinstance(function, FunctionType) else None


def iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Iterate over the code objects that are defined inside ``code``, at any depth, in pre-order."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from iter_nested_code(constant)


def find_init_attributes(cls: type) -> list[str]:
    """Return the attributes that the constructors of ``cls`` and its bases can set on ``self``."""
    return sorted({name for base in cls.__mro__ for name in find_own_init_attributes(base)})


def find_own_init_attributes(cls: type) -> tuple[str, ...]:
    """Return the attributes that the constructor defined in ``cls`` itself can set on ``self``."""
    function = unwrap_function(vars(cls).get("__init__"))
    return _find_assigned_attributes(function.__code__) if function else ()


def find_stored_arguments(cls: type) -> dict[str, str]:
    """Map each constructor parameter of ``cls`` that is stored unchanged to the attribute that holds it."""
    function = unwrap_function(cls.__init__)  # type: ignore[misc]
    if function is None:
        return {}
    code = function.__code__
    operations = get_operations(code)
    parameters = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    parameters -= {operation.argument for operation in operations if operation.name == "assign"}
    attribute_by_parameter = {}
    stack: list[str] = []  # The variables on top of the interpreter's stack.
    for name, argument, instruction in operations:
        if instruction.is_jump_target:  # The preceding operations are only one branch of a conditional.
            stack = []
        if name == "load":
            stack.append(argument)
        elif name == "SWAP" and len(stack) >= argument:
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name == "STORE_ATTR" and len(stack) >= 2:
            *stack, value, owner = stack
            is_assigned_once = _find_assigned_attributes(code).count(argument) == 1
            if owner == code.co_varnames[0] and value in parameters and is_assigned_once:
                attribute_by_parameter[value] = argument
        else:
            stack = []
    return attribute_by_parameter


@functools.lru_cache(maxsize=4096)
def _find_assigned_attributes(code: CodeType) -> tuple[str, ...]:
    names = []
    for previous, (name, argument, _) in itertools.pairwise(get_operations(code)):
        follows_self = previous.name == "load" and (previous.argument,) == code.co_varnames[:1]
        is_registered = type(argument) is str and previous.argument in _REGISTRATION_METHODS
        if (name == "STORE_ATTR" and follows_self) or (name == "LOAD_CONST" and is_registered):
            names.append(argument)
    return tuple(names)
