"""Build the tree of a checkpoint's modules and parameters, for summaries and selectors. Imports no torch."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

from lightning_cfg.checkpoint.reader.checkpoint_file import StoredTensor
from lightning_cfg.checkpoint.reader.stored_values import get_item_bits
from lightning_cfg.checkpoint.reader.stored_weights import find_aliases, get_stored_weights
from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.errors import CheckpointError
from lightning_cfg.graph import nodes as graph
from lightning_cfg.graph.nodes import MAX_DEPTH, NodePath, format_node_path
from lightning_cfg.params.selector import Selector, SelectorLike
from lightning_cfg.params.summary_table import format_totals
from lightning_cfg.params.tree import ModelNode, accumulate_counts
from lightning_cfg.reflection.tensor_spec import TensorSpec

_PARAMETER_CLASSES = ("torch.nn.Parameter",)
_CONTAINER_KINDS = ("module", "list", "tuple", "dict", "object")


@dataclass
class ModelTree:
    """A stored model. The ``value`` of each parameter's node is its ``TensorSpec``."""

    root: ModelNode
    #: False if built from a bare ``state_dict``, which has no classes, buffer flags or ``requires_grad``.
    is_recorded: bool
    #: The paths of lazy parameters, and of objects that could not be recorded.
    uncounted_paths: list[str] = field(default_factory=list)

    def list_parameters(self, selection: Iterable[ModelNode] | None = None) -> list[ModelNode]:
        """Return the distinct parameters in ``selection``, or all of them, in the model's order."""
        selected = None if selection is None else {node.original for node in selection}
        return [
            node
            for node in self.root.list_depth_first()
            if node.is_parameter and node.alias_of is None and (selected is None or node in selected)
        ]

    def format_totals(self, selection: Iterable[ModelNode] | None = None) -> str:
        """Format the parameter counts of ``selection``, or of the whole model."""
        parameters = self.list_parameters(selection)
        total = sum(node.total for node in parameters)
        if not self.is_recorded:
            return f"{total:,} values in {len(parameters):,} tensors, buffers included"
        trainable = sum(node.trainable for node in parameters)
        byte_count = sum(node.total * get_item_bits(node.value.dtype) for node in parameters) // 8
        return format_totals(total, trainable, byte_count, not self.uncounted_paths)

    def list_ties(self) -> list[tuple[ModelNode, ModelNode]]:
        """Return each alias of a shared parameter or module, paired with its original."""
        return [
            (node, node.original)
            for node in self.root.list_depth_first()
            if node.alias_of and node.original.total and not (node.parent and node.parent.alias_of)
        ]

    def select_nodes(self, selector: SelectorLike) -> set[ModelNode]:
        """Return the nodes that ``selector`` matches."""
        return Selector(selector).select(self.root).nodes

    def select_keys(self, selector: SelectorLike, keys: Iterable[str]) -> set[str]:
        """Return the ``state_dict`` keys that ``selector`` matches. A buffer matches if its module does."""
        selection = self.select_nodes(selector)
        is_path_selected = {path: node in selection for path, node in self.root.iter_paths()}

        def is_key_selected(key: str) -> bool:
            while key and key not in is_path_selected:
                key = key.rpartition(".")[0]
            return is_path_selected.get(key, self.root in selection)

        return set(filter(is_key_selected, keys))


def build_model_tree(record: RunRecord) -> ModelTree:
    """Build the tree from the model graph of ``record`` or, if it has none, from its ``state_dict`` keys."""
    if record.graph and record.graph.root.kind == "module":
        tree = _GraphTreeBuilder(record.graph.root).build_tree()
    else:
        tree = _build_tree_from_keys(get_stored_weights(record.contents), record.name)
    accumulate_counts(tree.root)
    return tree


def _count_elements(spec: TensorSpec) -> tuple[int, int]:
    """Return the total and trainable element counts of a parameter."""
    total = 0 if spec.shape is None else math.prod(spec.shape)
    return total, 0 if spec.mode == "frozen" else total


