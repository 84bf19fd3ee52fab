"""Classify the changes of a resume, and match them against the accepted paths. Imports no torch."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from lightning_cfg.checkpoint.compare import ABSENT, Change, UnquotedName, compare_data, format_value
from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.graph.redaction.redactor import differs_only_by_redaction
from lightning_cfg.resume.setting_values import summarize_value
from lightning_cfg.utils.key_paths import parse_path

# The categories of a change, stored in `Change.section`.
#: These always stop a resume, unless they are accepted.
STRUCTURE, POOL, OPTIMIZER, FLAG = "structure", "pool", "optimizer", "flag"
#: These stop it only under `strict=True`. An inexact resume has its explanation in `Change.new`.
TRAINING, INEXACT = "training", "inexact"
#: This is only listed.
INCIDENTAL = "incidental"

_MAX_HISTORY_CHANGES = 256

# Names of settings that do not affect training. A path's value must also be a string, unlike `drop_path`'s.
_PATH_NAME = re.compile(
    r"(?:^|_)(?:dir|directory|dirpath|folder|paths?|files?|filename|root|ur[il]|out|output)$"
)
_SERVICE_NAME = re.compile(
    r"(?:job|slurm|loggers?|logging|wandb|mlflow|tensorboard|comet|neptune|tags)(?:_|$)"
)
_LABEL_NAME = re.compile(
    r"""(?:\w+_)?(?:(?:job|run|exp|experiment|trial|sweep)_?(?:id|name)|hostname|port|uuid|timestamp|workers)
    | id|host|project|entity|experiment|version|comment|description|notes|verbose|pin_memory|prefetch_factor
    | (?:log|save)_(?:every\w*|interval|freq\w*|level|steps)
    | (?:(?:max|min|num|n)_)?epochs | (?:max|min)_steps""",
    re.VERBOSE,
)
_SYNONYMS = {"learning_rate": "lr", "p": "dropout"}
_PATH_VALUE = re.compile(r"(?:[/~]|\.\.?/|\w+://|[A-Za-z]:[\\/])")
_INDEX_RANGES = re.compile(r"\{[\d,-]+\}")


class ClassName(UnquotedName):
    """The old or new value of a change that is a module's class."""


class TensorDescription(UnquotedName):
    """The old or new value of a change that is a tensor's dtype and shape."""


def compare_settings(name: str, section: str, old: Any, new: Any) -> list[Change]:
    """Compare two plain values, and return their changes with paths under ``name``."""
    return compare_data(section, {name: old}, {name: new})


def classify_user_setting(change: Change) -> Change:
    """Reclassify a change of a user's setting as incidental if its name or value shows a path or a label."""
    segments = [segment.lower() for segment in parse_path(change.path)[1:]]
    values = [value for value in (change.old, change.new) if value is not ABSENT and value is not None]
    is_path = all(type(value) is str for value in values) and (
        any(map(_PATH_NAME.search, segments)) or all(map(_PATH_VALUE.match, values))
    )
    # `name` alone is a label, but `backbone.name` chooses a model.
    is_label = (
        segments == ["name"]
        or any(map(_SERVICE_NAME.match, segments))
        or any(map(_LABEL_NAME.fullmatch, segments[-1:]))
    )
    return change._replace(section=INCIDENTAL) if is_path or is_label else change


def expand_path(path: str) -> Iterator[NodePath]:
    """Return the concrete paths of a path with index ranges such as ``{0-47}``."""
    return product(*map(_expand_segment, parse_path(path)))


def _expand_segment(segment: str) -> list[str]:
    if not _INDEX_RANGES.fullmatch(segment):
        return [segment]
    spans = [span.split("-") for span in segment[1:-1].split(",")]
    return [str(number) for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def is_blocking(change: Change) -> bool:
    """Return whether ``change`` stops a resume even without ``strict=True``."""
    return change.section not in (TRAINING, INEXACT, INCIDENTAL)


def make_picklable(change: Change) -> Change:
    """Replace the ``ABSENT`` marker, whose identity does not survive the transfer to another rank."""
    old, new = (UnquotedName(value) if value is ABSENT else value for value in (change.old, change.new))
    return change._replace(old=old, new=new)


@dataclass
class ChangeReview:
    """The changes of one resume, grouped by outcome."""

    refused: list[Change]
    accepted: list[Change]
    #: Changes that take effect without being accepted.
    listed: list[Change]

    @classmethod
    def from_changes(cls, changes: Iterable[Change], accept: Sequence[str], strict: bool) -> "ChangeReview":
        """Group ``changes`` according to the ``accept`` patterns and ``strict``."""
        patterns = [parse_path(pattern) for pattern in accept]
        by_path: dict[str, Change] = {}
        for change in sorted(changes, key=lambda change: not is_blocking(change)):
            if not differs_only_by_redaction(change.old, change.new):
                by_path.setdefault(change.path, change)
        named = {path for path in by_path if _is_accepted(path, patterns)}
        # One edit can appear as a flag, an attribute, a config key and an optimizer setting.
        edits = {_get_edit_key(by_path[path]) for path in named}
        sources = {
            _get_edit_key(by_path[path]) for path in named if by_path[path].section in (FLAG, TRAINING)
        }
        implied = {TRAINING: edits, FLAG: edits, OPTIMIZER: sources}
        review = cls([], [], [])
        for change in by_path.values():
            if not (is_blocking(change) or (strict and change.section != INCIDENTAL)):
                review.listed.append(change)
            elif change.path in named or _get_edit_key(change) in implied.get(change.section, ()):
                review.accepted.append(change)
            else:
                review.refused.append(change)
        return review

    def to_history(self) -> list[dict[str, Any]]:
        """Return the accepted and the listed changes as plain data for the checkpoint's history."""
        return [
            {
                "path": change.path,
                "old": summarize_value(change.old),
                "new": summarize_value(change.new),
                "accepted": accepted,
            }
            for changes, accepted in ((self.accepted, True), (self.listed[:_MAX_HISTORY_CHANGES], False))
            for change in changes
        ]


def remove_duplicate_changes(changes: Sequence[Change]) -> list[Change]:
    """Remove each config change that also appears as a change of the setting that it configures."""
    other_edits = {_get_edit_key(change) for change in changes if not change.path.startswith("config")}
    return [c for c in changes if not (c.path.startswith("config") and _get_edit_key(c) in other_edits)]


def _get_edit_key(change: Change) -> tuple[str, str, str]:
    """Return a key that is equal for the changes that one edit causes."""
    name = parse_path(change.path)[-1]
    return _SYNONYMS.get(name, name), format_value(change.old), format_value(change.new)


def _is_accepted(path: str, patterns: Sequence[NodePath]) -> bool:
    def is_matched(segments: NodePath) -> bool:
        return any(
            all(
                segment == expected or fnmatchcase(segment, expected)
                for segment, expected in zip(segments[offset:], pattern, strict=False)
            )
            for pattern in patterns
            for offset in range(len(segments) - len(pattern) + 1)
        )

    return bool(patterns) and (is_matched(parse_path(path)) or all(map(is_matched, expand_path(path))))
