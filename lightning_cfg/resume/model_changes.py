"""Compare the model at the start of two fits, and adapt the saved weights to accepted changes."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from lightning_cfg.checkpoint.compare import Change, UnquotedName, compare_graphs
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.nodes import (
    BUFFER,
    PARAMETER,
    SUBMODULE,
    Graph,
    Node,
    NodeInterner,
    NodePath,
    find_containing_nodes,
    format_node_path,
    get_distinct_nodes,
)
from lightning_cfg.params.traversal import iter_modules
from lightning_cfg.params.wrappers import strip_wrappers
from lightning_cfg.reflection.module_classes import get_original_class
from lightning_cfg.reflection.tensor_spec import TensorSpec
from lightning_cfg.resume.change_policy import (
    INCIDENTAL,
    STRUCTURE,
    TRAINING,
    ClassName,
    TensorDescription,
    classify_user_setting,
    expand_path,
)
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path, parse_path

#: The class of each module and the shape of each registered tensor, by name.
ModelLayout = dict[str, str]

# These change no shape, but change what the same weights compute.
_STRUCTURAL_ATTRIBUTES = frozenset(
    {"dilation", "n_head", "n_heads", "nhead", "num_attention_heads", "num_heads", "stride"}
)
_COMPARED_AS_ARGUMENTS = ("_hparams", "_hparams_initial", "_hparams_name")
_FUNCTION_METADATA = frozenset({"__annotate__", "__annotations__", "__type_params__"})
_MAX_STORED_ITEMS = {"list": 8, "dict": 32}
_SAVED_ROLES = (PARAMETER, BUFFER, SUBMODULE)
# Stored in checkpoints and compared on resume.
_LAZY, _HOOK_HANDLE_CODE = "lazy", "a hook's handle"
#: The section of a change of `requires_grad`, as `compare_graphs` reports it.
FROZEN = "frozen"


@defer_garbage_collection()
def get_model_layout(model: nn.Module) -> ModelLayout:
    """Return the layout of ``model``. Unlike a graph, it is cheap enough to compute at every save."""
    layout: ModelLayout = {}
    class_names: dict[type, str] = {}
    for path, module in iter_modules(model):
        if (cls := type(module)) not in class_names:
            class_names[cls] = get_original_class(cls).__name__
        layout[path] = class_names[cls]
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                layout[f"{path}.{key}" if path else key] = _format_shape(tensor)
    return layout


def find_layout_changes(start: ModelLayout, new_value: ModelLayout) -> dict[str, str | None]:
    """Return the entries that changed during a fit, through lazy layers, pruning or replaced modules."""
    if start == new_value:
        return {}
    return {
        name: new_value.get(name) for name in {**start, **new_value} if start.get(name) != new_value.get(name)
    }


def summarize_graph(root: Node) -> Node:
    """Replace each collection that may contain training data with its checksum."""
    interner = NodeInterner()
    nodes_with_modules = find_containing_nodes(root, lambda node: node.kind in ("module", "ref"))

    changed: dict[Node, Node] = {}
    for node in get_distinct_nodes(root):
        if placeholder := _get_placeholder(node, is_data=node not in nodes_with_modules):
            changed[node] = interner.make_node("omitted", placeholder)
        else:
            changed[node] = interner.replace_children(
                node, tuple([changed[child] for child in node.children])
            )
    return changed[root]


def _get_placeholder(node: Node, is_data: bool) -> str | None:
    """Return the text that replaces ``node`` in the stored graph, or None to keep the node."""
    if node.kind == "object" and node.head.endswith(".RemovableHandle"):
        return _HOOK_HANDLE_CODE  # Its id depends on the number of hooks that the process has registered.
    if is_data and node.kind in _MAX_STORED_ITEMS:
        only_numbers = all(child.kind == "value" and type(child.head) is not str for child in node.children)
        if len(node.children) > _MAX_STORED_ITEMS[node.kind] or (node.kind == "list" and not only_numbers):
            return (
                f"{node.kind} of {len(node.children)} #{zlib.crc32(dump_document(Graph(node)).encode()):08x}"
            )
    return None


def compare_models(
    old: Node, new: Node, already_changed: Collection[str], *, is_format_1: bool
) -> list[Change]:
    """Return the classified changes between two summarized graphs.

    ``already_changed`` contains the paths that the saved fit changed while it ran and that have the same
    layout in this model. They are not changes.
    """
    old, moves = _follow_moved_classes(old, new)
    changes = [
        Change(INCIDENTAL, format_path(["classes", name]), *class_names)
        for name, class_names in moves.items()
    ]
    for change in compare_graphs(old, new, across_classes=True):
        segments = () if change.path == format_node_path(()) else parse_path(change.path)
        paths = list(expand_path(format_path(segments)))
        if any(segment in _COMPARED_AS_ARGUMENTS for segment in segments):
            continue
        if all(".".join(path) in already_changed for path in paths):
            continue
        if is_format_1 and _is_unknown_in_format_1(old, paths[0]):
            continue
        named = change._replace(path=format_path(["model", *segments]), section=TRAINING)
        if change.section == FROZEN:
            changes.append(named._replace(section=FROZEN))
        elif _is_structural(old, new, paths[0], change.section):
            before, after = (
                _label_value(value, root.get(*paths[0]))
                for value, root in ((change.old, old), (change.new, new))
            )
            changes.append(Change(STRUCTURE, named.path, before, after))
        elif not all(".".join(path[:-1]) in already_changed for path in paths):
            # A module that the saved fit replaced, such as a lazy layer, has no comparable attributes.
            changes.append(classify_user_setting(named))
    return changes


def _is_unknown_in_format_1(old: Node, path: NodePath) -> bool:
    """Return whether format 1 could not store the value, or its presence depends on the Python version."""
    node = old.get(*path)
    return (node is not None and node.kind == "opaque") or not _FUNCTION_METADATA.isdisjoint(path)


def _label_value(value: Any, node: Node | None) -> Any:
    """Give the description of a module or a tensor the type that identifies it as one."""
    label_class = {"module": ClassName, "tensor": TensorDescription}.get(node.kind) if node else None
    return label_class(value) if label_class else value


def _is_structural(old: Node, new: Node, path: NodePath, section: str) -> bool:
    if not path or path[-1] in _STRUCTURAL_ATTRIBUTES:
        return True
    before, after = old.get(*path), new.get(*path)
    if before and after and before.kind == after.kind == "tensor":
        old_value, new_value = TensorSpec.parse(before.head), TensorSpec.parse(after.head)
        if (old_value.shape, old_value.is_parameter) == (new_value.shape, new_value.is_parameter):
            return False  # Only the dtype differs, and loading converts it.
    return section == STRUCTURE and (_is_saved(old, path) or _is_saved(new, path))


def _is_saved(root: Node, path: NodePath) -> bool:
    """Return whether ``path`` is a registered member. A tensor in a plain attribute is not structure."""
    parent = root.get(*path[:-1])
    index = parent.get_index(path[-1]) if parent and parent.kind == "module" else None
    return parent is not None and index is not None and parent.roles[index] in _SAVED_ROLES


def _follow_moved_classes(old: Node, new: Node) -> tuple[Node, dict[str, tuple[UnquotedName, UnquotedName]]]:
    """Rename the classes of ``old`` that only moved to another module, and return the moves too.

    A library upgrade moves classes, and so does running a script with ``-m``.
    """
    before, after = ({n.head for n in get_distinct_nodes(root) if n.kind == "module"} for root in (old, new))
    arrived = {name.rpartition(".")[2]: name for name in sorted(after - before)}
    moved = {
        name: arrived[short]
        for name in sorted(before - after)
        if (short := name.rpartition(".")[2]) in arrived
    }
    if not moved:
        return old, {}

    def rename_node(node: Node) -> Node:
        if node.kind != "module" or node.head not in moved:
            return node
        return Node(node.kind, moved[node.head], node.keys, node.children, node.roles)

    moves = {
        old_value.rpartition(".")[2]: (UnquotedName(old_value), UnquotedName(new_value))
        for old_value, new_value in moved.items()
    }
    return NodeInterner().rewrite_nodes(old, rename_node), moves


def adapt_state_dict(model: nn.Module, saved: dict[str, Any], is_rebuilt: Callable[[str], bool]) -> list[str]:
    """Adapt ``saved`` to ``model`` in place, and return the names of the tensors that it cannot supply.

    Keys are matched through wrappers, and pruning is applied again. Weights are added or dropped only where
    ``is_rebuilt`` is true, so loading still rejects any other mismatch.
    """
    _restore_pruning(model, saved)
    live = model.state_dict(keep_vars=True)
    live_names = {strip_wrappers(key): key for key in live.keys() - saved.keys()}
    for key in saved.keys() - live.keys():
        if renamed := live_names.get(strip_wrappers(key)):
            saved[renamed] = saved.pop(key)
    reinitialized_names = []
    for key in [key for key in {**saved, **live} if is_rebuilt(strip_wrappers(key))]:
        if key not in live:
            del saved[key]
        elif key not in saved or _format_shape(live[key]) not in (_format_shape(saved[key]), _LAZY):
            saved[key] = live[key]
            reinitialized_names.append(strip_wrappers(key))
    return reinitialized_names


def _restore_pruning(model: nn.Module, saved: Mapping[str, Any]) -> None:
    masked = [key.removesuffix("_mask") for key in saved if key.endswith("_mask")]
    pruned = [strip_wrappers(key).rpartition(".") for key in masked if f"{key}_orig" in saved]
    modules = dict(iter_modules(model)) if pruned else {}
    for path, _, name in pruned:
        if path in modules and modules[path]._parameters.get(name) is not None:
            prune.identity(modules[path], name)  # type: ignore[no-untyped-call]


def make_coverage_predicate(structure: Iterable[Change]) -> Callable[[str], bool]:
    """Return a predicate that is true for the name of a tensor at or below one of the changes."""
    changed = {".".join(path[1:]) for change in structure for path in expand_path(change.path)}

    def is_covered(name: str) -> bool:
        while name and name not in changed:
            name = name.rpartition(".")[0]
        return name in changed

    return is_covered


def _format_shape(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    return _LAZY if nn.parameter.is_lazy(value) else str(list(value.shape))