def _build_tree_from_keys(weights: Mapping[str, StoredTensor], file_name: str) -> ModelTree:
    containers: dict[NodePath, ModelNode] = {(): ModelNode("", ())}
    aliases = find_aliases(weights)
    leaves: dict[str, ModelNode] = {}
    for key, tensor in weights.items():
        *segments, name = key.split(".")
        if len(segments) > MAX_DEPTH:
            raise CheckpointError(
                f"{file_name} has a weight nested {len(segments):,} levels deep; the limit is {MAX_DEPTH}."
            )
        parent = containers[()]
        for end in range(1, len(segments) + 1):
            if (path := tuple(segments[:end])) not in containers:
                containers[path] = ModelNode(path[-1], (), parent)
            parent = containers[path]
        if key in aliases:
            parent.add_alias(name, leaves[aliases[key]])
        else:
            spec = TensorSpec(tensor.dtype, tensor.shape, "")
            leaf = leaves[key] = ModelNode(name, (), parent, spec, True)
            leaf.total, leaf.trainable = _count_elements(spec)
    return ModelTree(containers[()], is_recorded=False)


class _GraphTreeBuilder:
    """Visits registered children before plain attributes, as the serializer does, so references resolve."""

    def __init__(self, root: graph.Node) -> None:
        nodes = graph.get_distinct_nodes(root)
        self._root = root
        self._specs = {node: TensorSpec.parse(node.head) for node in nodes if node.kind == "tensor"}
        self._counts = {node: _count_elements(spec) for node, spec in self._specs.items()}
        self._parameter_containers = graph.find_containing_nodes(
            root, lambda node: node in self._specs and self._specs[node].is_parameter
        )
        # A repeated block is one graph node, so its children are filtered once.
        self._children = {node: list(self._iter_children(node)) for node in nodes if node.kind != "tensor"}
        self._tree = ModelTree(ModelNode("", (root.head,)), is_recorded=True)
        self._nodes_by_path: dict[NodePath, ModelNode] = {(): self._tree.root}
        self._pending_attributes: deque[tuple[graph.Node, ModelNode, NodePath]] = deque()

    def build_tree(self) -> ModelTree:
        self._add_children(self._root, self._tree.root, ())
        while self._pending_attributes:
            self._add_node(*self._pending_attributes.popleft(), is_registered=False)
        return self._tree

    def _iter_children(self, source: graph.Node) -> Iterator[tuple[str, graph.Node, bool]]:
        """Yield the name, node and registration flag of each child that can contain a parameter."""
        for (name, child), role in zip_longest(source.items(), source.roles):
            is_registered = role in (graph.PARAMETER, graph.SUBMODULE)
            if is_registered or (child in self._parameter_containers and name != graph.NEW):
                yield name, child, is_registered

    def _add_children(self, source: graph.Node, node: ModelNode, path: NodePath) -> None:
        for name, child, is_registered in self._children[source]:
            if is_registered:
                self._add_node(child, node, (*path, name), node.registered)
            else:
                self._pending_attributes.append((child, node, (*path, name)))

    def _add_node(self, source: graph.Node, parent: ModelNode, path: NodePath, is_registered: bool) -> None:
        kind, name = source.kind, path[-1]
        if kind == "tensor":
            node = ModelNode(name, _PARAMETER_CLASSES, parent, self._specs[source], True, is_registered)
            self._nodes_by_path[path] = node
            node.total, node.trainable = self._counts[source]
            if node.value.shape is None:
                self._tree.uncounted_paths.append(format_node_path(path))
        elif kind in _CONTAINER_KINDS:
            node = ModelNode(name, (source.head or kind,), parent, None, False, is_registered)
            self._nodes_by_path[path] = node
            if kind in ("list", "tuple"):
                node.length = len(source.children)
            self._add_children(source, node, path)
        elif kind == "ref":
            if original := self._nodes_by_path.get(graph.resolve_reference(path, source.head)):
                parent.add_alias(name, original)
        elif kind == "opaque":
            self._tree.uncounted_paths.append(format_node_path(path))
