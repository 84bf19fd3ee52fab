"""Recover the model flags that a stock LightningCLI replaces with a checkpoint's hyperparameters."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters_context

from lightning_cfg.integration.call_stack import find_frame_locals
from lightning_cfg.integration.command_line import (
    CommandLine,
    dump_parsed_arguments,
    read_command_line,
    set_command_line,
)
from lightning_cfg.integration.lightning_cli import find_parsed_arguments, get_parsed_arguments
from lightning_cfg.integration.module_attributes import TRAINER_ATTRIBUTES
from lightning_cfg.integration.namespaces import PACKAGES, get_counterparts, get_imported_cli_modules


@dataclass
class OverriddenFlags:
    """The model that the CLI built from a checkpoint, and the model that the user requested."""

    #: The model's ``class_path`` and ``init_args`` as the checkpoint set them, and as requested.
    effective: dict[str, Any]
    requested: dict[str, Any]
    #: The requested model as a parser namespace.
    parsed: Any
    #: The run's arguments, with the requested model.
    command_line: CommandLine


def find_overridden_flags() -> OverriddenFlags | None:
    """Return the flags that the running LightningCLI overrode, or None. Unset flags do not count."""
    if not get_imported_cli_modules():
        return None
    from lightning.pytorch.cli import LightningCLI

    if (call := find_frame_locals(LightningCLI.__init__)) is None:
        return None
    cli, args = call["self"], call["args"]
    module = next(module for module in get_imported_cli_modules() if isinstance(cli, module.LightningCLI))
    if type(cli)._parse_ckpt_path is not module.LightningCLI._parse_ckpt_path or "trainer" not in vars(cli):
        return None
    parser, effective = get_parsed_arguments(cli)
    if cli.subcommand != "fit" or not os.path.isfile(effective.get("ckpt_path") or ""):
        return None

    if not getattr(cli.model, "hparams", None):
        return None

    # Parse the arguments alone, and on top of the effective model, so that only explicit flags count.
    model = dump_parsed_arguments(parser, effective, skip_link_targets=True).get("model")
    if isinstance(args, dict | module.Namespace):
        given = args if isinstance(args, dict) else args.as_dict()
        parsed = [
            cli.parser.parse_object(item)
            for item in (given, _merge_arguments({"fit": {"model": model}}, given))
        ]
    else:
        given = sys.argv[1:] if args is None else list(args)
        base = ["--config", yaml.safe_dump({"fit": {"model": model}}, default_flow_style=True)]
        parsed = [cli.parser.parse_args(item) for item in (given, base + given)]
    explicit, requested = (item["fit"] for item in parsed)
    for key, value in effective.items():
        if (
            key in explicit and explicit[key] == value
        ):  # A flag that appends to a list has just done so twice.
            requested[key] = value
    old, new = (_get_model_spec(parser, parsed) for parsed in (effective, requested))
    # An argument that is linked from another object has a value only in the checkpoint.
    new["init_args"] = old["init_args"] | new["init_args"]
    if old == new:
        return None
    rebuilt = effective.clone()
    rebuilt["model"] = requested["model"]
    return OverriddenFlags(old, new, requested["model"], read_command_line(parser, rebuilt))


def _merge_arguments(base: Any, given: Any) -> Any:
    """Merge ``given`` into ``base``. A different ``class_path`` replaces the whole mapping."""
    if not (isinstance(base, dict) and isinstance(given, dict)):
        return given
    if given.get("class_path", base.get("class_path")) != base.get("class_path"):
        return given
    return base | {key: _merge_arguments(base.get(key), value) for key, value in given.items()}


def _get_model_spec(parser: Any, parsed: Any) -> dict[str, Any]:
    spec = read_command_line(parser, parsed).arguments["model"]
    return {"class_path": spec["class_path"], "init_args": spec["init_args"] | spec.get("dict_kwargs", {})}


def reinitialize_model(trainer: Trainer, model: LightningModule, flags: OverriddenFlags) -> None:
    """Run the constructor of ``model`` again with the requested flags, keeping the object's identity."""
    from jsonargparse import ArgumentParser

    # The hyperparameters also hold what the CLI linked in from other objects.
    linked = {name: value for name, value in model.hparams.items() if not name.startswith("_")}
    arguments = linked | flags.requested["init_args"]
    hyperparameters = arguments | {
        name: model.hparams[name] for name in model.hparams if name == "_class_path"
    }
    trainer_attributes = {
        name: vars(model)[name]
        for name in (*TRAINER_ATTRIBUTES, "configure_optimizers")
        if name in vars(model)
    }

    def run_constructor(cls: type, **kwargs: Any) -> LightningModule:
        vars(model).clear()
        own = 0 if isinstance(model, LightningModule) else 1
        given = get_counterparts(_given_hyperparameters_context)[own]
        with given(hyperparameters, f"{PACKAGES[own]}.cli.instantiate_module"):
            type(model).__init__(model, **kwargs, **undeclared)
        vars(model).update(trainer_attributes)
        return model

    parser = ArgumentParser(exit_on_error=False)
    declared = {
        key.split(".")[1] for key in parser.add_class_arguments(type(model), "model", fail_untyped=False)
    }
    undeclared = {name: arguments.pop(name) for name in arguments.keys() - declared}
    parser.add_instantiator(run_constructor, type(model), subclasses=False)
    parser.instantiate_classes(parser.parse_object({"model": arguments}))

    # An `--optimizer` was built by the CLI, over the parameters that have just been replaced.
    patch = getattr(getattr(trainer_attributes.get("configure_optimizers"), "__func__", None), "keywords", {})
    if "optimizer" in patch:
        patch["optimizer"].param_groups[0]["params"] = list(model.parameters())
    if found := find_parsed_arguments(trainer):
        found[1]["model"] = flags.parsed
    set_command_line(trainer, flags.command_line)
