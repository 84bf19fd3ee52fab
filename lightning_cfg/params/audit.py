"""Find the parameters that would not be trained or saved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.console import RenderableType
from torch import nn
from torch.optim import Optimizer

from lightning_cfg.errors import ParameterError, format_name_list
from lightning_cfg.params.counting import count_scan
from lightning_cfg.params.optimizers import get_parameter_ids
from lightning_cfg.params.scan import ModelScan, scan_model
from lightning_cfg.params.selector import Selector
from lightning_cfg.params.summary_table import make_summary_table
from lightning_cfg.params.tree import ModelNode, accumulate_counts


class Findings(NamedTuple):
    """The paths of the parameters that ``ParamAudit`` reports.

    Attributes:
        unregistered: Not tracked by torch.
        unoptimized: Trainable, but in no optimizer.
        without_gradient: Trainable and in an optimizer, but without a gradient on any rank in the first step.
    """

    unregistered: tuple[str, ...] = ()
    unoptimized: tuple[str, ...] = ()
    without_gradient: tuple[str, ...] = ()


class ParameterAuditor:
    """The audit of one fit. It reads gradients on request, and attaches nothing to the model.

    Args:
        model: The model, with its outermost wrapper.
        allow: A selector for the parameters to exempt.
        max_rows: The maximum number of rows in the summary table.
        gather: A collective that returns every rank's value.

    Attributes:
        counts: The counts at construction.
        findings: The results so far.
        has_gradients: Whether ``record_gradients`` has been called.
    """

    def __init__(
        self, model: nn.Module, allow: Selector | None, max_rows: int, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._allow = allow
        self._gather = gather
        with scan_model(model) as scan:
            self.counts = count_scan(scan)
            accumulate_counts(scan.root)
            self._table = make_summary_table(scan.root, max_rows=max_rows) if max_rows else None
            if allow is not None:
                allow.select(scan.root)  # Report a misspelled name now, instead of after the first batch.
            unregistered = _list_unregistered(scan)
            self.findings = Findings(tuple(node.path for node in unregistered))
        # A teacher that was trained earlier in this process still has its last gradients.
        self._initial_gradients = {id(node.value): _get_gradient_version(node) for node in unregistered}
        self.has_gradients = False
        self._unregistered_nodes: list[ModelNode] = []
        self._registered_nodes: list[ModelNode] = []
        self._frozen_nodes: list[ModelNode] = []
        self._nodes_without_gradient: list[ModelNode] = []

    def make_summary_rows(self) -> dict[str, RenderableType]:
        """Return the rows of the fit summary, by label."""
        counts = self.counts
        rows: dict[str, RenderableType] = {"Parameters": str(counts)}
        if self._table is not None and self._table.row_count:
            rows[""] = self._table
        if len(counts.by_dtype) > 1:
            rows["Dtypes"] = " · ".join(f"{count:,} {dtype}" for dtype, count in counts.by_dtype.items())
        if counts.lazy:
            rows["Lazy"] = f"not counted: {format_name_list(counts.lazy, 4)}"
        if self.findings.unregistered:
            rows["Unregistered"] = (
                f"{counts.unregistered:,}: {format_name_list(self.findings.unregistered, 4)}"
            )
        return rows

    def record_gradients(self, model: nn.Module) -> None:
        """Record which parameters have a gradient. Call after a backward pass, before ``zero_grad``."""
        if not self.has_gradients:
            self.has_gradients = True
            self._collect_parameters(model)  # A new scan, because the first forward pass may create some.
        # `toggle_optimizer` temporarily freezes other optimizers' parameters, so flags are read each time.
        self._frozen_nodes = [node for node in self._frozen_nodes if not node.value.requires_grad]
        self._nodes_without_gradient = [
            node for node in self._nodes_without_gradient if node.value.grad is None
        ]

    def check_unregistered_gradients(self) -> None:
        """Raise ``ParameterError`` on every rank if an unregistered parameter has a new gradient on any."""
        local_remedies = {
            node.path: _format_remedy(node)
            for node in self._unregistered_nodes
            if _get_gradient_version(node) not in (None, self._initial_gradients.get(id(node.value)))
        }
        remedies = {
            path: remedy for by_path in self._gather(local_remedies) for path, remedy in by_path.items()
        }
        if remedies:
            paths = format_name_list(list(remedies), 6)
            distinct_remedies = list(dict.fromkeys(remedies.values()))
            raise ParameterError(
                f"These parameters have gradients but are not registered: {paths}. "
                "They are missing from parameters() and checkpoints, and are neither moved to the device "
                f"nor averaged across ranks. {'. '.join(distinct_remedies[:3])}. If they should not train, "
                "freeze them; if this is intended, list them in ParamAudit(allow=...)."
            )

    def find_untrained(self, optimizers: Sequence[Optimizer], stepped: Sequence[Optimizer]) -> list[str]:
        """Complete ``findings``, and return a warning message for each kind. Call on every rank.

        Args:
            optimizers: All optimizers.
            stepped: The optimizers that have stepped. Only their parameters are expected to have a gradient.
        """
        frozen = set(self._frozen_nodes)
        optimized_ids, stepped_ids = get_parameter_ids(*optimizers), get_parameter_ids(*stepped)
        unoptimized = [
            node.path
            for node in self._registered_nodes
            if node not in frozen and id(node.value) not in optimized_ids
        ]
        paths_by_rank = self._gather(
            [
                node.path
                for node in self._nodes_without_gradient
                if node not in frozen and id(node.value) in stepped_ids
            ]
        )
        common_paths = set(paths_by_rank[0]).intersection(*paths_by_rank)
        without_gradient = [path for path in paths_by_rank[0] if path in common_paths]
        self.findings = Findings(self.findings.unregistered, tuple(unoptimized), tuple(without_gradient))
        problems = [
            (unoptimized, "are in no optimizer", "Add them in configure_optimizers"),
            (without_gradient, "got no gradient in the first step", "Use them in the loss"),
        ]
        return [
            f"These trainable parameters {problem}: {format_name_list(paths, 6)}. "
            f"{remedy}, freeze them, or list them in ParamAudit(allow=...)."
            for paths, problem, remedy in problems
            if paths
        ]

    def _collect_parameters(self, model: nn.Module) -> None:
        scan = ModelScan(model)
        allowed = set() if self._allow is None else self._allow.select(scan.root).get_originals()
        self._unregistered_nodes = [node for node in _list_unregistered(scan) if node not in allowed]
        self._registered_nodes = self._frozen_nodes = self._nodes_without_gradient = [
            node for node in scan.parameter_nodes if node.registered and node not in allowed
        ]


def _list_unregistered(scan: ModelScan) -> list[ModelNode]:
    """Return the nodes of the unregistered parameters, in pre-order."""
    nodes = {node for node in scan.parameter_nodes if not node.registered}
    return [node for node in scan.root.list_depth_first() if node in nodes] if nodes else []


def _get_gradient_version(node: ModelNode) -> tuple[int, int] | None:
    gradient = node.value.grad
    return None if gradient is None else (id(gradient), gradient._version)


def _format_remedy(parameter_node: ModelNode) -> str:
    nodes = [node for node in parameter_node.iter_to_root() if node is parameter_node or not node.registered]
    outermost = nodes[-1]
    if outermost.is_parameter or isinstance(outermost.value, nn.Module):
        return f"Register {outermost.path} by assigning it to an attribute of a module"
    item_type = "Module" if any(isinstance(node.value, nn.Module) for node in nodes) else "Parameter"
    if outermost.length is not None:
        return f"Make {outermost.path} an nn.{item_type}List"
    if isinstance(outermost.value, dict):
        return f"Make {outermost.path} an nn.{item_type}Dict"
    return f"Make {outermost.path} ({outermost.class_name}) an nn.Module"
