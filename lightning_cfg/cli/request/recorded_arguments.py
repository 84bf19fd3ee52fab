"""Read the constructor arguments that a checkpoint records for its model, without importing anything."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.cli.request.signatures import Parameter, get_parameters

_MAX_VALUE_COUNT = 100_000
_MAX_DEPTH = 50
_SCALAR_TYPES = (type(None), bool, int, float, str)
_PATH_CLASSES = ("pathlib.Path", "pathlib._local.Path", "pathlib.PosixPath", "pathlib.PurePosixPath")


class Section(enum.Enum):
    """A part of a checkpoint that records arguments."""

    #: Has only the arguments that ``save_hyperparameters`` stored.
    HYPERPARAMETERS = enum.auto()
    #: Has every parameter that existed, except defaults of torch's layers. A value can be unknown.
    RECIPE = enum.auto()
    #: A LightningCLI's config. An argument that is absent had its default.
    CONFIG = enum.auto()


class RecordedValue(NamedTuple):
    """A value in one section, with ``class_path`` and ``init_args`` for each call."""

    section: Section
    value: Any


class Unrepresentable:
    """Replaces a recorded value that has no form in a config."""


class _PositionalCall(NamedTuple):
    """A call with one argument, which is how a recipe records an enum member."""

    class_path: str
    argument: Any


def read_recorded_models(record: RunRecord) -> list[RecordedValue]:
    """Return the model's class spec from each section that has one, the most exact section first."""
    models = []
    if isinstance(hyperparameters := record.contents.get("hyper_parameters"), dict):
        arguments = {name: _convert_stored_value(value) for name, value in hyperparameters.items()}
        models.append(RecordedValue(Section.HYPERPARAMETERS, {"class_path": "", "init_args": arguments}))
    if get_class_path(model := _convert_recipe_value(record.recipe.get("model"))):
        models.append(RecordedValue(Section.RECIPE, model))
    if "seed_everything" in record.config:  # Every LightningCLI records it. Other configs can mean anything.
        model = record.config.get("model") or {}
        is_spec = isinstance(model, str) or get_class_path(model)
        spec = model if is_spec else {"class_path": "", "init_args": model}
        models.append(RecordedValue(Section.CONFIG, spec))
    return models


def get_class_path(spec: Any) -> str | None:
    """Return the ``class_path`` of a mapping, or None if it has none."""
    class_path = spec.get("class_path") if isinstance(spec, dict) else None
    return class_path if isinstance(class_path, str) else None


def get_spec_arguments(spec: Any) -> dict[Any, Any]:
    """Return the ``init_args`` and ``dict_kwargs`` of a class spec. A bare class path has none."""
    parts = [spec.get("init_args"), spec.get("dict_kwargs")] if isinstance(spec, dict) else []
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def convert_typed_call(value: Any, parameter: Parameter) -> Any:
    """Convert a call of the enum or dataclass that ``parameter`` declares to a member name or to fields."""
    class_path = value.class_path if isinstance(value, _PositionalCall) else get_class_path(value)
    for cls in (parameter.annotation, *get_args(parameter.annotation)):
        if not (class_path and isinstance(cls, type) and class_path.endswith(f".{cls.__qualname__}")):
            continue
        if issubclass(cls, enum.Enum) and isinstance(value, _PositionalCall):
            return next((member.name for member in cls if member.value == value.argument), value)
        if dataclasses.is_dataclass(cls) and isinstance(value, dict):
            fields = get_parameters(cls)
            return {
                name: convert_typed_call(item, fields.get(name, Parameter()))
                for name, item in get_spec_arguments(value).items()
            }
    return value


def _convert_stored_value(root: Any) -> Any:
    """Return an unpickled value as plain data. Its size is limited, because a pickle can repeat objects."""
    value_count = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if type(value) in _SCALAR_TYPES:
            return value
        if value_count > _MAX_VALUE_COUNT or depth > _MAX_DEPTH:
            return Unrepresentable()
        if isinstance(value, Mapping):
            return {key: convert(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [convert(item, depth + 1) for item in value]
        return Unrepresentable()

    return convert(root, 0)


def _convert_recipe_value(value: Any) -> Any:
    """Convert a value in the YAML form of a graph to the form of a LightningCLI config."""
    if isinstance(value, list):
        return list(map(_convert_recipe_value, value))
    if not isinstance(value, dict):
        return value
    match value:
        case {"_dict_": dict(entries)}:
            return {key: _convert_recipe_value(item) for key, item in entries.items()}
        case {"_target_": "builtins.tuple", "_args_": [list(items)]}:
            return _convert_recipe_value(items)
        case {"_target_": "builtins.tuple"} if len(value) == 1:
            return []
        case {"_target_": str(name), "_args_": [str(path)]} if name in _PATH_CLASSES:
            return path
        case {"_target_": str(name), "_args_": [argument]} if len(value) == 2:
            return _PositionalCall(name, argument)
        case {"_target_": str(name), "_call_": False}:
            return name
    entries = {key: item for key, item in value.items() if key not in ("_target_", "_partial_")}
    if any(isinstance(key, str) and key[:1] == key[-1:] == "_" for key in entries):
        return Unrepresentable()
    entries = {key: _convert_recipe_value(item) for key, item in entries.items()}
    return {"class_path": value["_target_"], "init_args": entries} if "_target_" in value else entries
