"""Summarize a run's record for the terminal, the HTML report and JSON output. Imports no torch."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from lightning_cfg.checkpoint.compare import Change
from lightning_cfg.checkpoint.directory.listing import RunMetadata, as_mapping, get_relative_name
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.stored_weights import read_scalar
from lightning_cfg.checkpoint.record import RunRecord, open_run_record
from lightning_cfg.checkpoint.schema import RELOAD_SECTION, WARM_START_SECTION
from lightning_cfg.config.nodes import Origin
from lightning_cfg.graph.redaction.redactor import redact_secrets
from lightning_cfg.reporting.model_tree import ModelTree, build_model_tree
from lightning_cfg.utils.filesystem import PathLike

SECTION_TITLES = {
    "config": "Config",
    "hyper_parameters": "Hyperparameters",
    "recipe": "Constructor arguments",
    "structure": "Model structure",
    "frozen": "Frozen parameters",
    "attributes": "Model attributes",
    "environment": "Environment",
}


class BestScore(NamedTuple):
    """The best value of a run's monitored metric."""

    monitor: str
    score: float | None
    #: ``min``, ``max``, or None if the checkpoint does not record it.
    mode: str | None
    #: The name of the checkpoint that has this score.
    checkpoint: str | None

    def __str__(self) -> str:
        return f"{self.monitor} {'(no score)' if self.score is None else format(self.score, '.5g')}"


