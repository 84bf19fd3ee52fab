"""Read the config of the LightningCLI or Hydra job that created a Trainer, once per Trainer."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import yaml
from lightning.pytorch import Trainer

from lightning_cfg.config.run_config import RunConfig, to_run_config
from lightning_cfg.errors import emit_warning
from lightning_cfg.integration.call_stack import find_spawning_trainer
from lightning_cfg.integration.hydra import HydraJob, find_hydra_job
from lightning_cfg.integration.lightning_cli import find_parsed_arguments, get_declared_class
from lightning_cfg.integration.trainer_context import get_context


class CommandLine(NamedTuple):
    """What a LightningCLI parsed.

    Attributes:
        config: The resolved config, which repeats the run.
        arguments: The running subcommand's arguments as plain data, including defaults and link targets.
    """

    config: RunConfig
    arguments: dict[str, Any]


@dataclass
class _InvocationState:
    """The ``TrainerContext`` state: the command line or Hydra job, or None. ``is_read`` caches a None."""

    invocation: CommandLine | HydraJob | None = None
    is_read: bool = False


# The parent of spawned workers runs no hook before it pickles the Trainer, and cannot modify a Trainer that
# is partly pickled. So this table has the value between pickling and the first use in the worker.
_spawn_invocations: WeakKeyDictionary[Trainer, CommandLine | HydraJob | None] = WeakKeyDictionary()


def find_run_config(given: RunConfig, trainer: Trainer) -> RunConfig:
    """Return ``given`` unless it is empty, and otherwise the config of the Trainer's LightningCLI, if any."""
    invocation = None if given else _get_invocation(trainer)
    return to_run_config(invocation.config) if isinstance(invocation, CommandLine) else given


def find_recorded_config(given: RunConfig, trainer: Trainer) -> RunConfig:
    """Return the config to record: like ``find_run_config``, but also that of a Hydra job.

    A Hydra job's config does not configure callbacks, because its ``checkpoint`` key may mean anything.
    """
    invocation = None if given else _get_invocation(trainer)
    return to_run_config(invocation.config) if invocation else given


def get_job_overrides(trainer: Trainer) -> list[str] | None:
    """Return the overrides of the Trainer's Hydra job, or None outside a job."""
    invocation = _get_invocation(trainer)
    return list(invocation.overrides) if isinstance(invocation, HydraJob) else None


def get_cli_arguments(trainer: Trainer) -> dict[str, Any] | None:
    """Return a copy of ``CommandLine.arguments``, or None without a LightningCLI.

    ``model`` and ``data`` always have the form ``{"class_path": ..., "init_args": ...}``.
    """
    invocation = _get_invocation(trainer)
    return deepcopy(invocation.arguments) if isinstance(invocation, CommandLine) else None


def set_command_line(trainer: Trainer, command_line: CommandLine) -> None:
    """Store ``command_line`` in the Trainer's context."""
    state = get_context(trainer).get_state(_InvocationState)
    state.invocation, state.is_read = command_line, True


def get_spawn_state() -> dict[str, Any]:
    """Return the entries that carry the invocation to a spawned worker in a callback's pickled state."""
    trainer = find_spawning_trainer()
    if trainer is None:
        return {}
    try:
        if trainer not in _spawn_invocations:
            _spawn_invocations[trainer] = _read_invocation(trainer)
    except Exception as error:
        emit_warning(f"The config cannot be passed to spawned workers. Pass cfg to the callbacks: {error!r}")
        return {}
    return {"_spawn_state": _InvocationTransfer(trainer)}


def read_command_line(parser: Any, parsed: Any, config: RunConfig | None = None) -> CommandLine:
    """Convert parsed arguments to plain data. ``config`` defaults to those arguments."""
    arguments = dump_parsed_arguments(parser, parsed, skip_link_targets=False)
    for key in ("model", "data"):
        if declared := get_declared_class(parser, key):
            class_path = f"{declared.__module__}.{declared.__qualname__}"
            arguments[key] = {"class_path": class_path, "init_args": arguments.get(key) or {}}
        elif arguments.get(key):
            arguments[key].setdefault("init_args", {})
    if config is None:
        config = to_run_config(dump_parsed_arguments(parser, parsed, skip_link_targets=True))
    return CommandLine(config, arguments)


def dump_parsed_arguments(parser: Any, parsed: Any, *, skip_link_targets: bool) -> dict[str, Any]:
    """Return the namespace ``parsed`` as plain data, in the form of ``--print_config``."""
    # PyYAML writes this text, so PyYAML's dialect reads it back exactly.
    text = parser.dump(parsed, format="yaml", skip_unset=False, skip_link_targets=skip_link_targets)
    arguments: dict[str, Any] = yaml.load(text, yaml.CSafeLoader)
    return arguments


def _get_invocation(trainer: Trainer) -> CommandLine | HydraJob | None:
    state = get_context(trainer).get_state(_InvocationState)
    if not state.is_read:
        is_inherited = trainer in _spawn_invocations
        state.invocation = _spawn_invocations.pop(trainer) if is_inherited else _read_invocation(trainer)
        state.is_read = True
    return state.invocation


def _read_invocation(trainer: Trainer) -> CommandLine | HydraJob | None:
    parsed = find_parsed_arguments(trainer)
    return read_command_line(*parsed) if parsed else find_hydra_job()


class _InvocationTransfer(NamedTuple):
    """Unpickles as None, after it has registered the Trainer's invocation in the worker."""

    trainer: Trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return _register_invocation, (self.trainer, _spawn_invocations[self.trainer])


def _register_invocation(trainer: Trainer, invocation: CommandLine | HydraJob | None) -> None:
    _spawn_invocations[trainer] = invocation
