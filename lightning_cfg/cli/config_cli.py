"""A LightningCLI that reads this package's config files."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, override

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from lightning_cfg.callbacks.defaults import default_callbacks
from lightning_cfg.callbacks.freeze import Freeze
from lightning_cfg.callbacks.hardware import Hardware
from lightning_cfg.callbacks.resume_guard import ResumeGuard
from lightning_cfg.checkpoint.directory.listing import canonicalize_path
from lightning_cfg.cli.request.checkpoint_arguments import ArgumentCompletion, find_evaluated_checkpoint
from lightning_cfg.cli.request.parsing import parse_request, register_parser_mode
from lightning_cfg.cli.request.reading import read_request
from lightning_cfg.config.conversion import convert_namespaces
from lightning_cfg.config.nodes import Origin
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import ConfigError, LightningCfgError
from lightning_cfg.hardware.selection import pick_hardware
from lightning_cfg.integration import checkpoint_loading
from lightning_cfg.integration.cli_base import BaseCLI
from lightning_cfg.integration.command_line import get_cli_arguments, read_command_line, set_command_line
from lightning_cfg.integration.lightning_cli import (
    allow_deferred_annotations,
    get_parsed_arguments,
    get_subcommand_parser,
    get_subcommand_parsers,
)
from lightning_cfg.utils.terminal import make_text

_EPILOG = (
    "A config may use extends and ${placeholders}. Each of its keys is also a flag, such as --language de or "
    "--checkpoint.dir runs/new. Flags apply after every file and before placeholders resolve."
)
_EVALUATION_SUBCOMMANDS = ("validate", "test", "predict")
_SECTION_CALLBACKS = {"freeze": Freeze, "hardware": Hardware, "resume": ResumeGuard}


class ConfigCLI(BaseCLI):
    """A ``LightningCLI`` whose configs can use ``extends``, placeholders and their own top-level keys.

    It adds ``default_callbacks`` and selects the hardware. ``validate``, ``test`` and ``predict`` take the
    model arguments that files and flags leave unset from the checkpoint.

    Args:
        model_class: As in ``LightningCLI``.
        datamodule_class: As in ``LightningCLI``.
        save_config_callback: None by default, because ``Snapshot`` records the config without its secrets.
        save_config_kwargs: As in ``LightningCLI``, except that ``overwrite`` defaults to true.
        *args: The other arguments of ``LightningCLI``.
        **kwargs: The other arguments of ``LightningCLI``.

    Attributes:
        run_config: The resolved files and flags as ``values``, and each value's origin as ``origins``.

    Raises:
        SystemExit: With status 2 and one message, if a file or flag is invalid.
        ConfigError: Instead, under ``parser_kwargs={"exit_on_error": False}``.

    Example:
        >>> ConfigCLI(Model, args=["fit", "--config", "train.yaml", "--model.lr", "1e-3"])
    """

    run_config: RunConfig

    def __init__(
        self,
        model_class: Callable[..., LightningModule] | None = None,
        datamodule_class: Callable[..., LightningDataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = None,
        save_config_kwargs: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        save_config_kwargs = {"overwrite": True, **(save_config_kwargs or {})}
        self._forwarded_keys: list[str] = []
        self._completion: ArgumentCompletion | None = None
        with allow_deferred_annotations():
            super().__init__(
                model_class, datamodule_class, save_config_callback, save_config_kwargs, *args, **kwargs
            )

    @override
    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(**{"parser_mode": register_parser_mode(), "epilog": _EPILOG, **kwargs})

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        given = sys.argv[1:] if args is None else args
        arguments = given if isinstance(given, Mapping | Namespace) else list(map(os.fspath, given))
        subparsers = get_subcommand_parsers(self)
        with _exit_on_error(parser):
            request = read_request(arguments, parser, subparsers)
            if request is None:
                if "-h" in arguments or "--help" in arguments:
                    parser.parse_args(["--help"])
                raise ConfigError(f"Name a subcommand: {', '.join(subparsers)}.")
            subparser = get_subcommand_parser(self, request.subcommand)
            self.run_config = request.config
            # A resumed fit takes nothing from the checkpoint, so that ResumeGuard sees each change.
            if request.subcommand in _EVALUATION_SUBCOMMANDS and (
                checkpoint_path := find_evaluated_checkpoint(request.config.values)
            ):
                self._completion = ArgumentCompletion(request.config, subparser, checkpoint_path)
                request = request._replace(config=self._completion.complete_config())
            self.config = parse_request(request, parser, subparser)
        self._forwarded_keys = request.flags.forwarded_keys

    @override
    def instantiate_classes(self) -> None:
        super().instantiate_classes()
        if self.subcommand in _EVALUATION_SUBCOMMANDS:
            with _exit_on_error(self.parser):
                self._check_model_arguments()

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        parser, parsed = get_parsed_arguments(self)
        self._record_parsed_values(parsed)
        instances = self.config_init.get(str(self.subcommand), self.config_init)
        settings = {**instances.get("trainer", {}), **kwargs}
        kwargs |= _select_hardware_arguments(settings)
        if "callbacks" in settings:
            listed = _convert_to_list(settings["callbacks"])
            existing = [
                *listed,
                *(instances[key] for key in parser.callback_keys),
                *_convert_to_list(self.trainer_defaults.get("callbacks")),
            ]
            kwargs["callbacks"] = [*listed, *_make_missing_callbacks(self.run_config, existing, settings)]
        trainer = super().instantiate_trainer(**kwargs)
        set_command_line(trainer, read_command_line(parser, parsed, self.run_config))
        checkpoint_loading.install(trainer)
        return trainer

    def _record_parsed_values(self, parsed: Any) -> None:
        """Add the values that only the parser has, such as the seed, so that the config repeats the run."""
        for path in ["seed_everything", *self._forwarded_keys]:
            *sections, key = path.split(".")
            values = self.run_config.values
            for section in sections:
                values = values.setdefault(section, {})
            if path in parsed and repr(values.get(key)) != repr(parsed[path]):
                values[key] = convert_namespaces(parsed[path])
                source = f"--{path}" if path in self._forwarded_keys else "LightningCLI"
                self.run_config.origins[path] = Origin(source)

    def _check_model_arguments(self) -> None:
        """Compare the checkpoint's model arguments with those that could not be set before parsing."""
        parser, parsed = get_parsed_arguments(self)
        completion = self._completion
        # The Trainer's loggers and callbacks can select another file than `checkpoint.dir` suggests.
        if (name := parsed.get("ckpt_path")) in ("last", "best", "hpc"):
            path = find_evaluated_checkpoint({"ckpt_path": self.find_checkpoint(name)})
            used_path = completion and canonicalize_path(completion.checkpoint_path)
            if path and canonicalize_path(path) != used_path:
                completion = ArgumentCompletion(self.run_config, parser, path)
        if completion is not None:
            completion.check_effective_arguments(get_cli_arguments(self.trainer) or {})


