"""The package's exception and warning classes, and helpers that format their messages."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

from lightning_cfg.utils.filesystem import strip_credentials


class LightningCfgError(Exception):
    """The base class of the package's errors. URL credentials are removed from the message."""

    def __init__(self, message: str) -> None:
        super().__init__(strip_credentials(message))


class ConfigError(LightningCfgError):
    """A config file, an override or a callback's argument is invalid."""


class SelectorError(LightningCfgError):
    """A selector is malformed or matches nothing."""


class ParameterError(LightningCfgError):
    """Parameters would not train, stay frozen or be saved as the user expects."""


class HardwareError(LightningCfgError):
    """The requested hardware is not available."""


class GraphError(LightningCfgError):
    """An object graph is malformed, or cannot be built exactly."""


class TrustError(GraphError):
    """A file names code that the caller has not trusted."""

    #: The names to add to ``trusted=``.
    trusted_entries: Sequence[str] = ()


class CheckpointError(LightningCfgError):
    """A checkpoint cannot be read, written or applied."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is truncated, or its bytes do not match their checksum."""


class FolderError(CheckpointError):
    """A checkpoint directory belongs to another run."""


class ResumeError(LightningCfgError):
    """A resume would not continue the run with the requested settings."""


class LightningCfgWarning(UserWarning):
    """The category of the package's warnings."""


def emit_warning(message: str) -> None:
    """Issue a ``LightningCfgWarning``, with URL credentials removed from ``message``."""
    warnings.warn(strip_credentials(message), LightningCfgWarning, stacklevel=3)


def format_suggestions(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests similar names, or "" if there is none."""
    matches = difflib.get_close_matches(name, known_names)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def format_name_list(names: Sequence[str], limit: int = 8, *, separator: str = ", ") -> str:
    """Join the first ``limit`` names, and append the number of the remaining ones."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + suffix
