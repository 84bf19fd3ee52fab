"""``ls``: print a table of the runs under a directory."""

import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.text import Text

from lightning_cfg.checkpoint.compare import ABSENT, format_value
from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.layout import COLUMN_GAP, align_columns, get_output_width, make_cell
from lightning_cfg.cli.commands.output import print_json, print_lines, print_warning, show_progress
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.reporting.run_listing import ListedRun, find_differing_settings, list_runs
from lightning_cfg.utils.key_paths import KeyPath, format_path

#: A title followed by one cell per run.
type Column = list[Text]

_MISSING = "-"


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("directory", metavar="DIR", nargs="?", default=".", help="a directory, or its URL")
    parser.add_argument("--sort", choices=list(_SORT_KEYS), default="best", help="the order of the runs")
    parser.add_argument("--all", action="store_true", help="also print the columns that exceed the terminal")
    parser.add_json_flag()


def run_command(arguments: Namespace) -> bool:
    """Print the runs, and return whether any could not be read."""
    with show_progress("Reading runs") as progress:
        runs, errors = list_runs(arguments.directory, progress)
    if not runs and not errors:
        raise CheckpointError(
            f"There is no .ckpt file in or below {arguments.directory}. Pass a directory that contains runs."
        )
    runs.sort(key=_get_name_key)
    runs.sort(key=_SORT_KEYS[arguments.sort])
    setting_paths = find_differing_settings(runs)
    if arguments.json:
        print_json([_make_json_data(run, setting_paths) for run in runs])
    elif runs:
        print_lines(_format_table(runs, setting_paths, arguments.all))
    for error in errors:
        print_warning(error)
    return bool(errors)


def _get_name_key(run: ListedRun) -> list[Any]:
    """Return a natural sort key, which puts ``version_2`` before ``version_10``."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", run.name))]


def _get_score_key(run: ListedRun) -> tuple[bool, str, float]:
    best = run.best
    if best is None or best.score is None or math.isnan(best.score):
        return True, "", 0
    return False, best.monitor, -best.score if best.mode == "max" else best.score


_SORT_KEYS: dict[str, Callable[[ListedRun], Any]] = {
    "best": _get_score_key,
    "name": _get_name_key,
    "step": lambda run: -(run.step or 0),
}


def _format_table(runs: list[ListedRun], setting_paths: list[KeyPath], show_all: bool) -> Iterator[Text]:
    """Yield the table. Columns that exceed the terminal are named or, with ``show_all``, printed below."""
    names = _make_column("run", [run.name for run in runs], "cyan")
    statuses = [run.status or _MISSING for run in runs]
    status_columns = [_make_column("status", statuses)] if any(run.status for run in runs) else []
    number_columns = [
        _make_column("step", [_MISSING if run.step is None else f"{run.step:,}" for run in runs])
    ]
    for monitor in dict.fromkeys(run.best.monitor for run in runs if run.best):
        scores = [run.best.score if run.best and run.best.monitor == monitor else None for run in runs]
        cells = [_MISSING if score is None else f"{score:#.5g}" for score in scores]
        number_columns.append(_make_column(monitor, cells, "green"))
    setting_columns = [
        _make_column(title, [_format_setting(run.settings.get(path, ABSENT)) for run in runs])
        for path, title in zip(setting_paths, _shorten_paths(setting_paths), strict=True)
    ]
    fixed_columns = [*number_columns, *status_columns]
    available_width = get_output_width() - _measure_column(names) + COLUMN_GAP
    first_table, *overflow_tables = _pack_columns(fixed_columns, setting_columns, available_width)
    rows = list(zip(names, *first_table, strict=True))
    yield from align_columns(rows, right_aligned=range(1, len(number_columns) + 1))
    if show_all:
        for columns in overflow_tables:
            yield from [Text(), *align_columns(list(zip(names, *columns, strict=True)))]
    elif overflow_tables:
        titles = [column[0].plain for columns in overflow_tables for column in columns]
        yield Text()
        yield make_cell(f"These differ too, and --all shows them: {format_name_list(titles, 12)}", "dim")


def _pack_columns(fixed_columns: list[Column], columns: list[Column], width: int) -> list[list[Column]]:
    """Distribute ``columns`` over tables of at most ``width`` by first fit, with wide columns last."""
    tables, table_widths = [list(fixed_columns)], [sum(map(_measure_column, fixed_columns))]
    for column in sorted(columns, key=lambda column: _measure_column(column) > width // 3):
        column_width = _measure_column(column)
        fitting_indices = (index for index, used in enumerate(table_widths) if used + column_width <= width)
        table_index = next(fitting_indices, len(tables))
        if table_index == len(tables):
            tables.append([])
            table_widths.append(0)
        tables[table_index].append(column)
        table_widths[table_index] += column_width
    return tables


def _make_column(title: str, values: list[str], style: str = "") -> Column:
    cells = (make_cell(value, "dim" if value == _MISSING else style) for value in values)
    return [make_cell(title, "bold"), *cells]


def _measure_column(column: Column) -> int:
    return COLUMN_GAP + max(cell.cell_len for cell in column)


def _format_setting(value: Any) -> str:
    if value is ABSENT:
        return _MISSING
    if isinstance(value, list):
        return f"[{', '.join(map(_format_setting, value))}]"
    return value if isinstance(value, str) and value else format_value(value)


def _shorten_paths(paths: list[KeyPath]) -> list[str]:
    """Format each path as its shortest unique suffix, such as ``lr`` for ``model.lr``."""
    suffix_counts = Counter(path[start:] for path in paths for start in range(len(path)))

    def shorten_path(path: KeyPath) -> str:
        # A list index, `class_path` and `_target_` are meaningless without the key before them.
        generic_indices = (
            index
            for index, key in enumerate(path)
            if isinstance(key, int) or key in ("class_path", "_target_")
        )
        suffixes = (path[start:] for start in reversed(range(next(generic_indices, len(path)))))
        return format_path(next((suffix for suffix in suffixes if suffix_counts[suffix] == 1), path))

    return list(map(shorten_path, paths))


def _make_json_data(run: ListedRun, setting_paths: list[KeyPath]) -> dict[str, Any]:
    return {
        "run": run.name,
        "checkpoint": run.checkpoint,
        "step": run.step,
        "best": run.best and run.best._asdict(),
        "status": run.status and run.status.value,
        "settings": {format_path(path): run.settings[path] for path in setting_paths if path in run.settings},
    }
