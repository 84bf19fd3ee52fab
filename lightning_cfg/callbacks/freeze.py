"""The callback that freezes parameters and unfreezes them on a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType
from torch.optim import Optimizer

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.checkpoint.schema import FREEZE_SECTION
from lightning_cfg.errors import ConfigError
from lightning_cfg.freezing.controller import FreezeController
from lightning_cfg.freezing.schedule import FreezeSchedules, parse_stages
from lightning_cfg.freezing.summary import make_freeze_rows
from lightning_cfg.integration.strategies import skip_overflow_check_if_frozen
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.params.selector import Selector, SelectorLike
from lightning_cfg.utils.validation import check_bool, check_known_keys


class Freeze(RunCallback):
    """Freeze part of the model for a fit, and unfreeze it in stages.

    ``configure_optimizers`` sees the model as it would without this callback. Optimizer groups
    therefore never change, and schedulers and resumes need no special handling.

    Args:
        match: A selector for the part that is frozen at the start.
        unfreeze: The stages. Each has an ``epoch`` or a ``step``, counted from 0. Optional keys are ``match``
            (by default, all that the callback froze), ``lr_scale`` (a factor for the learning rate of that
            part) and ``force`` (also unfreeze what the model froze itself).
        freeze_stats: Whether frozen norm layers run in eval mode and keep their running statistics.

    Raises:
        ConfigError: If an argument is invalid or, at fit start, a stage has no effect.
        SelectorError: If a selector is malformed or, at fit start, matches nothing.
        ParameterError: At fit start, if nothing is left to train, or the strategy or an optimizer does not
            support the schedule.

    Example:
        >>> freeze = Freeze("backbone", unfreeze=[{"epoch": 2, "match": "backbone[-2:]", "lr_scale": 0.1}])
        >>> trainer = Trainer(callbacks=[freeze])
    """

    def __init__(
        self,
        match: SelectorLike,
        unfreeze: Sequence[Mapping[str, Any]] | None = None,
        freeze_stats: bool = True,
    ) -> None:
        self.match = Selector(match).terms
        self.unfreeze = [stage.to_dict() for stage in parse_stages(() if unfreeze is None else unfreeze)]
        self.freeze_stats = check_bool(freeze_stats, "Freeze's freeze_stats")
        self._controller: FreezeController | None = None
        # The Trainer can still save after the fit has ended.
        self._final_state: dict[str, Any] = {}
        self._final_saved_settings: Mapping[str, Any] = {}

    @classmethod
    def from_config(cls, section: Any) -> Self:
        """Create the callback from a config's ``freeze`` section.

        Args:
            section: A selector, or a mapping of the constructor's arguments.

        Returns:
            The callback.

        Raises:
            ConfigError: If the section lacks ``match``, or has an unknown key or an invalid value.
            SelectorError: If a selector is malformed.

        Example:
            >>> Freeze.from_config({"match": "backbone", "unfreeze": [{"epoch": 2}]}).match
            ['backbone']
        """
        if not isinstance(section, Mapping):
            return cls(section)
        check_known_keys(section, ("match", "unfreeze", "freeze_stats"), "The freeze section")
        if "match" not in section:
            raise ConfigError("The freeze section has no match. Add a selector, as in match: backbone.")
        return cls(**section)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_controller": None}

    @override
    def attach(self, context: TrainerContext) -> None:
        schedules = context.get_call_state(FreezeSchedules)
        schedules.arguments.append(self.get_constructor_arguments())
        if context.stage != "fit":
            return
        if len(schedules.arguments) > 1:
            raise ConfigError(
                "The Trainer has more than one Freeze callback. Merge their match and unfreeze."
            )
        self._close_controller()
        match, stages = Selector(self.match), parse_stages(self.unfreeze)
        self._controller = FreezeController(context, match, stages, self.freeze_stats, self.state_key)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._final_state if self._controller is None else self._controller.get_state()

    @override
    def get_checkpoint_sections(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        settings = self._final_saved_settings if self._controller is None else self._controller.saved_settings
        return {FREEZE_SECTION: dict(settings)} if settings else {}

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return {} if self._controller is None else make_freeze_rows(self._controller)

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._controller is not None:
            self._controller.restore_progress(checkpoint)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._controller is not None:
            self._controller.start_training()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._controller is not None:
            self._controller.update_stages()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._controller is not None and self._controller.needs_batch_hook:
            self._controller.prepare_batch()

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if (
            self._controller
            and self._controller.uses_gradient_scaler
            and not pl_module.automatic_optimization
        ):
            skip_overflow_check_if_frozen(trainer, optimizer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._controller is not None:
            self._controller.check_still_frozen()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_controller()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close_controller()

    def _close_controller(self) -> None:
        controller, self._controller = self._controller, None
        if controller is not None:
            self._final_state = controller.get_state()
            controller.close()
            self._final_saved_settings = controller.saved_settings
