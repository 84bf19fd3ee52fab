"""Print a command's output: styled and wrapped on a terminal, plain and unwrapped in a pipe."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import get_console
from rich.console import Console
from rich.text import Text

from lightning_cfg.cli.commands.layout import get_output_width, highlight_yaml, wrap_line
from lightning_cfg.utils.plain_data import to_plain_data
from lightning_cfg.utils.terminal import make_text, print_renderables


def print_lines(parts: Iterable[Text]) -> None:
    """Print ``parts`` to standard output, each starting a new line."""
    if get_console().is_terminal:
        width = get_output_width()
        lines = (line for part in parts for line in part.split(allow_blank=True))
        print_renderables(Text("\n").join(row for line in lines for row in wrap_line(line, width)))
    else:
        print("\n".join(part.plain for part in parts))


def print_message(message: str, style: str = "") -> None:
    """Print ``message`` to standard error."""
    Console(stderr=True).print(make_text(message, style), soft_wrap=True)


def print_warning(message: str) -> None:
    """Print ``message`` to standard error as a warning."""
    print_message(f"warning: {message}", "yellow")


def print_document(document: str) -> None:
    """Print ``document``: highlighted on a terminal, and byte for byte in UTF-8 otherwise."""
    if get_console().is_terminal:
        Console().print(highlight_yaml(document), soft_wrap=True)  # Unwrapped, so that it can be copied.
    elif hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(document.encode())
    else:
        sys.stdout.write(document)


def print_json(data: Any) -> None:
    """Print ``data`` as standard JSON, with NaN and infinity as strings."""
    print(json.dumps(to_plain_data(data, preprocess=_make_json_compatible), indent=2))


def _make_json_compatible(item: Any, _depth: int) -> Any:
    if isinstance(item, float) and not math.isfinite(item):
        return str(item)
    return list(item) if isinstance(item, set | tuple) else item


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], object] | None]:
    """Show a transient progress bar if standard error is a terminal. Yield its callback, or else None."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    from rich.progress import Progress  # Imported on use, to keep startup short.

    with Progress(console=console, transient=True) as progress:
        task_id = progress.add_task(description, total=None)
        yield lambda completed, total: progress.update(task_id, completed=completed, total=total)
