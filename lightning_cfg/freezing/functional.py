"""Freeze and unfreeze any module, without a Trainer."""

from collections.abc import Collection
from dataclasses import dataclass

from lightning_cfg.errors import ParameterError, SelectorError, emit_warning, format_name_list
from lightning_cfg.freezing import freeze_state
from lightning_cfg.freezing.targets import FreezeTargets, collect_targets
from lightning_cfg.integration.parallel_wrappers import (
    count_unsynchronized_parameters,
    expose_optimizer_parameters,
    refresh_fsdp2_dtypes,
)
from lightning_cfg.params.frozen_method import restore_frozen_methods
from lightning_cfg.params.scan import scan_model
from lightning_cfg.params.selector import Selection, Selector, SelectorLike, select_all
from lightning_cfg.params.tree import ModelNode


@dataclass(frozen=True)
class Changed:
    """The result of ``freeze`` or ``unfreeze``.

    Attributes:
        params: The paths of the parameters whose ``requires_grad`` changed.
        statistics: The paths of the norm layers whose running statistics were frozen or unfrozen.
        ties: A message for each name that was affected only through a tied weight.
    """

    params: tuple[str, ...]
    statistics: tuple[str, ...]
    ties: tuple[str, ...]


def freeze(model: object, match: SelectorLike | None = None, *, freeze_stats: bool = True) -> Changed:
    """Disable the gradients of the selected parameters, and freeze the statistics of selected norm layers.

    Args:
        model: A module, or any object that holds modules.
        match: A selector. By default, the whole model.
        freeze_stats: Whether selected norm layers keep and use their running statistics. They stay in eval
            mode after ``model.train()``, and weight averaging does not reset them.

    Returns:
        The paths of what changed.

    Raises:
        SelectorError: If ``match`` is malformed, or one of its terms matches nothing that can be frozen.
        ParameterError: If a selected lazy norm layer is uninitialized, or FSDP has flattened the parameters.

    Example:
        >>> freeze(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), "[0]").params
        ('0.weight', '0.bias')
    """
    expose_optimizer_parameters(model)
    with scan_model(model) as scan:
        selection = select_freezable(scan.root, None if match is None else Selector(match))
        selected = collect_targets(scan.root, include_statistics=freeze_stats).filter_by_node(
            selection.get_originals()
        )
        targets = selected.filter_by_state(frozen=False)
        targets.check_initialized()
        if selection.ties:
            emit_warning(format_tie_warning(selection.ties))
        freeze_state.record_on_modules(targets, targets.freeze())
        # A layer that a fit left frozen has no overrides yet.
        norms = FreezeTargets(statistics=selected.statistics)
        fit_records = freeze_state.get_fit_records(norms)
        freeze_state.record_on_modules(norms.filter_by_path(fit_records), fit_records)
        for target in norms.statistics:
            restore_frozen_methods(target.owner)
        for target in targets.statistics:
            target.owner.eval()
    refresh_fsdp2_dtypes(model)
    return _summarize_changes(targets, selection)


def unfreeze(model: object, match: SelectorLike | None = None, *, force: bool = False) -> Changed:
    """Undo ``freeze``, or the ``Freeze`` callback, for the selected parameters and norm layers.

    What the model froze by other means, such as a LoRA base, stays frozen, unless a term of the selector
    matches only such parameters.

    Args:
        model: A module, or any object that holds modules.
        match: A selector. By default, the whole model.
        force: Whether to also unfreeze what the model froze by other means.

    Returns:
        The paths of what changed.

    Raises:
        SelectorError: If ``match`` is malformed, or one of its terms matches nothing that can be frozen.
        ParameterError: If DDP wrapped the model while a selected parameter was frozen.

    Example:
        >>> unfreeze(nn.Linear(2, 2).requires_grad_(False), force=True).params
        ('weight', 'bias')
    """
    expose_optimizer_parameters(model)
    with scan_model(model) as scan:
        selection = select_freezable(scan.root, None if match is None else Selector(match))
        selected = collect_targets(scan.root).filter_by_node(selection.get_originals())
        targets = selected.filter_by_state(frozen=True)
        saved_settings = freeze_state.get_fit_records(targets) | freeze_state.get_module_records(targets)
        model_frozen_paths = set() if force else targets.get_paths().difference(saved_settings)
        if model_frozen_paths:
            targets = targets.filter_by_path(find_paths_to_unfreeze(selected, selection, model_frozen_paths))
        _check_ddp_allows_unfreezing(model, targets)
        if selection.ties:
            emit_warning(format_tie_warning(selection.ties))
        if model_frozen_paths and not targets:
            emit_warning(
                "unfreeze() changed nothing, because the model itself froze "
                f"{format_name_list(sorted(model_frozen_paths), 3)}. Select only those, or pass force=True."
            )
        targets.unfreeze(saved_settings)
        freeze_state.delete_records(targets)
    refresh_fsdp2_dtypes(model)
    return _summarize_changes(targets, selection)


def select_freezable(root: ModelNode, selector: Selector | None) -> Selection:
    """Evaluate ``selector``, and raise ``SelectorError`` if a term matches nothing that can be frozen."""
    if selector is None:
        return select_all(root)
    selection = selector.select(root)
    for nodes in filter(None, selection.nodes_by_term):
        if not any(node.is_parameter or hasattr(node.value, "running_mean") for node in nodes):
            matches = [
                f"{node.path} ({node.class_name})" for node in root.list_depth_first() if node in nodes
            ]
            raise SelectorError(
                f"The selector {str(selector)!r} matches {format_name_list(matches, 3)}, "
                "with nothing to freeze."
            )
    return selection


def find_paths_to_unfreeze(
    targets: FreezeTargets, selection: Selection, model_frozen_paths: Collection[str]
) -> set[str]:
    """Return the selected paths except ``model_frozen_paths``, unless a term matches only such parameters."""
    paths: set[str] = set()
    for nodes in selection.nodes_by_term:
        term_targets = targets.filter_by_node(selection.get_originals(nodes))
        is_explicit = all(target.path in model_frozen_paths for target in term_targets.parameters)
        paths |= term_targets.get_paths().difference(() if is_explicit else model_frozen_paths)
    return paths


def format_tie_warning(ties: Collection[str]) -> str:
    """Return the warning for a selector that matches a tied weight by only some of its names."""
    return (
        f"Weights are tied: {format_name_list(list(ties), 4)}. If that is intended, select all their names."
    )


def _check_ddp_allows_unfreezing(model: object, targets: FreezeTargets) -> None:
    parameters = targets.get_parameters_by_path()
    if parameters and count_unsynchronized_parameters(model, parameters.values()):
        raise ParameterError(
            f"DDP wrapped the model while {format_name_list(list(parameters), 3)} were frozen, so it would "
            "not average their gradients and the ranks would diverge. Use Freeze(unfreeze=...), or unfreeze "
            "the inner module and wrap it again."
        )


def _summarize_changes(targets: FreezeTargets, selection: Selection) -> Changed:
    return Changed(
        tuple(target.path for target in targets.parameters),
        tuple(target.layer_path for target in targets.statistics),
        tuple(selection.ties),
    )
