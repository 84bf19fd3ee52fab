"""Read what a run recorded, without importing torch or anything that the file names."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_cfg.checkpoint.directory.listing import find_last_checkpoint
from lightning_cfg.checkpoint.reader.byte_source import HTTP_PREFIXES
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile, open_checkpoint
from lightning_cfg.checkpoint.reader.stored_values import StandIn, StoredTensor
from lightning_cfg.checkpoint.schema import (
    CHECKPOINT_KEY,
    CONFIG_SECTION,
    ENVIRONMENT_SECTION,
    FORMAT_VERSION,
    GRAPH_SECTION,
    ORIGINS_SECTION,
    RECIPE_SECTION,
)
from lightning_cfg.errors import CheckpointError, GraphError
from lightning_cfg.graph.formats.document import count_text_weight, load_document
from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.nodes import MAX_DEPTH, MAX_NODES, Graph
from lightning_cfg.graph.redaction.redactor import redact_secrets
from lightning_cfg.utils.filesystem import PathLike, resolve_filesystem
from lightning_cfg.utils.plain_data import to_plain_data

_MAX_SECTION_VALUES = MAX_NODES // 5
_MAX_SECTION_DEPTH = 2 * MAX_DEPTH


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint records about its run. An entry that it lacks is empty or None.

    Attributes:
        name: The path or URL of the checkpoint, without credentials.
        contents: The top-level dict of the checkpoint, with placeholders for tensors and objects.

    Raises:
        CheckpointError: If the format version is invalid, or newer than this release reads.

    Example:
        >>> record = read_snapshot("runs/base")
        >>> record.config["model"]["lr"], record.global_step
        (0.001, 1200)
    """

    name: str
    contents: Mapping[Any, Any]

    def __post_init__(self) -> None:
        if CHECKPOINT_KEY not in self.contents:
            return
        version = self.format_version
        if version is None or version < 1:
            raise CheckpointError(
                f"{self.name} has a damaged {CHECKPOINT_KEY!r} entry: expected a dict with a positive "
                "integer under 'format'. Use another copy."
            )
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{self.name} is in format {version}, but this version of lightning_cfg reads formats up to "
                f"{FORMAT_VERSION}. Upgrade lightning_cfg."
            )

    def __repr__(self) -> str:
        return f"RunRecord({self.name!r})"

    def get_raw_section(self, name: str) -> Any:
        """Return a section of this package's entry as it was read, with tensors and bytes, or None."""
        return self.contents.get(CHECKPOINT_KEY, {}).get(name)

    def section(self, name: str) -> dict[Any, Any]:
        """Return a section of this package's entry as plain data, with tensors and objects as text.

        Raises:
            CheckpointError: If the section exceeds the limits on depth or size.
        """
        return self._convert_to_dict(self.get_raw_section(name), name)

    @property
    def format_version(self) -> int | None:
        """The format version of this package's entry."""
        entry = self.contents.get(CHECKPOINT_KEY)
        return _get_integer(entry, "format") if isinstance(entry, Mapping) else None

    @cached_property
    def config(self) -> dict[Any, Any]:
        """The resolved config."""
        return self.section(CONFIG_SECTION)

    @cached_property
    def origins(self) -> dict[str, Any]:
        """The ``source``, ``line`` and ``template`` of each config value, by path."""
        return self.section(ORIGINS_SECTION)

    @cached_property
    def environment(self) -> dict[str, Any]:
        """The versions, git commit, seed, command line and hardware."""
        return self.section(ENVIRONMENT_SECTION)

    @cached_property
    def hyper_parameters(self) -> dict[Any, Any]:
        """The model's hyperparameters, with secrets redacted and objects as text."""
        return self._read_hyperparameters("hyper_parameters")

    @cached_property
    def data_hyper_parameters(self) -> dict[Any, Any]:
        """The data module's hyperparameters in the same form, under the key ``datamodule``."""
        values = self._read_hyperparameters("datamodule_hyper_parameters")
        return {"datamodule": values} if values else {}

    @cached_property
    def graph(self) -> Graph | None:
        """The model at the time of this save."""
        return self._parse_document(GRAPH_SECTION)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The constructor arguments of the model, data module, Trainer and optimizers, in the YAML form."""
        document = self._parse_document(RECIPE_SECTION)
        return dict(to_data(document.root)) if document and document.root.kind == "dict" else {}

    @property
    def epoch(self) -> int | None:
        """The epoch index at the time of this save."""
        return _get_integer(self.contents, "epoch")

    @property
    def global_step(self) -> int | None:
        """The number of optimizer steps before this save."""
        return _get_integer(self.contents, "global_step")

    def _read_hyperparameters(self, key: str) -> dict[Any, Any]:
        values: dict[Any, Any] = redact_secrets(self._convert_to_dict(self.contents.get(key), key))
        return values

    def _parse_document(self, section_name: str) -> Graph | None:
        if (text := self.get_raw_section(section_name)) is None:
            return None
        try:
            return load_document(text)
        except GraphError as error:
            raise CheckpointError(f"Cannot read the {section_name} in {self.name}. {error}") from error

    def _convert_to_dict(self, value: Any, entry_name: str) -> dict[Any, Any]:
        remaining_values = _MAX_SECTION_VALUES

        def enforce_limits(item: Any, depth: int) -> Any:
            nonlocal remaining_values
            item = _unwrap_omegaconf(item)
            remaining_values -= 1 + count_text_weight([item, *(item if isinstance(item, Mapping) else ())])
            if depth > _MAX_SECTION_DEPTH or remaining_values < 0:
                raise CheckpointError(
                    f"The {entry_name} in {self.name} is too deep or too large: the limits are "
                    f"{_MAX_SECTION_DEPTH} levels and {_MAX_SECTION_VALUES:,} values. Use another checkpoint."
                )
            return item

        if not isinstance(_unwrap_omegaconf(value), Mapping):
            return {}
        data: dict[Any, Any] = to_plain_data(
            value, _describe_object, convert_key=lambda _: "<key>", preprocess=enforce_limits
        )
        return data


def _get_integer(mapping: Mapping[Any, Any], key: str) -> int | None:
    value = mapping.get(key)
    return value if type(value) is int else None


def _describe_object(value: Any) -> str:
    if isinstance(value, StoredTensor):
        return f"<tensor {value.dtype}{list(value.shape)}>"
    return repr(value) if isinstance(value, StandIn) else f"<{type(value).__name__}>"


def _unwrap_omegaconf(value: Any) -> Any:
    """Return the content of a pickled OmegaConf node. As text, it would separate a secret from its key."""
    if isinstance(value, StandIn) and value.name.startswith("omegaconf.") and isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val"))
    return value


def read_snapshot(path: PathLike) -> RunRecord:
    """Read what a checkpoint records about its run, without reading weights or importing torch.

    Args:
        path: A checkpoint, or a run directory for its last checkpoint. It can be any fsspec URL.

    Returns:
        The config, environment, recipe, model graph and hyperparameters, as far as the file has them.

    Raises:
        CheckpointError: If the checkpoint is missing, corrupt or in an unsupported format.

    Example:
        >>> read_snapshot("runs/base").environment["seed"]
        7
    """
    with open_run_record(path) as (_, record):
        return record


@contextmanager
def open_run_record(path: PathLike) -> Iterator[tuple[CheckpointFile, RunRecord]]:
    """Open a checkpoint, or the last checkpoint of a run directory, and yield it with its record."""
    with open_checkpoint(resolve_checkpoint_path(path)) as file:
        yield file, RunRecord(file.name, file.contents)


def resolve_checkpoint_path(path: PathLike) -> str:
    """Return the last checkpoint if ``path`` is a run directory, and otherwise ``path``."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(
            f"path must be the path or URL of a checkpoint or a run directory, but got {path!r:.60}."
        )
    path = os.fspath(path)
    if path.endswith(".ckpt") or path.startswith(HTTP_PREFIXES):
        return path
    try:
        filesystem, filesystem_path = resolve_filesystem(path)
        return (filesystem.isdir(filesystem_path) and find_last_checkpoint(path)) or path
    except (ImportError, OSError, ValueError):
        return path  # Opening it reports the error.