@contextmanager
def _exit_on_error(parser: LightningArgumentParser) -> Iterator[None]:
    """Report this package's errors as ``parser`` reports its own."""
    try:
        yield
    except LightningCfgError as error:
        if not parser.exit_on_error:
            raise
        parser.exit(2, f"error: {make_text(error).plain}\n")


def _select_hardware_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    is_automatic = settings.get("accelerator") == settings.get("devices") == "auto"
    # A strategy object may have its own devices, and `pick_hardware` does not support TPUs.
    if not is_automatic or not isinstance(settings.get("strategy"), str) or XLAAccelerator.is_available():
        return {}
    choice = pick_hardware()
    rank_zero_info(f"Hardware: {choice.reason}")
    node_count = settings.get("num_nodes", 1)
    return choice.trainer_args | ({"num_nodes": node_count} if node_count != 1 else {})


def _make_missing_callbacks(
    config: RunConfig, existing: list[Callback], settings: dict[str, Any]
) -> list[Callback]:
    """Return the default callbacks that none of the ``existing`` ones replaces."""

    def has_callback(callback_class: type) -> bool:
        return any(isinstance(callback, callback_class) for callback in existing)

    for section, callback_class in _SECTION_CALLBACKS.items():
        if config.values.get(section) and has_callback(callback_class):
            raise ConfigError(
                f"The config has a `{section}` section and also lists a {callback_class.__name__} callback. "
                "Keep one of them."
            )
    omits_checkpoint = (
        (has_callback(Checkpoint) and not config.values.get("checkpoint"))
        or settings.get("enable_checkpointing") is False
        or settings.get("barebones")
    )
    return [
        callback
        for callback in default_callbacks(config)
        if not has_callback(type(callback)) and not (omits_checkpoint and isinstance(callback, Checkpoint))
    ]


def _convert_to_list(callbacks: Any) -> list[Callback]:
    return [] if callbacks is None else list(callbacks) if isinstance(callbacks, list) else [callbacks]
