"""Print to the terminal without interpreting markup or control characters in user-supplied text."""

import re
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.text import Text

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def make_text(value: object, style: str = "") -> Text:
    """Convert ``value`` to literal text, with control characters escaped."""
    escaped = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(value))
    return Text(escaped, style=style, overflow="fold")


def print_renderables(*renderables: RenderableType, stderr: bool = False) -> None:
    """Print ``renderables`` with markup, emoji codes and highlighting disabled."""
    Console(stderr=stderr, markup=False, emoji=False, highlight=False).print(*renderables)


def print_panel(title: str, rows: Iterable[tuple[str, RenderableType]]) -> None:
    """Print a panel with a column of labels and a column of values."""
    from rich.panel import Panel  # Imported on use, to keep the CLI's startup short.
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, make_text(value) if isinstance(value, str) else value)
    print_renderables(
        Panel(table, title=make_text(title, "bold"), title_align="left", border_style="dim", expand=False)
    )
