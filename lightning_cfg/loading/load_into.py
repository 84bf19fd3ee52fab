"""Adapt a stored graph to a model that the caller built, for ``load(into=...)``."""

import re
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_cfg.checkpoint.compare import Change, UnquotedName, compare_graphs
from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.graph.builder import DataSource
from lightning_cfg.graph.format_1 import to_format_1
from lightning_cfg.graph.nodes import (
    ATTRIBUTE,
    BUFFER,
    PARAMETER,
    SLOT,
    SPECIAL,
    SUBMODULE,
    TRANSIENT_BUFFER,
    Graph,
    Node,
    NodeInterner,
    NodePath,
    find_containing_nodes,
    format_node_path,
    resolve_reference,
)
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.trust.audit import AuditResult, TrustPolicy
from lightning_cfg.params.wrappers import strip_wrappers, unwrap_module
from lightning_cfg.reflection.module_classes import HOOK_ATTRIBUTES, get_original_class, is_runtime_hook
from lightning_cfg.snapshot.model_record import serialize_model

_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential)


class AdaptedGraph(NamedTuple):
    """A graph that can be applied to the caller's model, with its audit."""

    graph: Graph
    audit: AuditResult
    #: The differences between the caller's model and the stored graph.
    changes: list[Change]
    #: The caller's values that are kept, by path.
    kept_values: dict[NodePath, Any]


def adapt_graph(
    graph: Graph,
    model: nn.Module,
    trust: TrustPolicy,
    symbols: dict[str, Any],
    stored_values: dict[NodePath, Any],
    record: RunRecord,
) -> AdaptedGraph:
    """Substitute the caller's classes, and the caller's values for those that cannot be built.

    The substituted values are added to ``stored_values``.
    """
    model = unwrap_module(model)
    changes = _compare_with_model(model, graph, record)
    audit = trust.audit_graph(graph, symbols)
    adapter = _GraphAdapter(graph.root, audit, stored_values)
    adapted = Graph(adapter.adapt_module(graph.root, model, ()))
    if adapter.unmatched_messages:
        raise CheckpointError(
            f"The model given as into= does not match {record.name}:\n  "
            + format_name_list(adapter.unmatched_messages, separator="\n  ")
            + "\nTo load only the weights that match, use warm_start or checkpoint.from_pretrained."
        )  # fmt: skip
    resolved_symbols = {name: symbol for name, symbol in audit.symbols.items() if symbol is not None}
    audit = trust.audit_graph(adapted, {**resolved_symbols, **adapter.classes})
    problems = {node: problem for node, problem in audit.problems.items() if node not in adapter.caller_nodes}
    return AdaptedGraph(
        adapted, AuditResult(audit.symbols, problems), changes + adapter.hook_changes, adapter.kept_values
    )


def _compare_with_model(model: nn.Module, graph: Graph, record: RunRecord) -> list[Change]:
    serialized = serialize_model(model, Redactor())
    root = serialized.graph.root
    if record.format_version == 1:
        versions = record.environment.get("versions")
        python_version = str(versions.get("python")) if isinstance(versions, dict) else ""
        if re.match(r"3\.[0-9]{1,2}\.", python_version):
            root = to_format_1(serialized, python_version)
    return compare_graphs(root, graph.root, across_classes=True)


