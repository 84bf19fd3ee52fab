"""Redaction of the hyperparameters that Lightning stores in checkpoints and sends to loggers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_cfg.graph.redaction.objects import redact_object
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.integration.hook_registry import Hook, MethodHook, Subscriber
from lightning_cfg.integration.trainer_context import TrainerContext

_CHECKPOINT_KEYS = [cls.CHECKPOINT_HYPER_PARAMS_KEY for cls in (LightningModule, LightningDataModule)]
# LightningCLI adds this key to the hyperparameters of the modules that it instantiates.
_CLI_MARKER = "_instantiator"


def install_hyperparameter_redaction(context: TrainerContext, configs: list[Any]) -> None:
    """Redact the hyperparameters in every checkpoint and logger of the Trainer. The modules keep theirs.

    The secrets in ``configs``, the command line and the Trainer's ``Redactor`` are redacted under any name.
    """
    redactor = context.get_state(Redactor)
    redactor.collect_secrets(configs)
    redactor.collect_command_secrets(sys.argv)
    context.hooks.intercept(Hook.SAVE_CHECKPOINT, Subscriber.REDACTION, partial(_save_redacted, redactor))
    for logger in context.trainer.loggers:
        hook = MethodHook(logger, "log_hyperparams")
        context.hooks.intercept(hook, Subscriber.REDACTION, partial(_log_redacted, redactor))


def _log_redacted(redactor: Redactor, call_next: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = redact_object((args, kwargs), redactor)
    return call_next(*args, **kwargs)


def _save_redacted(
    redactor: Redactor, call_next: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    originals = {key: checkpoint[key] for key in _CHECKPOINT_KEYS if key in checkpoint}
    for key, redacted in redact_object(originals, redactor).items():
        is_from_cli = isinstance(redacted, dict) and _CLI_MARKER in redacted
        checkpoint[key] = _omit_changed_arguments(originals[key], redacted) if is_from_cli else redacted
    return call_next(checkpoint, *args, **kwargs)


def _omit_changed_arguments(original: dict[str, Any], redacted: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments that redaction left unchanged.

    With ``--ckpt_path``, LightningCLI replaces each argument of its config with the stored one. An omitted
    argument keeps the config's secret, whereas a redacted one would reach the constructor.
    """
    return {name: value for name, value in original.items() if redacted.get(name) is value}
