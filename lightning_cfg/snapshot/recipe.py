"""Serialize the recipe: the constructor calls of the model, data module, Trainer and optimizers."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from lightning_cfg.graph.constructors import (
    UNKNOWN,
    convert_spec,
    get_named_parameters,
    infer_constructor_call,
    is_spec_of,
)
from lightning_cfg.graph.serializer import SerializedGraph, serialize
from lightning_cfg.integration.command_line import get_cli_arguments
from lightning_cfg.integration.namespaces import (
    get_counterparts,
    get_imported_cli_modules,
    is_lightning_instance,
)
from lightning_cfg.integration.trainer_context import get_callbacks
from lightning_cfg.integration.trainer_state import (
    get_ddp_arguments,
    get_private_trainer_arguments,
    get_stored_argument,
)
from lightning_cfg.reflection.handler_results import Call
from lightning_cfg.reflection.registry import PredicateDispatch, registry

_PUBLIC_ARGUMENTS = [
    "num_nodes",
    "precision",
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "limit_predict_batches",
    "overfit_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "reload_dataloaders_every_n_epochs",
    "default_root_dir",
]


def serialize_recipe(trainer: Trainer, config: Mapping[Any, Any]) -> SerializedGraph:
    """Serialize the calls that build the run again. ``config`` supplies the arguments that it names."""
    specs = get_cli_arguments(trainer) or config
    recipe: dict[str, Any] = {}
    for key, live in (("model", trainer.lightning_module), ("data", getattr(trainer, "datamodule", None))):
        if live is not None:
            from_spec = is_spec_of(specs.get(key), live) and not registry.find_handler(live)
            recipe[key] = convert_spec(specs[key], live) if from_spec else live
    recipe["trainer"] = _infer_trainer_call(trainer, (get_cli_arguments(trainer) or {}).get("trainer") or {})
    recipe["optimizers"] = [_infer_optimizer_call(optimizer) for optimizer in trainer.optimizers]

    handlers = PredicateDispatch()
    handlers.handlers += registry.handlers
    handlers.register(lambda value: is_lightning_instance(value, Callback, Logger))(_infer_component_call)
    handlers.register(
        lambda value: isinstance(value, nn.Module) or is_lightning_instance(value, LightningDataModule)
    )(infer_constructor_call)
    return serialize(recipe, handlers, external=True)


def _infer_trainer_call(trainer: Trainer, parsed: Mapping[str, Any]) -> Call:
    """Return the call with each effective setting that is not a default. ``parsed`` are a CLI's."""
    callbacks = get_callbacks(trainer)
    sanity_steps = trainer.num_sanity_val_steps
    device = trainer.strategy.root_device.type
    arguments = {
        "accelerator": "tpu" if device == "xla" else device,
        "devices": trainer.num_devices,
        "strategy": convert_spec(parsed["strategy"], None)
        if "strategy" in parsed
        else _infer_strategy_call(trainer),
        "plugins": convert_spec(parsed.get("plugins"), None),
        **{name: getattr(trainer, name) for name in _PUBLIC_ARGUMENTS},
        **get_private_trainer_arguments(trainer),
        "num_sanity_val_steps": -1 if sanity_steps == float("inf") else sanity_steps,
        "deterministic": {0: None, 1: "warn", 2: True}[torch.get_deterministic_debug_mode()],
        "benchmark": torch.backends.cudnn.benchmark or None,
        "inference_mode": trainer.validate_loop.inference_mode,
        "enable_checkpointing": bool(trainer.checkpoint_callbacks),
        "enable_progress_bar": trainer.progress_bar_callback is not None,
        "enable_model_summary": any(is_lightning_instance(callback, ModelSummary) for callback in callbacks),
        "logger": list(trainer.loggers) or False,
        "callbacks": [item for item in callbacks if not _is_display_callback(item)],
    }
    defaults = {name: parameter.default for name, parameter in get_named_parameters(Trainer).items()}
    # The Trainer turns a missing limit or interval into 1.0, and logs a message if it is given 1.0.
    defaults |= {name: 1.0 for name in arguments if name.startswith(("limit_", "val_check"))}
    defaults |= {"num_sanity_val_steps": 2, "log_every_n_steps": 50, "precision": "32-true", "min_epochs": 0}
    defaults |= {name: True for name in arguments if name.startswith("enable_")}
    changed = {name: value for name, value in arguments.items() if repr(value) != repr(defaults[name])}
    return Call(next(cls for cls in get_counterparts(Trainer) if isinstance(trainer, cls)), kwargs=changed)


def _is_display_callback(callback: Callback) -> bool:
    config_savers = tuple(cli.SaveConfigCallback for cli in get_imported_cli_modules())
    return is_lightning_instance(callback, ModelSummary, ProgressBar) or isinstance(callback, config_savers)


def _infer_strategy_call(trainer: Trainer) -> Any:
    strategy: Any = trainer.strategy
    if type(strategy) in get_counterparts(DDPStrategy):
        return Call(type(strategy), kwargs=get_ddp_arguments(strategy))
    return (
        "auto"
        if type(strategy) in get_counterparts(SingleDeviceStrategy)
        else _infer_component_call(strategy)
    )


def _infer_optimizer_call(optimizer: torch.optim.Optimizer) -> Call:
    parameters = get_named_parameters(type(optimizer))
    kwargs = {name: value for name, value in optimizer.defaults.items() if name in parameters}
    return Call(type(optimizer), kwargs=kwargs, partial=True)


def _infer_component_call(component: Any) -> Any:
    cls = type(component)
    if hasattr(cls, "get_constructor_arguments"):  # One of this package's callbacks.
        return Call(cls, kwargs=dict(component.get_constructor_arguments()))
    if not cls.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return infer_constructor_call(component)
    kwargs = {name: get_stored_argument(component, name, UNKNOWN) for name in get_named_parameters(cls)}
    if isinstance(component, get_counterparts(Logger)):  # A new logger selects its own version.
        run_names = ("version", "id", "run_id", "experiment")
        kwargs = {
            name: value for name, value in kwargs.items() if value is not UNKNOWN and name not in run_names
        }
    elif is_lightning_instance(component, EarlyStopping):
        kwargs["min_delta"] = abs(component.min_delta)
    elif is_lightning_instance(component, Timer) and kwargs["duration"] is not None:
        kwargs["duration"] = timedelta(seconds=kwargs["duration"])
    return Call(cls, kwargs=kwargs)
