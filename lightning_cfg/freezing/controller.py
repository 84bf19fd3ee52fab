"""Apply a freeze schedule during one fit."""

import copy
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_, itemgetter
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.optim import Adagrad, Optimizer

from lightning_cfg.errors import ParameterError, emit_warning, format_name_list
from lightning_cfg.freezing import freeze_state
from lightning_cfg.freezing.functional import format_tie_warning
from lightning_cfg.freezing.lr_scaling import LearningRateScaler, check_supports_lr_scale
from lightning_cfg.freezing.schedule import FreezePlan, Stage
from lightning_cfg.freezing.targets import FreezeTargets, SavedSettings, collect_targets
from lightning_cfg.integration import strategies
from lightning_cfg.integration.hook_registry import Hook, MethodHook, Subscriber
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.parallel_wrappers import expose_optimizer_parameters
from lightning_cfg.integration.trainer_context import TrainerContext, get_callbacks
from lightning_cfg.params.frozen_method import SWA_RESET_METHOD, has_frozen_statistics
from lightning_cfg.params.optimizers import get_parameter_ids
from lightning_cfg.params.scan import ModelScan, scan_model
from lightning_cfg.params.selector import Selector
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

_GET_TRAINING_FLAG = itemgetter("training")


class FreezeController:
    """Freezes the model after it is built and before it is wrapped, then follows the Trainer's counters.

    Attributes:
        plan: The resolved schedule. It exists from the start of ``Strategy.setup``.
        targets: All targets of the model.
        started_stages: The stages that are in effect.
        saved_settings: The saved settings, by path, of what the schedule currently keeps frozen.
        needs_batch_hook: Whether ``prepare_batch`` has to be called.
        uses_gradient_scaler: Whether the precision plugin has a ``GradScaler``.
    """

    plan: FreezePlan

    def __init__(
        self,
        context: TrainerContext,
        match: Selector,
        stages: Sequence[Stage],
        freeze_stats: bool,
        state_key: str,
    ) -> None:
        trainer = self._trainer = context.trainer
        self._hooks = context.hooks
        self._freeze_stats = freeze_stats
        self._state_key = state_key
        self.match = match
        self.stages = stages
        self.targets = FreezeTargets()
        self.started_stages: list[Stage] = []
        self.saved_settings: dict[str, SavedSettings] = {}
        self.needs_batch_hook = True
        self.uses_gradient_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._initial_progress = trainer.current_epoch, trainer.global_step
        self._checkpoint_frozen_paths: Collection[str] = ()
        self._model_frozen_paths: set[str] = set()
        self._unfreeze_blocker: str | None = None
        # None if a target is unregistered, in which case only a new scan detects its replacement.
        self._scanned_objects: _RegisteredObjects | None = None
        self._frozen_norms: list[nn.Module] = []
        self._frozen_norm_attributes: list[dict[str, Any]] = []  # Faster to read than the modules.
        self._lr_scalers: list[LearningRateScaler] = []
        self._batches_to_check = self._batches_to_skip = self._next_stage_step = 0

        self._hooks.subscribe(Hook.STRATEGY_SETUP, Subscriber.FREEZE, self._wrap_strategy_setup)
        self._hooks.subscribe(Hook.SETUP_OPTIMIZERS, Subscriber.FREEZE, self._wrap_optimizer_setup)
        if is_lightning_instance(trainer.strategy, ModelParallelStrategy):
            self._hooks.subscribe(Hook.LOAD_CHECKPOINT, Subscriber.FREEZE, self._wrap_sharded_load)
        for callback in get_callbacks(trainer):
            if is_lightning_instance(callback, StochasticWeightAveraging):
                hook = MethodHook(callback, SWA_RESET_METHOD)
                self._hooks.subscribe(hook, Subscriber.FREEZE, self._preserve_frozen_statistics)

    def restore_progress(self, checkpoint: Mapping[str, Any]) -> None:
        """Read the epoch and step to resume from, which the Trainer restores only after the setup."""
        self._initial_progress = checkpoint.get("epoch", 0), checkpoint.get("global_step", 0)
        # If the model was loaded from this checkpoint, these paths are already frozen.
        state = checkpoint["callbacks"].get(self._state_key, {})
        self._checkpoint_frozen_paths = set(state.get("frozen", ()))

    def get_state(self) -> dict[str, list[str]]:
        """Return the callback's ``state_dict``."""
        if not hasattr(self, "plan"):
            return {}
        stateful_ids = {
            id(parameter) for optimizer in self._trainer.optimizers for parameter in optimizer.state
        }
        parameters = self._get_parameters(self.plan.initially_frozen_paths)
        stateless_paths = [
            path for path, parameter in parameters.items() if id(parameter) not in stateful_ids
        ]
        return {"frozen": sorted(self.saved_settings), "no_optimizer_state": stateless_paths}

    def start_training(self) -> None:
        """Apply the restored progress."""
        self._batches_to_check = 2  # A resume can reach a new epoch without `on_train_epoch_start`.
        self.update_stages()

    def update_stages(self) -> None:
        """Apply the stages that have started at the Trainer's epoch and step. Call on every rank."""
        started = self._list_started_stages(self._trainer.current_epoch, self._trainer.global_step)
        if started != self.started_stages:
            self._apply_stages(started)
        future_steps = [stage.start for stage in self.stages if stage.unit == "step" and stage not in started]
        self._next_stage_step, self._batches_to_skip = min(future_steps, default=sys.maxsize), 0
        self.needs_batch_hook = bool(self._batches_to_check or future_steps or self._frozen_norms)

    def prepare_batch(self) -> None:
        """Apply the stages that start at this step, and return frozen norm layers to eval mode."""
        if self._batches_to_skip:
            self._batches_to_skip -= 1
        elif self._batches_to_check:
            self._batches_to_check -= 1
            self.update_stages()
            self.check_still_frozen()
        elif (remaining_steps := self._next_stage_step - self._trainer.global_step) <= 0:
            self.update_stages()
        elif self._trainer.lightning_module.automatic_optimization:
            # `global_step` is slow to read, and a batch advances it by at most one.
            self._batches_to_skip = remaining_steps - 1
        if self._frozen_norms and any(map(_GET_TRAINING_FLAG, self._frozen_norm_attributes)):
            for norm in self._frozen_norms:
                norm.eval()

    def check_still_frozen(self) -> None:
        """Raise ``ParameterError`` if other code has unfrozen what the schedule keeps frozen."""
        unfrozen = self.targets.filter_by_state(frozen=False).filter_by_path(self.saved_settings)
        if paths := sorted(unfrozen.get_paths()):
            raise ParameterError(
                f"Freeze keeps {format_name_list(paths, 3)} frozen, but other code has made them trainable. "
                "Do not set their requires_grad, or exclude them from Freeze's match."
            )

    @defer_garbage_collection()
    def close(self) -> None:
        """Remove all hooks. The model stays frozen, and a record tells a later fit that a schedule did it."""
        self._hooks.unsubscribe(Subscriber.FREEZE)
        for scaler in self._lr_scalers:
            scaler.remove_hooks()
        if self.saved_settings:
            self._refresh_targets()
            freeze_state.record_in_process(
                self.targets.filter_by_path(self.saved_settings), self.saved_settings
            )

    @contextmanager
    def _wrap_strategy_setup(self, trainer: Trainer) -> Iterator[None]:
        self._make_plan()
        self._unfreeze_blocker = strategies.find_unfreeze_blocker(trainer.strategy)
        if self.stages and self._unfreeze_blocker:
            raise ParameterError(
                f"Freeze(unfreeze=...) is not supported with {self._unfreeze_blocker}: the trainable "
                "parameters are fixed during setup. Use one device, DDP or ModelParallelStrategy, or run "
                "each stage as a separate fit."
            )
        if self.plan.ties and trainer.is_global_zero:
            emit_warning(format_tie_warning(self.plan.ties))
        self.started_stages = self._list_started_stages(*self._initial_progress)
        # Statistics are frozen later, because materializing a layer resets only the statistics it tracks.
        self._update_targets(self._get_parameters(self.plan.get_frozen_paths(self.started_stages)))
        if not any(
            target.parameter.requires_grad and target.node.registered for target in self.targets.parameters
        ):
            raise ParameterError(
                f"Freeze(match={str(self.match)!r}) leaves nothing to train at the start. Exclude a part of "
                "the model, as in ['*', 'not head']."
            )
        yield
        self._refresh_targets()
        self._check_optimizers()
        self._apply_stages(self.started_stages)

    @contextmanager
    def _wrap_optimizer_setup(self, trainer: Trainer) -> Iterator[None]:
        """Unfreeze during ``configure_optimizers``, so that the groups never have to change."""
        if self._unfreeze_blocker:
            yield
            return
        self._refresh_targets()
        frozen = self._get_parameters(self.plan.get_frozen_paths(self.started_stages))
        managed = self._get_managed_parameters()
        for parameter in managed.values():
            parameter.requires_grad = True
        try:
            yield
            model_frozen_paths = {path for path, parameter in managed.items() if not parameter.requires_grad}
        finally:
            for parameter in frozen.values():
                parameter.requires_grad = False
        if model_frozen_paths:
            self._model_frozen_paths |= model_frozen_paths
            self._retain_saved_settings(self.saved_settings.keys() - model_frozen_paths)
            self._make_plan()
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, Adagrad):  # Only Adagrad allocates state before the first step.
                for parameter in frozen.values():
                    optimizer.state.pop(parameter, None)
        self._update_lr_scalers()

    @contextmanager
    def _wrap_sharded_load(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Set ``requires_grad`` on exactly the parameters with saved optimizer state, as the load expects."""
        saved_state = strategies.read_callback_state(self._trainer.strategy, self._state_key, *args, **kwargs)
        stateless_paths = set(saved_state.get("no_optimizer_state", ()))
        managed = self._get_managed_parameters()
        original_flags = [parameter.requires_grad for parameter in managed.values()]
        for path, parameter in managed.items():
            parameter.requires_grad = path not in stateless_paths
        try:
            yield
        finally:
            for parameter, flag in zip(managed.values(), original_flags, strict=True):
                parameter.requires_grad = flag

    @contextmanager
    def _preserve_frozen_statistics(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Undo SWA's reset for the frozen layers, which would not recompute their statistics."""
        norms = [target.owner for target in self.targets.statistics if has_frozen_statistics(target.owner)]
        saved_buffers = [copy.deepcopy(norm._buffers) for norm in norms]
        yield
        for norm, buffers in zip(norms, saved_buffers, strict=True):
            norm._buffers.update(buffers)

    def _make_plan(self) -> None:
        with self._scan_targets() as root:
            frozen = self.targets.filter_by_state(frozen=True)
            fit_records = freeze_state.get_fit_records(frozen)
            for path in dict.fromkeys(
                target.path for target in frozen if target.path not in self.saved_settings
            ):
                if path in fit_records or path in self._checkpoint_frozen_paths:
                    self.saved_settings[path] = fit_records.get(path, {})
                else:
                    self._model_frozen_paths.add(path)
            self.plan = FreezePlan(root, self.targets, self.match, self.stages, self._model_frozen_paths)
            self._retain_saved_settings(self.plan.initially_frozen_paths)

    @contextmanager
    def _scan_targets(self) -> Iterator[ModelNode]:
        """Collect ``targets``, and provide the root of the model's tree."""
        model = self._trainer.lightning_module
        expose_optimizer_parameters(model)
        with scan_model(model) as scan:
            self.targets = collect_targets(scan.root, include_statistics=self._freeze_stats)
            is_registered = all(target.node.registered for target in self.targets)
            self._scanned_objects = _RegisteredObjects(scan) if is_registered else None
            if self.saved_settings:
                self._retain_saved_settings(self.targets.get_paths())
            yield scan.root

    @defer_garbage_collection()
    def _refresh_targets(self) -> None:
        """Collect ``targets`` again if sharding, conversion or ``SyncBatchNorm`` has replaced objects."""
        if self._scanned_objects is None or self._scanned_objects.has_changed():
            with self._scan_targets():
                pass

    def _retain_saved_settings(self, paths: Collection[str]) -> None:
        self.saved_settings = {
            path: settings for path, settings in self.saved_settings.items() if path in paths
        }

    def _list_started_stages(self, epoch: int, step: int) -> list[Stage]:
        return [stage for stage in self.stages if stage.has_started(epoch, step)]

    def _apply_stages(self, started_stages: list[Stage]) -> None:
        self.started_stages = started_stages
        frozen_paths = self.plan.get_frozen_paths(started_stages)
        if self._update_targets(frozen_paths):
            strategies.update_trainable_parameters(self._trainer.strategy)
        self._frozen_norms = [
            target.owner for target in self.targets.statistics if target.path in frozen_paths
        ]
        self._frozen_norm_attributes = list(map(vars, self._frozen_norms))
        self._update_lr_scalers()

    @defer_garbage_collection()
    def _update_targets(self, paths_to_freeze: Collection[str]) -> bool:
        """Freeze ``paths_to_freeze`` and unfreeze the started stages. Return whether a parameter changed."""
        to_freeze = self.targets.filter_by_path(paths_to_freeze).filter_by_state(frozen=False)
        to_freeze.check_initialized()
        for path, settings in to_freeze.freeze().items():
            self.saved_settings.setdefault(path, settings)
        unfrozen_paths = self.plan.initially_frozen_paths - self.plan.get_frozen_paths(self.started_stages)
        to_unfreeze = self.targets.filter_by_path(unfrozen_paths).filter_by_state(frozen=True)
        saved_settings = freeze_state.get_module_records(to_unfreeze)
        for path in to_unfreeze.get_paths():
            if settings := self.saved_settings.pop(path, {}):
                saved_settings[path] = settings
        to_unfreeze.unfreeze(saved_settings)
        freeze_state.delete_records(to_unfreeze)
        return bool(to_freeze.parameters or to_unfreeze.parameters)

    def _get_parameters(self, paths: Collection[str]) -> dict[str, nn.Parameter]:
        return self.targets.filter_by_path(paths).get_parameters_by_path()

    def _get_managed_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the schedule has frozen or will unfreeze."""
        return self._get_parameters(self.plan.unfrozen_paths.union(self.saved_settings))

    def _update_lr_scalers(self) -> None:
        for scaler in self._lr_scalers:
            scaler.remove_hooks()
        all_scales = self.plan.get_lr_scales(self.started_stages)
        scales = {path: scale for path, scale in all_scales.items() if scale != 1}
        scales_by_id = {
            id(parameter): scales[path] for path, parameter in self._get_parameters(scales).items()
        }
        optimizers = self._find_optimizers_to_scale(scales_by_id)
        self._lr_scalers = [LearningRateScaler(optimizer, scales_by_id) for optimizer in optimizers]

    def _find_optimizers_to_scale(self, parameter_ids: Collection[int]) -> list[Optimizer]:
        optimizers = [
            optimizer
            for optimizer in self._trainer.optimizers
            if parameter_ids and not get_parameter_ids(optimizer).isdisjoint(parameter_ids)
        ]
        for optimizer in optimizers:
            check_supports_lr_scale(optimizer)
        return optimizers

    def _check_optimizers(self) -> None:
        optimized_ids = get_parameter_ids(*self._trainer.optimizers)
        for stage, paths in self.plan.unfrozen_by_stage.items():
            parameters = self._get_parameters(paths)
            if stage.lr_scale not in (None, 1):
                self._find_optimizers_to_scale(set(map(id, parameters.values())))
            if missing := [
                path for path, parameter in parameters.items() if id(parameter) not in optimized_ids
            ]:
                message = (
                    f"Freeze unfreezes {format_name_list(missing, 3)} at {stage}, but they are in no "
                    "optimizer, so they would not train. Add them in configure_optimizers; they have no "
                    "optimizer state while frozen."
                )
                if len(missing) == len(parameters):
                    raise ParameterError(message)
                if self._trainer.is_global_zero:
                    emit_warning(message)


class _RegisteredObjects:
    """The submodules and parameters that the modules of a scan had registered."""

    def __init__(self, scan: ModelScan) -> None:
        values = [node.value for node in scan.root.list_breadth_first() if not node.is_parameter]
        modules = [*scan.wrappers, *(value for value in values if isinstance(value, nn.Module))]
        self._module_attributes = list(map(vars, modules))
        self._objects = self._list_objects()

    def has_changed(self) -> bool:
        objects = self._list_objects()
        return len(objects) != len(self._objects) or not all(map(is_, objects, self._objects))

    def _list_objects(self) -> list[object]:
        tables = chain.from_iterable(map(itemgetter("_modules", "_parameters"), self._module_attributes))
        return [value for table in tables if table for value in table.values()]