@dataclass(frozen=True)
class RunOverview:
    """The displayable facts of any checkpoint, with secrets redacted."""

    record: RunRecord
    best: BestScore | None

    @classmethod
    def from_path(cls, path: PathLike) -> Self:
        """Read the overview of a checkpoint, or of the last checkpoint in a run directory."""
        with open_run_record(path) as (file, record):
            return cls.from_record(record, file)

    @classmethod
    def from_record(cls, record: RunRecord, file: CheckpointFile | None = None) -> Self:
        """Create the overview of ``record``. ``ModelCheckpoint``'s score is a tensor, read from ``file``."""
        metadata = RunMetadata.from_checkpoint(record.contents)
        if metadata.monitor is None:
            return cls(record, None)
        score, mode = metadata.score, metadata.mode
        for state_key, state in as_mapping(record.contents.get("callbacks")).items():
            if mode is None and as_mapping(state).get("monitor") == metadata.monitor:
                score = read_scalar(file, state.get("best_model_score")) if file else None
                # ModelCheckpoint stores its mode only in its state key.
                mode = "max" if isinstance(state_key, str) and "'mode': 'max'" in state_key else "min"
        return cls(record, BestScore(metadata.monitor, score, mode, metadata.best))

    @cached_property
    def model(self) -> ModelTree:
        return build_model_tree(self.record)

    @cached_property
    def config(self) -> dict[Any, Any]:
        """The config or, for a run without one, the hyperparameters of the model and the data module."""
        record = self.record
        return redact_secrets(record.config) or {**record.data_hyper_parameters, **record.hyper_parameters}

    @cached_property
    def settings(self) -> dict[Any, Any]:
        """``config`` or, if that is empty, the recorded constructor arguments."""
        return self.config or redact_secrets(self.record.recipe)

    @property
    def settings_title(self) -> str:
        section = "config" if self.record.config else "hyper_parameters" if self.config else "recipe"
        return SECTION_TITLES[section]

    @cached_property
    def origins(self) -> dict[str, Origin]:
        stored = {path: as_mapping(origin) for path, origin in redact_secrets(self.record.origins).items()}
        return {
            path: Origin(str(origin.get("source")), origin.get("line"), origin.get("template"))
            for path, origin in stored.items()
        }

    @cached_property
    def environment(self) -> dict[str, Any]:
        version = self.record.contents.get("pytorch-lightning_version")
        default = {"versions": {"lightning": version}} if isinstance(version, str) else {}
        return redact_secrets(self.record.environment) or default

    @cached_property
    def reload_requirements(self) -> dict[str, list[str]] | None:
        """The ``obstacles``, ``trusted`` and ``imports`` of ``load``; None if no model was recorded."""
        section = redact_secrets(self.record.section(RELOAD_SECTION))
        if not section:
            return None
        return {key: _to_strings(section.get(key)) for key in ("obstacles", "trusted", "imports")}

    @property
    def display_path(self) -> str:
        """The checkpoint's path, relative to the working directory if it is inside it."""
        return get_relative_name(self.record.name, os.getcwd()) or self.record.name

    def get_origin(self, path: str) -> Origin | None:
        """Return the origin of the setting at ``path``. A list of scalars has that of its first item."""
        return self.origins.get(path) or self.origins.get(f"{path}.0")

    def format_progress(self) -> str:
        """Format the epoch and the step."""
        counts = {"epoch": self.record.epoch, "step": self.record.global_step}
        return " · ".join(f"{name} {count:,}" for name, count in counts.items() if count is not None)

    def format_progress_and_score(self) -> str:
        """Format the epoch, the step and the best score."""
        return " · ".join(filter(None, [self.format_progress(), self.best and f"best {self.best}"]))

    def format_environment(self) -> dict[str, str]:
        """Format each recorded fact about the run's environment as one line, by label."""
        environment = self.environment
        git, versions = as_mapping(environment.get("git")), as_mapping(environment.get("versions"))
        commit = str(git.get("commit"))[:12] + (" with uncommitted changes" if git.get("dirty") else "")
        lines = {
            "Warm start": redact_secrets(self.record.section(WARM_START_SECTION)).get("path"),
            "Hardware": _format_hardware(
                as_mapping(environment.get("hardware")), environment.get("platform")
            ),
            "Versions": " · ".join(f"{package} {version}" for package, version in versions.items()),
            "Commit": git and commit,
            "Seed": environment.get("seed") is not None and str(environment["seed"]),
            "Command": shlex.join(_to_strings(environment.get("command"))),
        }
        return {label: str(line) for label, line in lines.items() if line}

    def format_reload_requirements(self) -> list[str]:
        """Format the call that loads the model, or the reasons why it needs ``into=``."""
        if self.reload_requirements is None:
            return ["only with into=, since no Snapshot recorded the model"]
        blockers, trusted, imports = self.reload_requirements.values()
        if blockers:
            return ["only with into=, because of", *blockers]
        call = f"load(path, trusted={trusted!r})" if trusted else "load(path), with nothing to trust"
        return [call, f"after importing {', '.join(imports)}"] if imports else [call]


def group_changes_by_section(changes: list[Change]) -> dict[str, list[Change]]:
    """Group ``changes`` by section title, in the order of ``SECTION_TITLES``, omitting empty sections."""
    sections: dict[str, list[Change]] = {title: [] for title in SECTION_TITLES.values()}
    for change in changes:
        sections.setdefault(SECTION_TITLES.get(change.section, change.section), []).append(change)
    return {title: section for title, section in sections.items() if section}


def _format_hardware(hardware: Mapping[str, Any], platform: Any) -> str:
    if not hardware:
        return ""
    device_names = ", ".join(dict.fromkeys(_to_strings(hardware.get("device_names"))))
    accelerator, node_count = hardware.get("accelerator"), hardware.get("nodes")
    device_type = device_names if accelerator == "cuda" and device_names else accelerator
    parts = [
        f"{hardware.get('devices')} x {device_type}",
        node_count != 1 and f"{node_count} nodes",
        hardware.get("strategy") != "SingleDeviceStrategy" and hardware.get("strategy"),
        hardware.get("precision"),
        hardware.get("matmul_precision") and f"matmul {hardware['matmul_precision']}",
        platform,
    ]
    return " · ".join(str(part) for part in parts if part)


def _to_strings(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []
