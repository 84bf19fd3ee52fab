"""Format the changes of a resume for the fit summary and for errors. Imports no torch."""

from collections.abc import Sequence

from lightning_cfg.checkpoint.compare import Change, format_value
from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.resume.change_policy import (
    FLAG,
    INEXACT,
    OPTIMIZER,
    POOL,
    STRUCTURE,
    TRAINING,
    ClassName,
    remove_duplicate_changes,
)
from lightning_cfg.utils.key_paths import format_path, parse_path

_HEADINGS = {
    STRUCTURE: "The model's structure has changed",
    POOL: "The pool or the language has changed",
    FLAG: "The checkpoint's hyperparameters would override these model flags",
    OPTIMIZER: "The checkpoint would override these optimizer and scheduler settings",
    TRAINING: "These changes alter training, and strict=True",
    INEXACT: "The resume would not be exact, and strict=True",
}
_MAX_LINES = 12
_MAX_LINE_LENGTH = 240
_MAX_SUGGESTED_PATHS = 6


def format_refusal(refused: Sequence[Change], checkpoint_path: str, accept: Sequence[str]) -> str:
    """Return the error message for ``refused``, with the arguments that would allow the resume."""
    lines = [f"This fit would not continue the run in {checkpoint_path}."]
    patterns, refused = list(accept), remove_duplicate_changes(refused)
    for section, heading in _HEADINGS.items():
        if changes := [change for change in refused if change.section == section]:
            lines += [f"{heading}:", *(f"  {line}" for line in format_change_lines(changes, _MAX_LINES))]
            patterns += [path for path in _suggest_accept_patterns(changes) if path not in patterns]
    lines += [
        "The run's checkpoints are unchanged. Undo the change, or apply it from this step on with",
        f"  ResumeGuard(accept={format_value(patterns)})",
        "which in a config is `resume.accept`.",
    ]
    classes = {
        change.old: change.new
        for change in refused
        if isinstance(change.old, ClassName) and isinstance(change.new, ClassName)
    }
    if classes:
        lines.append(f"If a class was only renamed, pass rename={format_value(classes)} (`resume.rename`).")
    return "\n".join(lines)


def format_change_lines(changes: Sequence[Change], limit: int) -> list[str]:
    """Return a line for each of the first ``limit`` changes, and one with the number of the others."""
    lines = [str(change.new if change.section == INEXACT else change) for change in changes[:limit]]
    lines = [line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…" for line in lines]
    return [*lines, f"and {len(changes) - limit:,} more"] if len(changes) > limit else lines


def _suggest_accept_patterns(changes: Sequence[Change]) -> list[str]:
    """Return the paths of ``changes``, or a few common prefixes where one root has many paths."""
    by_root: dict[str, list[NodePath]] = {}
    for segments in (parse_path(change.path) for change in changes):
        by_root.setdefault(segments[0], []).append(segments)
    return [path for paths in by_root.values() for path in _shorten_paths(paths)]


def _shorten_paths(paths: Sequence[NodePath]) -> list[str]:
    for depth in range(max(map(len, paths)), 0, -1):
        shortened = list(dict.fromkeys(segments[:depth] for segments in paths))
        if len(shortened) <= _MAX_SUGGESTED_PATHS:
            break
    return list(map(format_path, shortened))
