"""Complete the model arguments of an evaluation from its checkpoint, which never causes an import."""

import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint, find_last_checkpoint
from lightning_cfg.checkpoint.reader.checkpoint_file import is_checkpoint
from lightning_cfg.checkpoint.record import open_run_record
from lightning_cfg.cli.request.parsing import is_reparsed
from lightning_cfg.cli.request.recorded_arguments import (
    RecordedValue,
    Section,
    convert_typed_call,
    get_class_path,
    get_spec_arguments,
    read_recorded_models,
)
from lightning_cfg.cli.request.signatures import Parameter, get_parameters
from lightning_cfg.config.accessors import cfg_get
from lightning_cfg.config.pools import checkpoint_dir
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import ConfigError, emit_warning
from lightning_cfg.graph.redaction.redactor import REDACTED
from lightning_cfg.integration.lightning_cli import get_argument_links, get_declared_class
from lightning_cfg.utils.key_paths import KeyPath, format_path
from lightning_cfg.utils.plain_data import SCALAR_TYPES, to_plain_data

_CHECKPOINT_FINDERS = {"last": find_last_checkpoint, "best": find_best_checkpoint}


def find_evaluated_checkpoint(config: Mapping[str, Any]) -> str | None:
    """Return the checkpoint that ``ckpt_path`` names, or None. The Trainer reports a missing one."""
    path = config.get("ckpt_path")
    if not isinstance(path, str):
        return None
    if path in _CHECKPOINT_FINDERS:
        if cfg_get(config, "checkpoint", "if_exists") == "version":
            return None  # The version depends on the built model.
        directory = checkpoint_dir(config)
        path = directory and _CHECKPOINT_FINDERS[path](directory)
    return path if path and is_checkpoint(path) else None


class ArgumentCompletion:
    """The recorded values of the model arguments that the files and flags leave unset.

    Args:
        config: The resolved files and flags.
        parser: The subcommand's parser.
        checkpoint_path: The checkpoint to evaluate.

    Raises:
        ConfigError: If an unset argument may have had another value than its default, and the checkpoint
            has no value for it that is plain data.
    """

    def __init__(self, config: RunConfig, parser: Any, checkpoint_path: str) -> None:
        self._config = config
        self._is_applied = False
        self.checkpoint_path = checkpoint_path
        self._declared_class = get_declared_class(parser, "model")
        self._links = {
            _format_short_path(link.target.split(".")): link for link in get_argument_links(parser)
        }
        self._origins = {_format_short_path(path.split(".")): at for path, at in config.origins.items()}
        self._recorded_values: dict[KeyPath, Any] = {}
        self._unavailable: list[str] = []
        self._conflicts: list[str] = []

        with open_run_record(checkpoint_path) as (_, record):
            recorded = read_recorded_models(record)
        self._model = config.values.get("model")
        if self._declared_class:
            spec = {"class_path": self._declared_class, "init_args": self._model or {}}
            self._model = self._complete_spec(spec, recorded, ("model",))["init_args"]
        elif isinstance(self._model, str) or get_class_path(self._model):
            self._model = self._complete_spec(self._model, recorded, ("model",))
        self._report_problems()

    def complete_config(self) -> RunConfig:
        """Return the config with the recorded values added."""
        self._is_applied = True
        model = {"model": self._model} if self._model else {}
        return RunConfig(self._config.values | model, self._config.origins)

    def check_effective_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Raise ``ConfigError`` if an unset argument in the parsed ``arguments`` is not as recorded."""
        for path, value in self._recorded_values.items():
            name = _format_short_path(path)
            link = self._links.get(name)
            if (link or not self._is_applied) and not _is_equal(cfg_get(arguments, *path), value):
                remedy = f"--{link.sources[0]}" if link else f"--ckpt_path {self.checkpoint_path}"
                raise ConfigError(
                    f"{name} would be {cfg_get(arguments, *path)!r:.80}, but {self.checkpoint_path} was "
                    f"trained with {value!r:.80}. Pass {remedy}."
                )

    def _complete_spec(self, spec: Any, recorded: list[RecordedValue], path: KeyPath) -> Any:
        spec = {"class_path": spec} if isinstance(spec, str) else spec
        if not isinstance(spec.get("init_args", {}), dict):
            return spec  # jsonargparse reports it.
        given, arguments = get_spec_arguments(spec), dict(spec.get("init_args", {}))
        recorded_arguments = [(section, get_spec_arguments(value)) for section, value in recorded]
        for name, parameter in get_parameters(spec["class_path"]).items():
            argument_path = (*path, "init_args", name)
            candidates = [
                RecordedValue(section, convert_typed_call(values[name], parameter))
                for section, values in recorded_arguments
                if name in values
            ]
            usable = [value for _, value in candidates if _is_usable(value, parameter)]
            if name in arguments:
                self._compare_with_file(arguments[name], usable, argument_path)
                if parameter.is_dataclass and usable:
                    arguments[name] = _merge_fields(usable[0], arguments[name])
                else:
                    arguments[name] = self._complete_value(
                        arguments[name], candidates, argument_path, parameter
                    )
            elif link := self._links.get(_format_short_path(argument_path)):
                if usable and link.apply_on == "parse" and not any(map(self._is_given, link.sources)):
                    self._recorded_values[argument_path] = usable[0]
            elif name in given or f"{name}+" in given:
                continue
            elif usable:
                arguments[name] = self._recorded_values[argument_path] = usable[0]
            elif not _had_default(parameter, candidates, {section for section, _ in recorded}):
                self._unavailable.append(_format_short_path(argument_path))
        return {**spec, "init_args": arguments}

    def _complete_value(
        self, given: Any, recorded: list[RecordedValue], path: KeyPath, parameter: Parameter
    ) -> Any:
        """Complete each class spec in ``given`` that names the recorded class."""
        class_path = given if isinstance(given, str) and not parameter.is_data else get_class_path(given)
        if class_path:
            recorded = [item for item in recorded if _is_name_of_class(item.value, class_path)]
            is_recorded_call = any(get_class_path(item.value) for item in recorded)
            return self._complete_spec(given, recorded, path) if is_recorded_call else given
        if type(given) not in (dict, list):
            return given
        completed = given.copy()
        for key in given if type(given) is dict else range(len(given)):
            children = [RecordedValue(section, cfg_get(value, key)) for section, value in recorded]
            completed[key] = self._complete_value(given[key], children, (*path, key), parameter)
        return completed

    def _compare_with_file(self, given: Any, recorded: list[Any], path: KeyPath) -> None:
        """Note a scalar from a file that differs from the checkpoint's. A flag is a deliberate change."""
        name = _format_short_path(path)
        origin = self._origins.get(name)
        comparable = [
            value
            for value in recorded
            if type(value) in SCALAR_TYPES and isinstance(value, str) == isinstance(given, str)
        ]
        if origin and origin.line and comparable and not any(_is_equal(given, value) for value in comparable):
            self._conflicts.append(f"{name} is {given!r:.80} ({origin}), but was {comparable[0]!r:.80}")

    def _is_given(self, key: str) -> bool:
        name = _format_short_path(key.split("."))
        return any(path == name or path.startswith(f"{name}.") for path in self._origins)

    def _report_problems(self) -> None:
        if self._unavailable:
            raise ConfigError(
                f"Cannot determine {', '.join(self._unavailable)} from {self.checkpoint_path}: the value "
                "is not recorded, is a secret, or names code, which a checkpoint cannot import. Pass "
                f"{', '.join(f'--{name}' for name in self._unavailable)}, or --config with the run's "
                "snapshots/<n>/resolved.yaml or config.yaml."
            )
        if self._conflicts:
            emit_warning(
                f"The config differs from the one that {self.checkpoint_path} was trained with: "
                f"{'; '.join(self._conflicts)}. To evaluate the trained model, pass --config with the run's "
                "snapshots/<n>/resolved.yaml. To confirm a change, pass it as a flag."
            )


