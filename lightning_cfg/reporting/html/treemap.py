"""Lay out blocks as an ordered treemap of nested flex containers, which the browser scales to any width."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from lightning_cfg.reporting.html.blocks import Block

# Pixel sizes at the page's full width. They determine only the split direction and the recursion depth.
_WIDTH, _HEIGHT = 1080, 440
_HEADER_HEIGHT, _GROUP_PADDING = 28, 12
_MIN_GROUP_SIDE = 44
_MIN_SPLIT_AREA, _LARGE_PARAMETER_AREA = 60, 20_000
_MAX_UNMERGED_BLOCKS = 8


@dataclass
class Tile:
    """One element of the treemap.

    ``across`` and ``down`` arrange their children, ``group`` adds a header to them, and ``leaf`` has none.
    """

    kind: Literal["across", "down", "group", "leaf"]
    #: The tile's fraction of its parent's area.
    share: float
    children: "Sequence[Tile]" = ()
    #: None for a split, and for a leaf that merges several small blocks.
    block: Block | None = None
    css_classes: Sequence[str] = ()
    tooltip: str = ""


def lay_out_treemap(root: Block) -> list[Tile]:
    """Return the top-level tiles for the children of ``root``."""
    blocks = _drop_empty_blocks(root.children)
    return [_split_blocks(blocks, _WIDTH, _HEIGHT, 1)] if blocks else []


def _drop_empty_blocks(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.total]


def _split_blocks(blocks: list[Block], width: float, height: float, share: float) -> Tile:
    """Split ``blocks`` recursively into two halves of similar size, along the longer side."""
    if len(blocks) == 1:
        return _make_block_tile(blocks[0].collapse_wrappers(), width, height, share)
    if width * height < _MIN_SPLIT_AREA and len(blocks) > _MAX_UNMERGED_BLOCKS:
        states = {block.state for block in blocks}
        state = "mixed" if len(states) > 1 else states.pop()
        return Tile("leaf", share, css_classes=[state], tooltip=f"{len(blocks):,} small blocks")
    cumulative = list(accumulate(block.total for block in blocks))
    middle = bisect(cumulative, cumulative[-1] / 2)
    candidates = {max(middle, 1), min(middle + 1, len(blocks) - 1)}
    split_index = min(candidates, key=lambda index: abs(2 * cumulative[index - 1] - cumulative[-1]))
    first_share = cumulative[split_index - 1] / cumulative[-1]
    halves = ((blocks[:split_index], first_share), (blocks[split_index:], 1 - first_share))
    if width >= 1.3 * height:
        return Tile(
            "across", share, [_split_blocks(half, width * part, height, part) for half, part in halves]
        )
    return Tile("down", share, [_split_blocks(half, width, height * part, part) for half, part in halves])


def _make_block_tile(block: Block, width: float, height: float, share: float) -> Tile:
    # A leaf module is one tile, unless its parameters differ in state or several of them are large.
    large_parameter_count = sum(
        width * height * parameter.total > _LARGE_PARAMETER_AREA * block.node.total
        for parameter in block.parameters
    )
    shows_parameters = block.state == "mixed" or large_parameter_count > 1
    children = _drop_empty_blocks(
        block.parameters if block.parameters and shows_parameters else block.children
    )
    css_classes = ["tied"] * bool(block.tied_paths) + ["repeated"] * (block.repeat_count > 1)
    tooltip = _format_tooltip(block)
    if children and min(width, height - _HEADER_HEIGHT) >= _MIN_GROUP_SIDE:
        content = _split_blocks(children, width - _GROUP_PADDING, height - _HEADER_HEIGHT, 1)
        return Tile("group", share, [content], block, css_classes, tooltip)
    if children and block.state == "mixed":  # Too small for a header, but the trainable part must be visible.
        return Tile("down", share, [_split_blocks(children, width, height, 1)], block, css_classes, tooltip)
    return Tile(
        "leaf", share, (), block, [block.state, "tied"] if block.contains_tie else [block.state], tooltip
    )


def _format_tooltip(block: Block) -> str:
    node = block.node
    state = "" if block.state == "unknown" else f", {block.state_label}"
    lines = [f"{node.path}  {node.class_name}", f"{node.total:,}{state}"]
    if block.repeat_count > 1:
        lines.append(f"the first of {block.repeat_count} identical blocks")
    return "\n".join([*lines, *(f"tied to {path}" for path in block.tied_paths)])
