"""Predict what `load` needs in order to rebuild a serialized model."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from lightning_cfg.errors import GraphError, format_name_list
from lightning_cfg.graph.formats.document import check_limits
from lightning_cfg.graph.nodes import NAMING_KINDS, find_nodes, format_node_path, get_distinct_nodes
from lightning_cfg.graph.serializer import SerializedGraph
from lightning_cfg.graph.trust.audit import TrustPolicy
from lightning_cfg.reflection.allowlist import get_importable_module
from lightning_cfg.reflection.codes import format_omission
from lightning_cfg.reflection.stored_names import MAIN_MODULE, split_module_name

# `load` imports these itself.
_PROVIDED_PACKAGES = frozenset(
    {"lightning", "lightning_cfg", "torch", "transformers", *sys.stdlib_module_names}
)


class ReloadRequirements(NamedTuple):
    """What ``load`` needs.

    Attributes:
        blockers: The path and the message of each value that cannot be rebuilt.
        trusted: The entries for ``trusted=``.
        imports: The modules to import first.
        missing_values: The omitted values that inference reads, each with its description.
    """

    blockers: list[tuple[str, str]]
    trusted: list[str]
    imports: list[str]
    missing_values: list[str]

    def format_summary(self) -> str:
        """Return the text of the fit summary's row."""
        if self.blockers:
            return f"only with into=, because of {format_name_list([path for path, _ in self.blockers])}"
        text = f"load(path, trusted={self.trusted!r})" if self.trusted else "load(path)"
        if self.imports:
            text += f", after importing {', '.join(self.imports)}"
        if self.missing_values:
            text += f"; inference then needs {format_name_list(self.missing_values)}"
        return text

    def list_warnings(self) -> list[str]:
        """Return the warnings for the user."""
        warnings = []
        if self.blockers:
            lines = format_name_list(self._format_blockers(), separator="\n  ")
            warnings.append(
                f"load() cannot rebuild this model from a checkpoint alone, only with into=:\n  {lines}"
            )
        if self.missing_values:
            warnings.append(
                f"The inference code reads {format_name_list(self.missing_values)}, which checkpoints "
                "omit. A loaded model raises an error on that read, until the attribute is assigned."
            )
        return warnings

    def to_section(self) -> dict[str, list[str]]:
        """Return the checkpoint section."""
        return {"obstacles": self._format_blockers(), "trusted": self.trusted, "imports": self.imports}

    def _format_blockers(self) -> list[str]:
        return [f"{path}: {message}" for path, message in self.blockers]


def find_reload_requirements(
    serialized: SerializedGraph, dropped_paths: Sequence[str] = ()
) -> ReloadRequirements:
    """Audit ``serialized`` as ``load`` does. ``dropped_paths`` are the weights that the checkpoint lacks."""
    graph = serialized.graph
    nodes = get_distinct_nodes(graph.root)
    audit = TrustPolicy(()).audit_graph(graph, serialized.symbols)
    problems = [problem for problem in audit.problems.values() if not problem.trusted_entry]
    blockers = [(format_node_path(problem.path), problem.message) for problem in problems]
    try:
        check_limits(list(nodes))
    except GraphError as error:
        blockers.append(("its size", str(error)))
    blockers += [
        (
            format_node_path(path),
            f"its class {node.head} is defined inside a function. Define it at the top level of a module, "
            "or pass the class itself in trusted=[...].",
        )
        for node, path in nodes.items()
        if node.kind in NAMING_KINDS and "<locals>" in node.head
    ]
    if dropped_paths:
        message = f"the model keeps {format_name_list(dropped_paths)} out of its checkpoints."
        blockers.append(("its filtered weights", message))

    names = {node.head for node in nodes if node.kind in NAMING_KINDS}
    modules = {split_module_name(name)[0] for name in names if not get_importable_module(name)}
    # `load` imports the module of a trusted name, and importing a module imports its packages.
    modules -= {split_module_name(name)[0] for name in audit.trusted_entries} - {MAIN_MODULE}
    modules -= {module.rpartition(".")[0] for module in modules}
    imports = {graph.main or MAIN_MODULE if module == MAIN_MODULE else module for module in modules}
    missing_values = [
        f"{format_node_path(path)} ({format_omission(node.head)})"
        for path, node in find_nodes(graph.root, {"omitted"})
        if node.children and node.children[0].head == "lightning_cfg.make.omitted_value"
    ]
    return ReloadRequirements(
        blockers,
        audit.trusted_entries,
        sorted(name for name in imports if name.partition(".")[0] not in _PROVIDED_PACKAGES),
        missing_values,
    )
