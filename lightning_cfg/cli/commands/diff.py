"""``diff``: print the differences between two runs or config files."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from lightning_cfg.checkpoint.compare import ABSENT, Change, diff, format_value, group_repeated_blocks
from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.layout import (
    align_columns,
    get_output_width,
    join_or_wrap,
    make_cell,
    make_heading,
)
from lightning_cfg.cli.commands.output import print_json, print_lines, show_progress
from lightning_cfg.cli.commands.paths import resolve_run_path
from lightning_cfg.config.files import is_config_file
from lightning_cfg.errors import LightningCfgError
from lightning_cfg.reporting.overview import RunOverview, group_changes_by_section
from lightning_cfg.reporting.weight_diff import TensorChange, WeightDiff, diff_weights
from lightning_cfg.utils.filesystem import strip_credentials

_VALUE_INDENT = 6


def add_arguments(parser: CommandParser) -> None:
    for name, metavar in (("old", "A"), ("new", "B")):
        parser.add_argument(name, metavar=metavar, help="a checkpoint, a run directory or a config file")
    parser.add_argument("--weights", action="store_true", help="also compare the tensors' values")
    parser.add_match_option("with --weights, compare")
    parser.add_json_flag()


def run_command(arguments: Namespace) -> bool:
    """Print the differences, and return whether there are any."""
    paths = [
        path if is_config_file(path) else resolve_run_path(path) for path in (arguments.old, arguments.new)
    ]
    if arguments.weights and (config_path := next(filter(is_config_file, paths), None)):
        raise LightningCfgError(
            f"The config file {config_path} has no weights. Pass two runs, or omit --weights."
        )
    if arguments.match and not arguments.weights:
        raise LightningCfgError("--match selects the weights to compare. Add --weights.")
    sides = [path if is_config_file(path) else RunOverview.from_path(path) for path in paths]
    changes = diff(*(side if isinstance(side, str) else side.record for side in sides))
    weights = None
    if arguments.weights:
        with show_progress("Comparing weights") as progress:
            weights = diff_weights(paths[0], paths[1], match=arguments.match, progress=progress)
    if arguments.json:
        print_json(_make_json_data(changes, weights))
    else:
        print_lines(_format_differences(sides, changes, weights))
    return bool(changes or (weights and (weights.moved or weights.unmatched)))


def _format_differences(
    sides: list[str | RunOverview], changes: list[Change], weights: WeightDiff | None
) -> Iterator[Text]:
    for prefix, style, side in zip(("---", "+++"), ("red", "green"), sides, strict=True):
        if isinstance(side, str):
            yield make_cell(f"{prefix} {strip_credentials(side)}", style)
        else:
            summary = side.format_progress_and_score()
            path_cell = make_cell(f"{prefix} {side.display_path}", style)
            yield join_or_wrap(path_cell, make_cell(summary and f"({summary})", "dim"))
    for title, section in group_changes_by_section(changes).items():
        yield make_heading(title)
        yield from map(_format_change, section)
    if weights:
        yield from _format_weights(weights)
    elif not changes:
        has_config_file = any(isinstance(side, str) for side in sides)
        hint = "" if has_config_file else " The weights were not compared: add --weights."
        yield Text(f"\nNo differences.{hint}")


def _format_change(change: Change) -> Text:
    path = Text.assemble("  ", make_cell(change.path, "cyan"), ":")
    old = make_cell(format_value(change.old), "red")
    new = Text.assemble(("-> ", "dim"), make_cell(format_value(change.new), "green"))
    if _VALUE_INDENT + old.cell_len + 1 + new.cell_len <= get_output_width():
        return join_or_wrap(path, Text.assemble(old, " ", new), indent=_VALUE_INDENT)
    return Text("\n" + " " * _VALUE_INDENT).join([path, old, new])


def _format_weights(weights: WeightDiff) -> Iterator[Text]:
    counts = {
        "moved": len(weights.moved),
        "unchanged": len(weights.unchanged),
        "without a match": len(weights.unmatched),
    }
    yield make_heading(
        "Weights", " · ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    )
    groups: dict[tuple[str, ...], list[TensorChange]] = {}
    for change in weights.moved:
        pattern = tuple("" if segment.isdecimal() else segment for segment in change.name.split("."))
        groups.setdefault(pattern, []).append(change)
    rows = [[Text(title, "dim") for title in ("relative", "largest", "tensor")]]
    for group in sorted(groups.values(), key=lambda group: -max(_get_sort_key(c.relative) for c in group)):
        ratios = sorted((change.relative for change in group), key=_get_sort_key)
        ratio_range = " to ".join(dict.fromkeys(map(_format_ratio, (ratios[0], ratios[-1]))))
        largest = max((change.largest for change in group), key=_get_sort_key)
        names = ", ".join(_group_names([change.name for change in group]))
        rows.append([Text(ratio_range), Text(f"{largest:.3g}"), make_cell(names, "cyan")])
    if groups:
        yield from align_columns(rows, right_aligned=(0, 1), indent=2)
    for name in _group_names(weights.unmatched):
        yield Text.assemble(("  without a match: ", "yellow"), make_cell(name), overflow="fold")


def _group_names(names: list[str]) -> list[str]:
    """Merge the names of numbered blocks into ranges such as ``h.{0-47}.weight``."""
    differences = ((tuple(name.split(".")), ABSENT, ABSENT) for name in names)
    return [change.path for change in group_repeated_blocks("", differences)]


def _get_sort_key(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _format_ratio(ratio: float) -> str:
    if not math.isfinite(ratio):
        return str(ratio)
    return f"{100 * ratio:.3g}%" if ratio < 9.995 else f"{ratio:.3g}x"


def _make_json_data(changes: list[Change], weights: WeightDiff | None) -> dict[str, Any]:
    return {
        "changes": [
            {key: value for key, value in change._asdict().items() if value is not ABSENT}
            for change in changes
        ],
        "weights": weights and {**weights._asdict(), "moved": [change._asdict() for change in weights.moved]},
    }
