"""Render the HTML report from its Jinja2 templates."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lightning_cfg.checkpoint.compare import ABSENT, diff, format_value
from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.config.settings import get_child_settings
from lightning_cfg.errors import format_name_list
from lightning_cfg.params.summary_table import format_count
from lightning_cfg.reporting.html.blocks import MAX_ROWS, build_blocks
from lightning_cfg.reporting.html.treemap import lay_out_treemap
from lightning_cfg.reporting.overview import RunOverview, group_changes_by_section
from lightning_cfg.utils.filesystem import PathLike, resolve_filesystem
from lightning_cfg.utils.key_paths import format_path
from lightning_cfg.utils.terminal import make_text

_SIGNATURE = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="lightning-cfg">'


def render_report(record: RunRecord | RunOverview, other: RunRecord | RunOverview | None = None) -> str:
    """Render a self-contained HTML document about a run.

    Args:
        record: The run, as ``read_snapshot`` returns it.
        other: A second run. The report then lists the differences from ``record`` to ``other``.

    Returns:
        The document. It contains no script and loads no resource.

    Raises:
        CheckpointError: A section of a record is malformed.

    Example:
        >>> page = render_report(read_snapshot("runs/baseline"), read_snapshot("runs/wide"))
        >>> Path("report.html").write_text(page, encoding="utf-8")
    """
    return _SIGNATURE + _render_template("document.html", record, other)


def render_inline(record: RunRecord | RunOverview, other: RunRecord | RunOverview | None = None) -> str:
    """Render the report as one HTML element, for a notebook or another page.

    Args:
        record: The run, as ``read_snapshot`` returns it.
        other: A second run. The report then lists the differences from ``record`` to ``other``.

    Returns:
        A ``<div>`` whose styles affect nothing outside it.

    Raises:
        CheckpointError: A section of a record is malformed.

    Example:
        >>> IPython.display.HTML(render_inline(read_snapshot("runs/baseline"), read_snapshot("runs/wide")))
    """
    return _render_template("report.html", record, other)


def is_report(path: PathLike) -> bool:
    """Return whether the file at ``path`` starts like the result of ``render_report``."""
    signature = _SIGNATURE.encode()
    try:
        filesystem, filesystem_path = resolve_filesystem(path)
        return bool(
            filesystem.isfile(filesystem_path)
            and filesystem.head(filesystem_path, len(signature)) == signature
        )
    except (ImportError, OSError, ValueError):
        return False


def _render_template(
    name: str, record: RunRecord | RunOverview, other: RunRecord | RunOverview | None
) -> str:
    run, other_run = _to_overview(record), other and _to_overview(other)
    root = build_blocks(run.model)
    changes = group_changes_by_section(diff(run.record, other_run.record)) if other_run else {}
    template = _get_environment().get_template(name)
    return template.render(run=run, other=other_run, changes=changes, root=root, tiles=lay_out_treemap(root))


def _to_overview(run: RunRecord | RunOverview) -> RunOverview:
    return run if isinstance(run, RunOverview) else RunOverview.from_record(run)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        finalize=_escape_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(ABSENT=ABSENT, MAX_ROWS=MAX_ROWS)
    environment.filters.update(
        child_settings=get_child_settings,
        format_count=format_count,
        format_name_list=format_name_list,
        format_path=format_path,
        format_value=format_value,
        group_digits="{:,}".format,
    )
    return environment


def _escape_control_characters(value: Any) -> str:
    """Make control characters visible in each template expression. Autoescaping handles markup afterwards."""
    if isinstance(value, Markup):
        return value
    text = str(value)
    return text if text.isprintable() else make_text(text).plain
