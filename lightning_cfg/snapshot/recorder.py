"""Record the fits of one `Snapshot`: files and summary at the start, and sections at every save."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType
from rich.text import Text

from lightning_cfg.checkpoint.directory.listing import get_relative_name
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import emit_warning, format_name_list
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.nodes import list_omitted_values
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.serializer import SerializedGraph
from lightning_cfg.integration.command_line import find_recorded_config
from lightning_cfg.integration.trainer_context import get_context
from lightning_cfg.integration.trainer_state import get_training_modes
from lightning_cfg.snapshot.blob_cache import BlobCache
from lightning_cfg.snapshot.capture import FitRecord
from lightning_cfg.snapshot.files import write_snapshot
from lightning_cfg.snapshot.model_record import serialize_model
from lightning_cfg.snapshot.omissions import OmissionTracker
from lightning_cfg.snapshot.reload_requirements import ReloadRequirements, find_reload_requirements
from lightning_cfg.snapshot.weights import find_filtered_weights, locate_data
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.terminal import make_text, print_panel


class SnapshotRecorder:
    """The state and logic behind ``Snapshot``. A failure outside a save becomes one warning.

    Attributes:
        directory: The directory that holds the files of the latest fit, once they are written.
        summary_rows: The rows for the fit summary.
        start_sections: The sections that are the same in every checkpoint, or None before the capture.
    """

    def __init__(self) -> None:
        self.directory: str | None = None
        self.summary_rows: dict[str, RenderableType] = {}
        self.start_sections: dict[str, Any] | None = None
        self._model_id = 0
        self._tracker = OmissionTracker()
        self._blob_cache = BlobCache()
        self._unwritten: tuple[str, FitRecord] | None = None
        self._printed_summary: str | None = None
        self._dropped_paths: list[str] = []
        self._warnings: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unwritten": None}  # The record refers to live objects.

    def begin_call(self, model: LightningModule) -> None:
        """Prepare for a Trainer call, and discard the record of any other model."""
        self.end_call(model)
        if id(model) != self._model_id:
            self._model_id, self.start_sections, self._dropped_paths = id(model), None, []
            self._tracker, self._blob_cache = OmissionTracker(), BlobCache()

    def end_call(self, model: LightningModule) -> None:
        """Stop tracking the attributes of ``model``."""
        self._unwritten = self._printed_summary = None
        if id(model) == self._model_id:
            with self._warn_on_failure("track the model's attributes"):
                self._tracker.end_run(model)

    def begin_tracking(self, model: LightningModule) -> None:
        """Treat what the attributes of ``model`` accumulate from now on as possible training data."""
        if not self._tracker.is_running:
            with self._warn_on_failure("track the model's attributes"):
                self._tracker.begin_run(model)

    def record_batch(self, batch: Any) -> None:
        """Remember ``batch``, so that a save recognizes it in an attribute."""
        try:
            self._tracker.record_batch(batch)
        except Exception as error:  # A context manager would double the cost of this method.
            self._warn_once(f"Snapshot could not inspect a batch, and training goes on: {error!r}")

    def record_fit_start(
        self, trainer: Trainer, config: RunConfig, run_directory: str | None, defers_files: bool
    ) -> None:
        """Capture the fit's start on rank zero.

        Args:
            trainer: The Trainer.
            config: The config that was given to ``Snapshot``.
            run_directory: The parent of ``snapshots/``, or None to write no files.
            defers_files: Whether to leave the files to ``finish_first_batch``.
        """
        self.directory, self.summary_rows = None, {}
        self.start_sections = {}  # If the capture fails, checkpoints still get the model.
        warnings = []
        with self._warn_on_failure("record this run's start"):
            record = self._capture_record(trainer, config)
            self.start_sections = record.get_sections()
            # In a distributed run, `state_dict` can be a collective.
            is_alone = trainer.world_size == 1
            self._dropped_paths = (
                find_filtered_weights(trainer.lightning_module, record.model.data) if is_alone else []
            )
            requirements = find_reload_requirements(record.model, self._dropped_paths)
            warnings = requirements.list_warnings()
            self.summary_rows["Reload"] = self._make_reload_row(requirements, record.model)
            if run_directory:
                self._unwritten = run_directory, record
                if not defers_files:
                    self._write_files()
                path = self.directory or f"{run_directory}/snapshots/"
                name = get_relative_name(path, os.getcwd()) or strip_credentials(path)
                self.summary_rows = {"Snapshot": make_text(name), **self.summary_rows}
        for message in warnings:
            self._warn_once(message)

    def finish_first_batch(self, trainer: Trainer) -> None:
        """Write the deferred files on rank zero, and report what the first forward pass has changed."""
        requirements = None
        with self._warn_on_failure("record this run's start"):
            self._write_files()
            # Any change that this cheap test misses is reported at the next save.
            if self._tracker.has_new_objects(trainer.lightning_module):
                model = self._serialize_model(trainer)
                requirements = find_reload_requirements(model, self._dropped_paths)
        if requirements is not None:
            self._report_requirements(trainer, requirements, model)

    def collect_sections(
        self, trainer: Trainer, config: RunConfig, checkpoint: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the checkpoint sections, with the model as it is now."""
        if self.start_sections is None:
            self.start_sections = self._capture_record(trainer, config).get_sections()
        model = self._serialize_model(trainer)
        locations = locate_data(trainer.lightning_module, model.data, checkpoint.get("state_dict") or {})
        self._dropped_paths = locations.dropped_paths
        requirements = find_reload_requirements(model, self._dropped_paths)
        if trainer.is_global_zero:
            self._report_requirements(trainer, requirements, model)
        return {
            **self.start_sections,
            "graph": dump_document(model.graph),
            "data": locations.data,
            "keys": locations.keys,
            "reload": requirements.to_section(),
        }

    def _capture_record(self, trainer: Trainer, config: RunConfig) -> FitRecord:
        get_model = functools.partial(self._serialize_model, trainer)
        return FitRecord.capture(
            trainer,
            find_recorded_config(config, trainer),
            get_context(trainer).get_state(Redactor),
            get_model,
        )

    def _serialize_model(self, trainer: Trainer) -> SerializedGraph:
        model = trainer.lightning_module
        substitutes = self._tracker.find_substitutes(model)
        return serialize_model(
            model,
            get_context(trainer).get_state(Redactor),
            substitutes,
            get_training_modes(trainer),
            self._blob_cache,
        )

    def _write_files(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            self.directory = write_snapshot(*unwritten)

    def _make_reload_row(self, requirements: ReloadRequirements, model: SerializedGraph) -> Text:
        self._printed_summary = requirements.format_summary()
        row = make_text(self._printed_summary, "red" if requirements.blockers else "")
        if omitted_values := list_omitted_values(model.graph.root):
            row.append(make_text(f"\nleft out: {format_name_list(omitted_values)}", "yellow"))
        return row

    def _report_requirements(
        self, trainer: Trainer, requirements: ReloadRequirements, model: SerializedGraph
    ) -> None:
        """Print the summary's row again if it is no longer true, and emit the warnings."""
        if self._printed_summary not in (None, requirements.format_summary()):
            title = f"{type(trainer.lightning_module).__name__}, updated at step {trainer.global_step}"
            print_panel(title, [("Reload", self._make_reload_row(requirements, model))])
        for message in requirements.list_warnings():
            self._warn_once(message)

    @contextmanager
    def _warn_on_failure(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(f"Snapshot could not {task}, and training goes on: {error!r}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            emit_warning(message)
