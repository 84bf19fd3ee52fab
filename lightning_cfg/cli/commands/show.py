"""``show``: print a checkpoint's progress, environment, model and settings."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.layout import highlight_yaml, make_cell, make_heading, render_indented
from lightning_cfg.cli.commands.origins import format_settings_with_origins
from lightning_cfg.cli.commands.output import print_json, print_lines
from lightning_cfg.cli.commands.paths import resolve_run_path
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.config.settings import iter_settings
from lightning_cfg.errors import format_name_list
from lightning_cfg.params.summary_table import make_summary_table
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.reporting.model_tree import ModelTree
from lightning_cfg.reporting.overview import RunOverview
from lightning_cfg.utils.key_paths import format_path

_DEFAULT_MAX_ROWS = 40


def add_arguments(parser: CommandParser) -> None:
    parser.add_run_argument()
    parser.add_argument("--explain", action="store_true", help="print each setting's file, line and template")
    parser.add_argument(
        "--depth",
        type=_parse_depth,
        help=f"levels of the model tree (default: as many as fit {_DEFAULT_MAX_ROWS} lines)",
    )
    parser.add_match_option("count and print")
    parser.add_json_flag()


def run_command(arguments: Namespace) -> None:
    overview = RunOverview.from_path(resolve_run_path(arguments.run))
    selection = overview.model.select_nodes(arguments.match) if arguments.match else None
    if arguments.json:
        print_json(_make_json_data(overview, selection))
    else:
        model_lines = _format_model(overview.model, selection, arguments.depth)
        print_lines([*_format_header(overview), *model_lines, *_format_settings(overview, arguments.explain)])


def _parse_depth(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _format_header(overview: RunOverview) -> Iterator[Text]:
    best = overview.best
    first_requirement, *other_requirements = overview.format_reload_requirements()
    rows = [
        ("Saved at", overview.format_progress()),
        ("Best", f"{best} in {best.checkpoint}" if best and best.checkpoint else best),
        *overview.format_environment().items(),
        ("Reload", first_requirement),
        *(("", requirement) for requirement in other_requirements),
    ]
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        if value:
            table.add_row(label, make_cell(value))
    yield make_cell(overview.display_path, "bold")
    yield from render_indented(table)


def _format_model(model: ModelTree, selection: set[ModelNode] | None, depth: int | None) -> Iterator[Text]:
    yield make_heading("Model", ", ".join(model.root.classes))
    yield make_cell(f"  {model.format_totals()}")
    if selection is not None:
        yield make_cell(f"  matched: {model.format_totals(selection)}")
    if model.uncounted_paths:
        yield make_cell(f"  not counted: {format_name_list(model.uncounted_paths, 4)}", "yellow")
    max_rows = None if depth else _DEFAULT_MAX_ROWS
    table = make_summary_table(model.root, max_rows=max_rows, depth=depth, only=selection)
    yield from render_indented(table, fit_width=False)


def _format_settings(overview: RunOverview, explain: bool) -> Iterator[Text]:
    if not overview.settings:
        return
    subtitle = "(the run recorded no origins)" if explain and not overview.origins else ""
    yield make_heading(overview.settings_title, subtitle)
    if explain:
        settings = ((format_path(keys), value) for keys, value in iter_settings(overview.settings))
        rows = ((path, value, overview.get_origin(path)) for path, value in settings)
        yield from format_settings_with_origins(rows, indent=2)
    else:
        yield highlight_yaml(dump_yaml(overview.settings), indent=2)


def _make_json_data(overview: RunOverview, selection: set[ModelNode] | None) -> dict[str, Any]:
    record, model = overview.record, overview.model
    parameters = model.list_parameters(selection)
    paths = {node: path for path, node in model.root.iter_paths()}
    return {
        "checkpoint": record.name,
        "epoch": record.epoch,
        "step": record.global_step,
        "best": overview.best and overview.best._asdict(),
        "config": overview.settings,
        "origins": {path: origin._asdict() for path, origin in overview.origins.items()},
        "environment": overview.environment,
        "reload": overview.reload_requirements,
        "model": {
            "class": next(iter(model.root.classes), None),
            "total": sum(node.total for node in parameters),
            "trainable": sum(node.trainable for node in parameters) if model.is_recorded else None,
            "uncounted": model.uncounted_paths,
            "ties": {alias.path: original.path for alias, original in model.list_ties()},
            "parameters": {
                paths[node]: {
                    "dtype": node.value.dtype,
                    "shape": node.value.shape,
                    "frozen": node.value.mode == "frozen" if model.is_recorded else None,
                }
                for node in parameters
            },
        },
    }
