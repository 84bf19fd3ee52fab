"""The allowlisted callables that a file may call, each with the check that bounds the cost of a call.

A file may store a reference to any other allowlisted callable, but not call it.
"""

import enum
import functools
import inspect
import json
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lightning_cfg.graph.trust.budget import (
    MAX_BYTES,
    Budget,
    BudgetError,
    get_copied_children,
    get_printed_children,
    has_identity_hash,
)
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.stored_names import find_stored_name, get_qualified_name
from lightning_cfg.utils.plain_data import SCALAR_TYPES

#: Takes the budget and the arguments of a call. Charges the call's cost, or raises ``BudgetError``.
CostCheck = Callable[..., None]

_NUMBER_TYPES = (bool, int, float, type(None))
_SEQUENCE_TYPES = (list, tuple, range, set, frozenset, torch.Size)
# Costs, in plain values.
_LAYER_COST, _OMEGACONF_VALUE_COST = 100, 20
_FRACTION = re.compile(r"[-+]?\d+([./]\d+)?")
_CHARACTER = r"\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\N|."
_CHARACTER_RANGE = re.compile(rf"({_CHARACTER})-(?=({_CHARACTER}))", re.DOTALL)
_MAX_LOGGER_NAME_LENGTH = 500
_NORMALIZED_CHARACTER_COST = 20  # In bytes, including its offsets in the original text.


def check_exact_type(value: Any, *types: type) -> None:
    """Require one of ``types`` exactly, because a file can choose the methods of any other object."""
    if type(value) not in types:
        raise BudgetError(f"Expected an argument of type {types[0].__name__}, got {type(value).__name__}.")


def check_nothing(budget: Budget, /, *args: Any, **kwargs: Any) -> None:
    """Accept a call that only stores its arguments."""


def _check_namespace(budget: Budget, /, **attributes: Any) -> None:
    """Accept keyword arguments only, because a positional argument would be iterated."""


def _make_linear_check(*types: type) -> CostCheck:
    """Return the check for a call whose cost is linear in arguments of the given ``types``."""

    def check_call(budget: Budget, /, *args: Any, **kwargs: Any) -> None:
        for value in (*args, *kwargs.values()):
            check_exact_type(value, *types)
        budget.charge_deep((*args, *kwargs.values()))

    return check_call


def _check_sequence(budget: Budget, /, iterable: Any = (), maxlen: Any = None) -> None:
    check_exact_type(iterable, *_SEQUENCE_TYPES)
    if type(iterable) is range:
        budget.charge_deep([iterable])
    else:
        budget.charge_shallow(iterable)


def check_mapping(budget: Budget, source: Any = (), /, **entries: Any) -> None:
    """Charge for hashing the keys. The values are only stored."""
    check_exact_type(source, dict, list, tuple)
    budget.charge_shallow(source)
    if type(source) is not dict:
        for pair in source:
            check_exact_type(pair, list, tuple)
        source = [key for pair in source for key in pair[:1]]
    budget.charge_deep([key for key in source if type(key) is not str])


def _check_default_dict(budget: Budget, factory: Any = None, source: Any = (), /, **entries: Any) -> None:
    check_mapping(budget, source)


def _check_counter(budget: Budget, source: Any = (), /, **entries: Any) -> None:
    check_exact_type(source, dict, list, tuple)
    budget.charge_deep([source, *entries.values()])


def _check_wrapper(budget: Budget, function: Any, /, *args: Any, **kwargs: Any) -> None:
    """Charge for copying the attributes of a function and the arguments of a partial."""
    budget.charge_shallow(getattr(function, "__dict__", ()))
    if isinstance(function, functools.partial):
        budget.charge_values(len(function.args) + len(function.keywords))


def _check_fiddle_config(budget: Budget, function: Any, /, *args: Any, **kwargs: Any) -> None:
    """Charge for reading the signature, and for the history of each argument."""
    budget.charge_values(_LAYER_COST * (1 + len(args) + len(kwargs)))
    _check_wrapper(budget, function)


def _check_fraction(budget: Budget, /, numerator: Any = 0, denominator: Any = None) -> None:
    _make_linear_check(*SCALAR_TYPES)(budget, numerator, denominator)
    if type(numerator) is str and not _FRACTION.fullmatch(numerator):
        raise BudgetError(f"Expected text such as '1/3' or '0.5', got {numerator!r:.40}.")


def _check_pattern(budget: Budget, /, pattern: Any, flags: Any = 0) -> None:
    def get_code_point(character: str) -> int:
        is_named = character == "\\N"
        return (
            0xFFFF if is_named else min(0xFFFF, int(character[2:], 16) if character[1:] else ord(character))
        )

    check_exact_type(pattern, str, bytes)
    check_exact_type(flags, int, re.RegexFlag)
    budget.charge_values(len(pattern))
    if type(pattern) is str:  # Compilation visits every character of a range.
        ranges = _CHARACTER_RANGE.findall(pattern)
        budget.charge_values(
            sum(max(0, get_code_point(last) - get_code_point(first)) for first, last in ranges) // 8
        )


