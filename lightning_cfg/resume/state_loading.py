"""Adapt a checkpoint while it is loaded, so that the allowed changes take effect."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.compare import Change
from lightning_cfg.errors import ResumeError, format_name_list
from lightning_cfg.integration.loop_position import count_scheduler_steps
from lightning_cfg.resume.change_policy import INEXACT, OPTIMIZER, TensorDescription
from lightning_cfg.resume.model_changes import adapt_state_dict, make_coverage_predicate
from lightning_cfg.resume.optimizer_settings import get_parameter_names, get_record
from lightning_cfg.resume.optimizer_state import OptimizerOverride
from lightning_cfg.resume.start_state import get_optimizer_index
from lightning_cfg.utils.terminal import make_text, print_renderables


class StateLoader:
    """Adapts one checkpoint. Call the public methods in the order of their definition."""

    def __init__(
        self, trainer: Trainer, saved_section: Mapping[str, Any], structure: Sequence[Change]
    ) -> None:
        self.trainer = trainer
        self.saved_section = saved_section
        self.structure = structure
        self.is_done = False
        self._reinitialized_names: list[str] = []
        self._has_weights = False
        self._overrides: list[OptimizerOverride] = []
        self._has_new_groups = False
        # Such a strategy loads into the live model and optimizers itself, shard by shard.
        self._is_sharded = trainer.strategy.restore_checkpoint_after_setup

    def adapt_weights(self, checkpoint: Mapping[str, Any]) -> None:
        """Adapt the checkpoint's ``state_dict`` to the accepted structure changes."""
        if not (self._is_sharded or self._has_weights):
            self._has_weights = True
            self._reinitialized_names = adapt_state_dict(
                self.trainer.lightning_module,
                checkpoint["state_dict"],
                make_coverage_predicate(self.structure),
            )

    def capture_optimizers(self, accepted: Sequence[Change]) -> None:
        """Capture the settings of the optimizers and schedulers, before their state is loaded."""
        trainer, start = self.trainer, self.saved_section["start"]
        self._overrides = [
            OptimizerOverride(item, get_record(start["optimizers"], i))
            for i, item in enumerate(trainer.optimizers)
        ]
        owners = [get_optimizer_index(trainer, config.scheduler) for config in trainer.lr_scheduler_configs]
        for index, (config, owner) in enumerate(zip(trainer.lr_scheduler_configs, owners, strict=True)):
            self._overrides[owner].add_scheduler(config.scheduler, get_record(start["schedulers"], index))
        for removed in start["schedulers"][len(owners) :]:
            if removed["optimizer"] < len(self._overrides):
                self._overrides[removed["optimizer"]].has_new_schedule = True
        regrouped = [c for c in accepted if c.section == OPTIMIZER and c.path.endswith(".params")]
        self._has_new_groups = bool(regrouped or self.structure)
        if self._is_sharded:
            self._require_same_tensors(regrouped)

    def _require_same_tensors(self, regrouped: Sequence[Change]) -> None:
        current_names = get_parameter_names(self.trainer.lightning_module, self.trainer.optimizers)
        same_names = current_names == self.saved_section["parameters"]
        # If the parameter names are unchanged, only a change of a tensor itself prevents loading.
        blockers = [
            change
            for change in self.structure
            if not same_names
            or any(isinstance(value, TensorDescription) for value in (change.old, change.new))
        ]
        names = list(map(str, [*blockers, *regrouped]))
        names += [f"optimizer: a new {type(r.optimizer).__name__}" for r in self._overrides if r.is_new]
        if names:
            raise ResumeError(
                f"{type(self.trainer.strategy).__name__} loads exactly the tensors that it saved, so a "
                f"resume cannot apply: {make_text(format_name_list(names, separator='; ')).plain}. "
                "Start a new run from these weights with `checkpoint.from_pretrained`."
            )

    def adapt_optimizer_states(self, checkpoint: dict[str, Any]) -> None:
        """Adapt the checkpoint's optimizer and scheduler states to the captured settings."""
        trainer = self.trainer
        if not self._is_sharded and "optimizer_states" in checkpoint:
            names = get_parameter_names(trainer.lightning_module, trainer.optimizers)
            saved = checkpoint["optimizer_states"]
            for index, members in enumerate(names[: len(self._overrides)]):
                saved[index : index + 1] = [
                    self._adapt_optimizer_state(index, get_record(saved, index), members)
                ]
        position = self.saved_section["loop"]
        states = checkpoint["lr_schedulers"]
        # A callback may have replaced a scheduler since it was built, as weight averaging does.
        for index, config in enumerate(trainer.lr_scheduler_configs):
            for override in self._overrides:
                if override.changes_lr and (schedule := override.find_scheduler_override(config.scheduler)):
                    steps = count_scheduler_steps(checkpoint, position, config)
                    states[index : index + 1] = [
                        schedule.get_state_to_load(
                            get_record(states, index), override.replays_schedule, steps
                        )
                    ]

    def _adapt_optimizer_state(
        self, index: int, saved: dict[str, Any], names: list[list[str]]
    ) -> dict[str, Any]:
        override = self._overrides[index]
        saved_names = [] if override.is_new else self.saved_section["parameters"][index]
        # Lightning matches state by position, which is wrong for the same parameters in another order.
        reordered = saved_names != names and list(map(sorted, saved_names)) == list(map(sorted, names))
        if override.is_new or reordered or self._has_new_groups:
            saved = override.get_state_to_load(saved, saved_names, names, set(self._reinitialized_names))
        override.override_kernels(saved)
        return saved

    def apply_settings(self) -> None:
        """Apply the captured settings to the loaded optimizers and schedulers."""
        self.is_done = True
        for override in self._overrides:
            override.apply_settings()

    def print_outcomes(self) -> None:
        """Print the new learning rates and the reinitialized tensors."""
        lines = []
        for override in self._overrides:
            if override.changes_lr:
                rates = dict.fromkeys(
                    f"{float(g['lr']):.6g}" for g in override.optimizer.param_groups if g.get("lr")
                )
                state = "starts without state" if override.is_new else "continues"
                lines.append(
                    f"{type(override.optimizer).__name__} {state} at lr {format_name_list(list(rates)) or 0}"
                )
        if self._reinitialized_names:
            lines.append(f"Newly initialized: {format_name_list(self._reinitialized_names)}")
        if lines:
            print_renderables(make_text("\n".join(lines)))


def print_late_changes(changes: Sequence[Change]) -> None:
    """Print changes that were unknown when the fit summary was printed."""
    for change in changes:
        is_inexact = change.section == INEXACT
        line = f"Not exact: {change.new}" if is_inexact else f"Changed since the checkpoint: {change}"
        print_renderables(make_text(line))