class _GraphAdapter:
    def __init__(self, root: Node, audit: AuditResult, stored_values: dict[NodePath, Any]) -> None:
        self._root = root
        self._audit = audit
        self._stored_values = stored_values
        self._unbuildable_nodes = find_containing_nodes(
            root, lambda node: node in audit.problems or node.kind == "omitted"
        )
        self._nodes_with_references = find_containing_nodes(root, lambda node: node.kind == "ref")
        self._interner = NodeInterner()
        self._replaced_paths: set[NodePath] = set()
        self.classes: dict[str, type] = {}
        self.caller_nodes: set[Node] = set()
        self.kept_values: dict[NodePath, Any] = {}
        self.unmatched_messages: list[str] = []
        self.hook_changes: list[Change] = []

    def adapt_module(self, node: Node, module: nn.Module, path: NodePath) -> Node:
        cls = get_original_class(type(module))
        head = f"the caller's {cls.__qualname__} {id(cls)}"
        self.classes[head] = cls
        members = [
            (key, role, self._adapt_member(child, module, (*path, key), role))
            for (key, child), role in zip(node.items(), node.roles, strict=True)
            if role != SPECIAL
        ]
        members += self._find_added_members(node, module, path)
        self._compare_hooks(node, module, path)
        keys, roles, children = zip(*members, strict=True) if members else ((), (), ())
        adapted = self._interner.make_node("module", head, keys, children, "".join(roles))
        # The class is the caller's choice, but the file still may not replace its methods.
        if not any(
            role in (ATTRIBUTE, SLOT) and child.kind != "blob" and callable(getattr(cls, key, None))
            for key, role, child in members
        ):
            self.caller_nodes.add(adapted)
        return adapted

    def _adapt_member(self, node: Node, module: nn.Module, path: NodePath, role: str) -> Node:
        key = path[-1]
        child = module._modules.get(key)
        if role == SUBMODULE and node.kind == "module":
            recorded = self._audit.symbols.get(node.head)
            # If the stored class exists and differs, the child was replaced. A missing class has moved.
            if child is not None and (
                recorded is get_original_class(type(unwrap_module(child))) or node in self._audit.problems
            ):
                return self.adapt_module(node, unwrap_module(child), path)
            return node
        lacks_data = node.kind == "tensor" and path not in self._stored_values
        if (
            node in self._unbuildable_nodes or lacks_data or self._refers_to_replaced(node, path)
        ) and _has_member(module, key):
            return self._keep_value(getattr(module, key), path)
        return node

    def _find_added_members(
        self, node: Node, module: nn.Module, path: NodePath
    ) -> list[tuple[str, str, Node]]:
        """Return the members that the caller's module registers and the graph lacks."""
        members = []
        for role, registry in (
            (PARAMETER, module._parameters),
            (BUFFER, module._buffers),
            (SUBMODULE, module._modules),
        ):
            for key, value in registry.items():
                # Pruning and `parametrize` move a weight, and leave something else under its name.
                if node.get(key) or node.get("parametrizations", key):
                    continue
                is_transient = key in module._non_persistent_buffers_set
                has_weights = bool(value.state_dict()) if isinstance(value, nn.Module) else value is not None
                if has_weights and not is_transient:
                    self.unmatched_messages.append(
                        f"{format_node_path((*path, key))} has no weights in the checkpoint."
                    )
                # A class's code may now need a new child. A container's members are only state.
                elif role != SUBMODULE or type(module) not in _CONTAINERS:
                    member_role = TRANSIENT_BUFFER if is_transient else role
                    members.append((key, member_role, self._keep_value(value, (*path, key))))
        return members

    def _compare_hooks(self, node: Node, module: nn.Module, path: NodePath) -> None:
        """Compare the numbers of hooks, because their keys differ between processes."""
        for name in filter(lambda name: name.endswith("_hooks") and vars(module).get(name), HOOK_ATTRIBUTES):
            hook_count = sum(not is_runtime_hook(hook) for hook in vars(module)[name].values())
            recorded = node.get(name)
            if recorded and recorded.kind == "ref":  # The dict was first serialized through a hook handle.
                recorded = self._root.get(*resolve_reference((*path, name), recorded.head))
            if hook_count and recorded is None:
                self.kept_values[(*path, name)] = vars(module)[name]
            elif recorded and (table := recorded.get("0")) and hook_count != len(table.children):
                counts = (UnquotedName(f"{count} hook(s)") for count in (hook_count, len(table.children)))
                self.hook_changes.append(Change("attributes", format_node_path((*path, name)), *counts))

    def _keep_value(self, value: Any, path: NodePath) -> Node:
        self._replaced_paths.add(path)
        self._stored_values[path] = self.kept_values[path] = value
        return (
            self._interner.make_value(None)
            if value is None
            else self._interner.make_node("blob", "the caller's value")
        )

    def _refers_to_replaced(self, node: Node, path: NodePath) -> bool:
        if node.kind == "ref":
            target = resolve_reference(path, node.head)
            return any(target[:length] in self._replaced_paths for length in range(len(target)))
        return node in self._nodes_with_references and any(
            self._refers_to_replaced(child, (*path, key)) for key, child in node.items()
        )


def _has_member(module: nn.Module, key: str) -> bool:
    return any(
        key in members for members in (vars(module), module._parameters, module._buffers, module._modules)
    )


def make_in_place_source(read: DataSource, model: nn.Module, device: torch.device | None) -> DataSource:
    """Return a source that keeps the caller's devices and parameter objects, which an optimizer may hold."""
    named_tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    tensors_by_name = {strip_wrappers(name): tensor for name, tensor in named_tensors}
    default_device = device or next(
        (tensor.device for _, tensor in named_tensors if not tensor.is_meta), None
    )
    reused_ids: set[int] = set()

    def read_into(path: NodePath, node: Node) -> Any:
        value = read(path, node)
        if node.kind != "tensor" or value is None:
            return value
        existing_tensor = tensors_by_name.get(".".join(path))
        value = value.detach().to(
            default_device
            if device or existing_tensor is None or existing_tensor.is_meta
            else existing_tensor.device
        )
        if (
            type(existing_tensor) is not nn.Parameter
            or existing_tensor.is_meta
            or id(existing_tensor) in reused_ids
            or existing_tensor.shape != value.shape
        ):
            return value
        reused_ids.add(id(existing_tensor))
        existing_tensor.grad = None
        existing_tensor.data = value
        return existing_tensor

    return read_into
