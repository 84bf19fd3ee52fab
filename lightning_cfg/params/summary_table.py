"""Summarize a tree of names as a short table in which repeated blocks are grouped. Imports no torch."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import attrgetter
from string import digits
from typing import TYPE_CHECKING

from rich.text import Text

from lightning_cfg.params.tree import ModelNode
from lightning_cfg.utils.terminal import make_text

if TYPE_CHECKING:
    from rich.table import Table

MAX_DEPTH = 32

_GET_COMPARED_FIELDS = attrgetter("classes", "total", "trainable", "registered", "alias_of")
_WHITESPACE_TO_SPACES = str.maketrans("\n\t", "  ")


@dataclass(frozen=True)
class Row:
    """One row of a summary table.

    Attributes:
        guide: The tree lines that precede the label.
        label: The names of the grouped siblings, such as ``0-11``.
        node: The first of the grouped siblings.
        repeats: The number of grouped siblings.
        depth: 0 for a child of the root.
    """

    guide: str
    label: str
    node: ModelNode
    repeats: int
    depth: int


def make_summary_table(
    root: ModelNode,
    *,
    max_rows: int | None = 12,
    depth: int | None = None,
    only: Collection[ModelNode] | None = None,
) -> "Table":
    """Return a table of names, classes, sizes and remarks, for a tree with accumulated counts.

    Args:
        root: The root of the tree. It has no row.
        max_rows: The table shows as many levels as fit in this number of rows. None means no limit.
        depth: The maximum number of levels.
        only: The nodes to show, with their ancestors. By default, all.
    """
    from rich.table import Table  # Imported on use, to keep the CLI's startup short.

    rows = make_summary_rows(root, max_rows=max_rows, depth=depth, only=only)
    cells = [_make_cells(row) for row in rows[:max_rows]]
    if omitted_count := len(rows) - len(cells):
        cells.append((_make_cell(f"and {omitted_count:,} more", "dim"), Text(), Text(), Text()))
    column_indices = [index for index in range(4) if any(row_cells[index] for row_cells in cells)]
    table = Table.grid(padding=(0, 2))
    for index in column_indices:
        # Rich narrows the columns without `no_wrap` first, so a narrow terminal truncates the class.
        table.add_column(no_wrap=index != 1, justify="right" if index == 2 else "left")
    for row_cells in cells:
        table.add_row(*(row_cells[index] for index in column_indices))
    return table


def make_summary_rows(
    root: ModelNode,
    *,
    max_rows: int | None = None,
    depth: int | None = None,
    only: Collection[ModelNode] | None = None,
) -> list[Row]:
    """Return the rows for ``make_summary_table``. The first level is complete even beyond ``max_rows``."""
    builder = _RowBuilder(root, only)
    max_level_count = min(depth or MAX_DEPTH, MAX_DEPTH)
    if max_rows is None:
        return list(builder.iter_rows(root, max_level_count))
    rows = list(builder.iter_rows(root, 1))
    for level_count in range(2, max_level_count + 1):
        deeper_rows = list(islice(builder.iter_rows(root, level_count), max_rows + 1))
        if len(deeper_rows) > max_rows or len(deeper_rows) == len(rows):
            break
        rows = deeper_rows
    return rows


def format_totals(total: int, trainable: int, byte_count: int, complete: bool = True) -> str:
    """Format counts as in ``124,439,808 total · 7.09M trainable · 117M frozen · 498 MB``."""
    parts = [f"{total:,} total" if complete else f"at least {total:,}"]
    if trainable == total:
        parts.append("all trainable")
    else:
        parts += [f"{format_count(trainable)} trainable", f"{format_count(total - trainable)} frozen"]
    return " · ".join([*parts, _format_with_unit(byte_count, (" B", " kB", " MB", " GB", " TB"))])


def format_count(count: int) -> str:
    """Format ``count`` with three significant digits, as in ``7.09M``."""
    return _format_with_unit(count, ("", "K", "M", "B", "T"))


class _RowBuilder:
    def __init__(self, root: ModelNode, only: Collection[ModelNode] | None) -> None:
        self._root = root
        self._visible_nodes = None if only is None else _add_ancestors(only)
        self._groups_by_parent: dict[ModelNode, list[list[ModelNode]]] = {}

    def iter_rows(
        self, parent: ModelNode, level_count: int, depth: int = 0, indent: str = ""
    ) -> Iterator[Row]:
        if parent not in self._groups_by_parent:
            self._groups_by_parent[parent] = self._group_siblings(self._list_visible_children(parent))
        groups = self._groups_by_parent[parent]
        for group in groups:
            branch, continuation = (
                ("", "") if not depth else ("└ ", "  ") if group is groups[-1] else ("├ ", "│ ")
            )
            yield Row(indent + branch, _format_label(group), group[0], len(group), depth)
            if depth + 1 < level_count:
                yield from self.iter_rows(group[0], level_count, depth + 1, indent + continuation)

    def _list_visible_children(self, node: ModelNode) -> list[ModelNode]:
        children = node.children if node.alias_of is None else []
        visible = [child for child in children if self._visible_nodes is None or child in self._visible_nodes]
        is_complete_layer = len(visible) == len(children) and all(child.is_parameter for child in children)
        if is_complete_layer and node is not self._root:  # Rows for its weight and bias would add nothing.
            return []
        return [child for child in visible if child.total or _contains_parameter(child)]

    def _group_siblings(self, siblings: list[ModelNode]) -> list[list[ModelNode]]:
        """Group the siblings that have equal subtrees, and names that differ only in a trailing number."""
        stems = [node.name.rstrip(digits) for node in siblings]
        stem_counts = Counter(stems)
        groups: dict[Hashable, list[ModelNode]] = {}
        for stem, node in zip(stems, siblings, strict=True):
            subtree_key = self._make_subtree_key(node) if stem_counts[stem] > 1 else None
            groups.setdefault((stem, subtree_key), []).append(node)
        return list(groups.values())

    def _make_subtree_key(self, root: ModelNode) -> Hashable:
        nodes = root.list_breadth_first()
        visibility = (
            () if self._visible_nodes is None else tuple(map(self._visible_nodes.__contains__, nodes))
        )
        return tuple(map(_GET_COMPARED_FIELDS, nodes)), tuple([node.name for node in nodes[1:]]), visibility


def _add_ancestors(nodes: Collection[ModelNode]) -> set[ModelNode]:
    result: set[ModelNode] = set()
    for node in nodes:
        result.update(list(takewhile(lambda ancestor: ancestor not in result, node.iter_to_root())))
    return result


def _contains_parameter(root: ModelNode) -> bool:
    return any(node.is_parameter or node.original.total for node in root.list_breadth_first())


def _make_cells(row: Row) -> tuple[Text, Text, Text, Text]:
    name = _make_cell(row.guide + row.label)
    name.stylize("dim", 0, len(row.guide))
    multiplier = f"{row.repeats} x " if row.repeats > 1 else ""
    return (
        name,
        _make_cell(row.node.class_name, "dim"),
        _make_cell(multiplier + format_count(row.node.total) if row.node.total else ""),
        _make_cell(_format_remarks(row.node), "cyan" if row.node.registered else "yellow"),
    )


def _make_cell(content: str, style: str = "") -> Text:
    cell = make_text(content.translate(_WHITESPACE_TO_SPACES), style)
    cell.no_wrap, cell.overflow = True, "ellipsis"
    return cell


def _format_label(group: list[ModelNode]) -> str:
    names = [node.name for node in group]
    if len(names) <= 2:
        return ", ".join(names)
    numbers = [name[len(name.rstrip(digits)) :] for name in names]
    if all(numbers) and int(numbers[-1]) - int(numbers[0]) == len(names) - 1:
        return f"{names[0]}-{numbers[-1]}"
    return f"{names[0]}, {names[1]} … {names[-1]}"


def _format_remarks(node: ModelNode) -> str:
    remarks = [] if node.registered else ["unregistered"]
    if node.trainable < node.total:
        remarks.append(f"{format_count(node.trainable)} trainable" if node.trainable else "frozen")
    tied_originals = (child.alias_of for child in node.children if child.is_parameter)
    if original := node.alias_of or next(filter(None, tied_originals), None):
        segments = original.path.split(".")
        remarks.append(f"shares {'…' if len(segments) > 2 else ''}{'.'.join(segments[-2:]) or 'the model'}")
    return ", ".join(remarks)


def _format_with_unit(number: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.4g}{units[-1]}"
