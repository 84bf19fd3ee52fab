"""Format settings with their origins, for the ``--explain`` flag of ``show`` and ``resolve``."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.text import Text

from lightning_cfg.checkpoint.compare import format_value
from lightning_cfg.cli.commands.layout import get_output_width, join_or_wrap, make_cell
from lightning_cfg.config.nodes import Origin

_MAX_COMMENT_COLUMN = 64


def format_settings_with_origins(
    settings: Iterable[tuple[str, Any, Origin | None]], indent: int = 0
) -> Iterator[Text]:
    """Yield ``path = value  # file:line`` for each setting, with the comments aligned."""
    rows = [(_format_assignment(path, value, indent), origin) for path, value, origin in settings]
    origin_width = max((make_cell(origin).cell_len for _, origin in rows), default=0)
    assignment_width = max((assignment.cell_len for assignment, _ in rows), default=0)
    column = min(assignment_width + 2, get_output_width() - origin_width - 2, _MAX_COMMENT_COLUMN)
    for assignment, origin in rows:
        if origin is None:
            yield assignment
        else:
            template = f", from {origin.template}" if origin.template else ""
            comment = make_cell(f"# {origin}{template}", "dim")
            yield join_or_wrap(assignment, comment, min_column=column, indent=indent + 4)


def _format_assignment(path: str, value: Any, indent: int) -> Text:
    return Text.assemble(
        " " * indent, make_cell(path, "cyan"), " = ", make_cell(format_value(value)), overflow="fold"
    )