def _check_logger(budget: Budget, /, name: Any = "") -> None:
    check_exact_type(name, str)
    if len(name) > _MAX_LOGGER_NAME_LENGTH:  # `logging` stores every dotted prefix.
        raise BudgetError(
            f"Expected a name of at most {_MAX_LOGGER_NAME_LENGTH} characters, got {len(name):,}."
        )


def _check_dtype(budget: Budget, /, dtype: Any) -> None:
    parts = budget.charge_deep([dtype])
    _reject_callables(budget, parts)
    budget.charge_values(sum(len(part) for part in parts if type(part) is str))


def _check_array(budget: Budget, /, object: Any, dtype: Any = None) -> None:
    parts = budget.charge_deep([object])
    for part in parts:
        check_exact_type(part, float, list, tuple, *SCALAR_TYPES)
    _check_dtype(budget, dtype)
    # Every element is as wide as the widest.
    longest = max((len(part) for part in parts if type(part) is str), default=0)
    budget.charge_allocation(
        _count_elements(object) * max(sys.modules["numpy"].dtype(dtype).itemsize, 4 * longest)
    )


def _count_elements(nested: Any) -> int:
    return sum(map(_count_elements, nested)) if type(nested) in (list, tuple) else 1


def _check_array_item(budget: Budget, /, array: Any) -> None:
    check_exact_type(array, sys.modules["numpy"].ndarray)
    budget.charge_values(array.itemsize >> 6)


def _check_object_array(budget: Budget, /, items: Any, shape: Any) -> None:
    check_exact_type(items, list)
    budget.charge_shallow(items)
    _make_linear_check(list)(budget, shape)


def _check_tokenizer(budget: Budget, /, definition: Any) -> None:
    _make_linear_check(str)(budget, definition)
    # Parsing normalizes the added tokens, whose length is exponential in the number of normalizer steps.
    content = json.loads(definition)
    added = [token["content"] for token in content.get("added_tokens") or () if token.get("normalized")]
    factors = sorted(_list_growth_factors(content.get("normalizer") or {}))
    budget.charge_allocation(_NORMALIZED_CHARACTER_COST * sum(map(len, added)) * math.prod(factors[:-1]))


def _list_growth_factors(step: dict[str, Any]) -> list[int]:
    """Return the factor by which each step of a normalizer can lengthen a text."""
    if "normalizers" in step:
        return [factor for inner in step["normalizers"] for factor in _list_growth_factors(inner)]
    replacement_length = len(step.get("content") or step.get("precompiled_charsmap") or "")
    if replaced := step.get("pattern", {}).get("String"):
        return [max(1, math.ceil(replacement_length / len(replaced)))]
    return [1 + replacement_length + (step.get("type") == "ByteLevel")]


def _check_omegaconf(budget: Budget, /, content: Any, struct: bool = False, readonly: bool = False) -> None:
    budget.charge_deep([content], _get_container_children, _OMEGACONF_VALUE_COST)


def _get_container_children(value: Any) -> Any:
    return get_printed_children(value) if isinstance(value, dict | list | tuple) else ()


def _check_lookup(budget: Budget, /, value: Any = None, config_dict: Any = None) -> None:
    """Charge for a call that looks up or validates a value, and may print it."""
    _reject_callables(budget, budget.charge_deep([value, config_dict]))


def _check_torch_class(cls: type, budget: Budget, /, *args: Any, **kwargs: Any) -> None:
    """Charge for the arguments of a torch constructor. ``TensorMeter`` charges for its tensors."""
    arguments = inspect.signature(cls).bind_partial(*args, **kwargs).arguments
    arguments.pop("activation", None)  # It is stored, not called.
    budget.charge_values(_LAYER_COST)
    values = [item for value in arguments.values() for item in (value if type(value) is tuple else [value])]
    parts = budget.charge_deep(values)
    # A constructor that multiplies two arguments would also repeat a string or list.
    largest = max((abs(part) for part in parts if isinstance(part, int)), default=0)
    longest = max((len(part) for part in parts if isinstance(part, str | bytes | list | tuple)), default=1)
    if largest * longest > MAX_BYTES:
        raise BudgetError("An integer argument is too large.")
    if cls in (nn.TransformerEncoder, nn.TransformerDecoder, torch.optim.swa_utils.AveragedModel):
        copy_count = arguments.get("num_layers", 1)
        check_exact_type(copy_count, int)
        budget.charge_values(_LAYER_COST * max(copy_count, 0))
        parts = budget.charge_deep(values, get_copied_children, max(copy_count, 0))
    _reject_callables(budget, parts)


def _reject_callables(budget: Budget, parts: Iterable[Any]) -> None:
    """Reject objects and callables that the file created, since the callee could be made to call them."""
    for part in filter(budget.is_call_result, parts):
        is_object = has_identity_hash(part) or type(part) in weakref.ProxyTypes
        if (is_object or callable(part)) and not isinstance(part, nn.Module):
            raise BudgetError(f"The call could run the {type(part).__name__} among its arguments.")


