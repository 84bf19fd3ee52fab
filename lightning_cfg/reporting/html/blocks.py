"""Group a model's nodes into the nested blocks that the treemap and the tree view display."""

from dataclasses import dataclass, field, replace

from lightning_cfg.params.summary_table import format_count, make_summary_rows
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.reporting.model_tree import ModelTree

MAX_ROWS = 3000


@dataclass
class Block:
    """A module or parameter that represents ``repeat_count`` siblings of the same structure."""

    label: str
    node: ModelNode
    repeat_count: int = 1
    #: ``trainable``, ``frozen``, ``mixed``, or ``unknown`` if the checkpoint does not record it.
    state: str = "unknown"
    #: The other paths of the block, or of its direct parameters.
    tied_paths: list[str] = field(default_factory=list)
    children: "list[Block]" = field(default_factory=list)
    #: The parameters of a leaf module, which has no ``children``.
    parameters: "list[Block]" = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.node.total * self.repeat_count

    @property
    def size_label(self) -> str:
        size = format_count(self.node.total)
        return f"{self.repeat_count} \u00d7 {size}" if self.repeat_count > 1 else size

    @property
    def type_label(self) -> str:
        """The class name of a module, or the shape of a parameter."""
        return str(list(self.node.value.shape or ())) if self.node.is_parameter else self.node.class_name

    @property
    def state_label(self) -> str:
        return f"{format_count(self.node.trainable)} trainable" if self.state == "mixed" else self.state

    @property
    def contains_tie(self) -> bool:
        return bool(self.tied_paths) or any(child.total and child.contains_tie for child in self.children)

    def collapse_wrappers(self) -> "Block":
        """Return the end of a chain of only children, with a joined label such as ``lm.base_model.model``."""
        block = self
        while (
            len(block.children) == block.repeat_count == 1
            and not block.tied_paths
            and block.children[0].repeat_count == 1
        ):
            block = replace(block.children[0], label=f"{block.label}.{block.children[0].label}")
        return block


def build_blocks(model: ModelTree) -> Block:
    """Return the root block, with repeated siblings grouped and as many levels as ``MAX_ROWS`` allows."""
    tied_nodes: dict[ModelNode, list[ModelNode]] = {}
    for alias, original in model.list_ties():
        tied_nodes.setdefault(original, []).append(alias)
        tied_nodes[alias] = [original]

    def make_block(label: str, node: ModelNode, repeat_count: int = 1) -> Block:
        own_nodes = [node, *(child for child in node.children if child.is_parameter)]
        tied_paths = [tied.path for own in own_nodes for tied in tied_nodes.get(own, ())]
        return Block(
            label, node, repeat_count, _get_state(node) if model.is_recorded else "unknown", tied_paths
        )

    blocks = {model.root: make_block(model.root.class_name or "weights", model.root)}
    for row in make_summary_rows(model.root, max_rows=MAX_ROWS):
        node = row.node
        block = blocks[node] = make_block(row.label, node, row.repeats)
        blocks[node.parent or model.root].children.append(block)
        if node.alias_of is None and all(child.is_parameter for child in node.children):
            block.parameters = [make_block(child.name, child) for child in node.children[:MAX_ROWS]]
    return blocks[model.root]


def _get_state(node: ModelNode) -> str:
    return "trainable" if node.trainable == node.total else "mixed" if node.trainable else "frozen"
