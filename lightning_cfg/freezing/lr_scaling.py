"""Scale the learning rate of some parameters without changing the optimizer's groups.

For the duration of one update, each group is split into one group per scale. Schedulers, loggers, checkpoints
and ``training_step`` see only the original groups.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_cfg.errors import ParameterError

type _ParamGroup = dict[str, Any]

# These read only the first group, or copy settings to an inner optimizer by group index.
_UNSUPPORTED_OPTIMIZERS = {"LBFGS", "ZeroRedundancyOptimizer"}


def check_supports_lr_scale(optimizer: Optimizer) -> None:
    """Raise ``ParameterError`` if the groups of ``optimizer`` cannot be split during a step."""
    if (
        _UNSUPPORTED_OPTIMIZERS.intersection(base.__name__ for base in type(optimizer).__mro__)
        or not hasattr(optimizer, "_optimizer_step_pre_hooks")
        or any(group.get("lr") is None for group in optimizer.param_groups)
    ):
        raise ParameterError(
            f"{type(optimizer).__name__} cannot use different learning rates within a parameter group. "
            "Remove lr_scale from Freeze(unfreeze=...), or use another optimizer."
        )


class LearningRateScaler:
    """Step hooks that multiply each parameter's learning rate by its entry in ``scales_by_id``."""

    def __init__(self, optimizer: Optimizer, scales_by_id: Mapping[int, float]) -> None:
        self._optimizer = optimizer
        self._scales_by_id = scales_by_id
        # By group index: the parameter list, its length, and its partition by scale.
        self._partition_cache: dict[int, tuple[list[Tensor], int, dict[float, list[Tensor]]]] = {}
        self._active_splits: list[tuple[_ParamGroup, list[_ParamGroup]]] = []
        self._hook_handles = [
            optimizer.register_step_pre_hook(self._prepare_step),
            optimizer.register_step_post_hook(lambda *_: self._merge_groups()),
        ]

    def remove_hooks(self) -> None:
        """Stop scaling, and restore the original groups."""
        self._merge_groups()
        for handle in self._hook_handles:
            handle.remove()

    def _prepare_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._split_groups()
            return None

        # Lightning's closure runs `training_step`, which may read or set a learning rate.
        def run_closure_then_split() -> Any:
            self._merge_groups()
            loss = closure()
            self._split_groups()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": run_closure_then_split}
        return (args[0], run_closure_then_split, *args[2:]), kwargs

    def _split_groups(self) -> None:
        if not self._active_splits:
            groups = self._optimizer.param_groups
            self._active_splits = [
                (group, self._split_group(index, group)) for index, group in enumerate(groups)
            ]
            groups[:] = [subgroup for _, subgroups in self._active_splits for subgroup in subgroups]

    def _merge_groups(self) -> None:
        if self._active_splits:
            self._optimizer.param_groups[:] = [group for group, _ in self._active_splits]
            for group, subgroups in self._active_splits:
                # Some optimizers store a step count in the group.
                group.update({**subgroups[0], "params": group["params"], "lr": group["lr"]})
            self._active_splits = []

    def _split_group(self, index: int, group: _ParamGroup) -> list[_ParamGroup]:
        parameters = group["params"]
        cached_parameters, cached_length, partition = self._partition_cache.get(index, ([], 0, {}))
        if cached_parameters is not parameters or cached_length != len(parameters):
            partition = {}
            for parameter in parameters:
                partition.setdefault(self._scales_by_id.get(id(parameter), 1.0), []).append(parameter)
            self._partition_cache[index] = parameters, len(parameters), partition
        if partition.keys() <= {1.0}:
            return [group]
        return [{**group, "params": subset, "lr": group["lr"] * scale} for scale, subset in partition.items()]