def _check_buffer_array(budget: Budget, /, buffer: Any, dtype: Any, shape: Any, order: Any) -> None:
    """The array shares the memory of ``buffer``."""
    check_exact_type(buffer, torch.Tensor)
    _check_dtype(budget, dtype)
    _make_linear_check(list, str)(budget, shape, order)


def _check_tuple_class(budget: Budget, name: Any, members: Any, defaults: Any = (), /) -> None:
    """Charge for compiling a constructor with one parameter per field, or for merging the bases."""
    check_exact_type(name, str)
    check_exact_type(members, tuple)
    check_exact_type(defaults, tuple)
    budget.charge_values(_LAYER_COST * (1 + len(members) ** 2 // 10 + len(members)))
    budget.charge_deep([name, members])


def _check_new(budget: Budget, cls: Any, /, *args: Any) -> None:
    if not isinstance(cls, type):
        check_exact_type(cls, type)
    if check := get_cost_check(cls):
        check(budget, *args)
    elif issubclass(cls, tuple) and not hasattr(cls, "_fields"):
        _check_sequence(budget, *args)
    elif allowlist.is_allowlisted(cls):
        raise BudgetError(f"The cost of creating a {get_qualified_name(cls)} is not known.")


def _assign_check(check: CostCheck, **members: str) -> dict[str, CostCheck]:
    return dict.fromkeys(allowlist.make_dotted_names(**members), check)


COST_CHECKS: dict[str, CostCheck] = {
    **_assign_check(check_nothing, builtins="slice", lightning_cfg__make="bind read_only subscript weak"),
    **_assign_check(_check_namespace, argparse="Namespace", types="SimpleNamespace"),
    **_assign_check(_check_fiddle_config, fiddle___src__config="Config", fiddle___src__partial="Partial"),
    **_assign_check(_check_wrapper, lightning_cfg__make="partial without_gradients"),
    **_assign_check(
        _make_linear_check(*_NUMBER_TYPES),
        _operator="add floordiv mod mul neg sub truediv",
        builtins="abs range",
        datetime="timedelta",
        math="ceil cos exp floor log sin sqrt tanh",
        torch__optim__swa_utils="get_ema_avg_fn get_ema_multi_avg_fn get_swa_avg_fn get_swa_multi_avg_fn",
    ),
    **_assign_check(
        _make_linear_check(str, *_NUMBER_TYPES),
        builtins="bool complex float int str",
        datetime="date.fromisoformat datetime.fromisoformat time.fromisoformat",
        decimal="Decimal",
        lightning_cfg__make="constant from_base64 kernel_function omitted_value",
        pathlib="Path PurePosixPath PureWindowsPath",
        tokenizers="AddedToken",
        torch="device",
    ),
    **_assign_check(
        _make_linear_check(bytes), builtins="bytearray bytes", lightning_cfg__make="array_from_npy"
    ),
    **_assign_check(_make_linear_check(*_SEQUENCE_TYPES), builtins="frozenset set", torch="Size"),
    **_assign_check(_check_sequence, builtins="list tuple", collections="deque"),
    **_assign_check(check_mapping, builtins="dict frozendict", collections="OrderedDict"),
    "collections.Counter": _check_counter,
    "collections.defaultdict": _check_default_dict,
    "fractions.Fraction": _check_fraction,
    "lightning_cfg.make.array_from_buffer": _check_buffer_array,
    "lightning_cfg.make.named_tuple_class": _check_tuple_class,
    "lightning_cfg.make.tuple_subclass": _check_tuple_class,
    "lightning_cfg.make.array_item": _check_array_item,
    "lightning_cfg.make.generator": _make_linear_check(bytes, str),
    "lightning_cfg.make.new": _check_new,
    "lightning_cfg.make.object_array": _check_object_array,
    "lightning_cfg.make.omegaconf": _check_omegaconf,
    "lightning_cfg.make.tokenizer": _check_tokenizer,
    "logging.getLogger": _check_logger,
    "numpy.array": _check_array,
    "numpy.dtype": _check_dtype,
    "re.compile": _check_pattern,
    "transformers.generation.configuration_utils.GenerationConfig.from_dict": _check_lookup,
}


def get_cost_check(target: Any) -> CostCheck | None:
    """Return the check for calling an enum or an allowlisted callable, or None if it has none."""
    if isinstance(target, type) and issubclass(target, enum.Enum):
        return _check_lookup
    if allowlist.is_torch_class(target):
        return functools.partial(_check_torch_class, target)
    if allowlist.is_numpy_scalar(target):
        accepts_size = issubclass(target, bytes | sys.modules["numpy"].void)
        return None if accepts_size else _make_linear_check(*SCALAR_TYPES)
    return COST_CHECKS.get(find_stored_name(target) or "") if get_qualified_name(target) else None