def _format_short_path(path: KeyPath | list[str]) -> str:
    """Return ``path`` as in a flag, without ``init_args``."""
    return format_path(key for key in path if key != "init_args")


def _is_usable(value: Any, parameter: Parameter) -> bool:
    """Return whether ``value`` reaches the constructor unchanged, without jsonargparse importing anything."""
    if isinstance(value, str):
        if REDACTED in value:
            return False
        is_declared_string = parameter.is_string and parameter.annotation is not Parameter().annotation
        return is_declared_string or (parameter.is_data and not is_reparsed(value))
    if isinstance(value, dict):
        has_plain_keys = all(type(key) in SCALAR_TYPES and "class_path" not in str(key) for key in value)
        items = value.values()
        accepts_mapping = parameter.is_data or parameter.is_dataclass
        return accepts_mapping and has_plain_keys and all(_is_usable(item, parameter) for item in items)
    if isinstance(value, list):
        return all(_is_usable(item, parameter) for item in value)
    return type(value) in SCALAR_TYPES


def _had_default(parameter: Parameter, candidates: list[RecordedValue], sections: set[Section]) -> bool:
    """Return whether the ``sections`` of a checkpoint show that the run used the parameter's default."""
    if Section.CONFIG in sections and all(section is not Section.CONFIG for section, _ in candidates):
        return True
    if not candidates:
        return Section.RECIPE in sections
    default = to_plain_data(parameter.default, lambda value: value)
    return any(
        _is_equal(value, default) or (isinstance(value, str) and _is_name_of_object(value, parameter.default))
        for _, value in candidates
    )


def _is_name_of_object(name: str, target: object) -> bool:
    """Return whether the dotted ``name`` is ``target``, looking only in modules that are already imported."""
    first, *rest = name.split(".")
    found = reduce(lambda owner, key: getattr(owner, "__dict__", {}).get(key), rest, sys.modules.get(first))
    return found is not None and found is target


def _is_name_of_class(recorded: Any, class_path: str) -> bool:
    """Compare only the class names, because a class can have several import paths."""
    recorded_path = recorded if isinstance(recorded, str) else get_class_path(recorded) or ""
    return recorded_path.rpartition(".")[2] == class_path.rpartition(".")[2]


def _merge_fields(recorded: Any, given: Any) -> Any:
    if not (isinstance(recorded, dict) and isinstance(given, dict)) or get_class_path(given):
        return given
    return recorded | {key: _merge_fields(recorded.get(key), value) for key, value in given.items()}


def _is_equal(first: Any, second: Any) -> bool:
    """Compare plain data, with ``1`` equal to ``1.0`` and NaN equal to itself."""
    are_plain = all(type(value) in (*SCALAR_TYPES, list, dict) for value in (first, second))
    return are_plain and (first == second or repr(first) == repr(second))
