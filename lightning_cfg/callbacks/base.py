"""The base class of the callbacks: attachment to a Trainer, one fit summary and one checkpoint entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.integration import checkpoint_loading
from lightning_cfg.integration.command_line import get_spawn_state
from lightning_cfg.integration.hyperparameter_redaction import install_hyperparameter_redaction
from lightning_cfg.integration.hyperparameters import log_hyperparameters
from lightning_cfg.integration.namespaces import DualNamespaceCallback
from lightning_cfg.integration.save_pipeline import install_save_pipeline
from lightning_cfg.integration.trainer_context import TrainerContext, get_callbacks, get_context
from lightning_cfg.utils.signatures import get_signature
from lightning_cfg.utils.terminal import print_panel


class RunCallback(DualNamespaceCallback):
    """The base class of this package's callbacks.

    A subclass that overrides ``setup``, ``on_save_checkpoint`` or ``on_fit_start`` must call ``super()``.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **get_spawn_state()}

    def attach(self, context: TrainerContext) -> None:
        """Publish state and subscribe to hooks for one Trainer call.

        All callbacks are attached before the ``setup`` of any of them, so state that is published here can
        be read from ``setup`` on, in any callback order. In the parent of spawned workers, which runs no
        ``setup``, they are attached at the first save, and ``context.stage`` is None.
        """

    def get_constructor_arguments(self) -> Mapping[str, Any]:
        """Return the arguments of an equivalent callback: by default, the attributes of the same names."""
        parameter_names = get_signature(type(self)).parameters
        return {name: vars(self)[name] for name in parameter_names if name in vars(self)}

    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        """Return the fit summary's rows by label. Called on rank zero, after every ``on_fit_start``."""
        return {}

    def get_hyperparameters(self) -> Mapping[str, Any]:
        """Return flat values for the Trainer's loggers. Called on rank zero, after every ``on_fit_start``."""
        return {}

    def get_checkpoint_sections(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return plain data for this package's checkpoint entry. Called on every rank, at every save."""
        return {}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        context = get_context(trainer)
        attached = context.get_call_state(_AttachedCallbacks)
        # Lightning runs each callback's `setup` once per call, so a repetition marks the next call.
        if (
            context.stage is None
            or self in attached.set_up
            or attached.callbacks != _get_run_callbacks(trainer)
        ):
            attached = _attach_callbacks(context, stage)
        attached.set_up.append(self)

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        context = get_context(trainer)
        if not context.get_call_state(_AttachedCallbacks).callbacks:
            _attach_callbacks(context, None)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the summary and log hyperparameters once all callbacks have started. Call this last."""
        attached = get_context(trainer).get_call_state(_AttachedCallbacks)
        attached.started_count += 1
        if attached.started_count != len(attached.callbacks) or not trainer.is_global_zero:
            return
        rows = [
            row
            for callback in attached.callbacks
            for row in callback.get_summary_rows(trainer, pl_module).items()
        ]
        if rows:
            print_panel(type(pl_module).__name__, rows)
        if trainer.loggers and trainer.enable_autolog_hparams:
            items = (
                item for callback in attached.callbacks for item in callback.get_hyperparameters().items()
            )
            log_hyperparameters(trainer, dict(items))


@dataclass
class _AttachedCallbacks:
    """The callbacks of the current Trainer call, and their progress through its first hooks."""

    callbacks: list[RunCallback] = field(default_factory=list)
    set_up: list[RunCallback] = field(default_factory=list)
    started_count: int = 0


def _attach_callbacks(context: TrainerContext, stage: str | None) -> _AttachedCallbacks:
    context.begin_call(stage)
    install_save_pipeline(context)
    checkpoint_loading.install(context.trainer)
    callbacks = _get_run_callbacks(context.trainer)
    install_hyperparameter_redaction(
        context, [callback.get_constructor_arguments() for callback in callbacks]
    )
    for callback in callbacks:
        context.section_collectors.append((type(callback).__name__, callback.get_checkpoint_sections))
        callback.attach(context)
    attached = context.get_call_state(_AttachedCallbacks)
    attached.callbacks = callbacks
    return attached


def _get_run_callbacks(trainer: Trainer) -> list[RunCallback]:
    return [callback for callback in get_callbacks(trainer) if isinstance(callback, RunCallback)]
