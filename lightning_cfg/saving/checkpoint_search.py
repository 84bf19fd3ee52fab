"""Resolve ``ckpt_path="last"`` and ``"best"`` from the contents of a directory."""

from typing import NamedTuple

from lightning_cfg.checkpoint.directory.listing import RESUMED_SUFFIX, RunDirectory
from lightning_cfg.checkpoint.reader.byte_source import UnknownFormatError, UnsupportedFormatError
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.verification import verify_file
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError


class LastCheckpoint(NamedTuple):
    """The newest intact checkpoint, and the error of each newer one that is corrupt, by name."""

    path: str | None
    corruption_errors: dict[str, CheckpointError]


def find_intact_last(directory: RunDirectory, last_name: str, *, verify: bool) -> LastCheckpoint:
    """Return the checkpoint that continues the directory's run. It changes no file.

    Args:
        directory: The directory.
        last_name: The name of the run's latest state.
        verify: Whether to skip corrupt checkpoints. False for a custom ``CheckpointIO``'s format.

    Raises:
        CorruptCheckpointError: If the run has checkpoints, but none that is intact and resumable.
        CheckpointError: On an I/O error, or if the directory holds several runs.
    """
    directory.check_single_run()
    name = directory.find_last()
    run_id = directory.read_latest_metadata().run
    # `ModelCheckpoint`'s files without a `last.ckpt` may come from any number of runs.
    if name is None or not (run_id or name == directory.find_complete(last_name)):
        return LastCheckpoint(None, {})
    error = _find_corruption(directory.get_path(name)) if verify else None
    if error is None:
        return LastCheckpoint(directory.get_path(name), {})
    errors = {name: error}
    for candidate in _list_fallbacks(directory, last_name, run_id):
        if candidate not in errors:
            if (error := _find_corruption(directory.get_path(candidate))) is None:
                return LastCheckpoint(directory.get_path(candidate), errors)
            errors[candidate] = error
    raise CorruptCheckpointError(
        f'ckpt_path="last" finds no intact checkpoint of the run in {directory.path}. {errors[name]} '
        "Restore the file, pass the path of another checkpoint, or set `checkpoint.if_exists: archive` and "
        "start without ckpt_path."
    )


def find_best(directory: RunDirectory, monitor: str | None) -> str:
    """Return the best checkpoint by ``monitor``, or by the run's own metric if that is None; else ``""``."""
    stored_monitor = directory.read_latest_metadata().monitor
    if monitor not in (None, stored_monitor):
        return ""
    # Without a metric, Lightning's best checkpoint is the latest.
    name = directory.find_best() if stored_monitor else directory.find_last()
    return directory.get_path(name) if name else ""


def require_best(directory: RunDirectory, monitor: str | None) -> str:
    """Return ``find_best``'s checkpoint, or raise ``CheckpointError``."""
    directory.check_single_run()
    if path := find_best(directory, monitor):
        return path
    metric = f" by {monitor!r}" if monitor else ""
    raise CheckpointError(
        f'ckpt_path="best" finds no best checkpoint{metric} in {directory.path}. Check `checkpoint.dir` and '
        "`checkpoint.monitor`, or pass the path of a checkpoint."
    )


def _list_fallbacks(directory: RunDirectory, last_name: str, run_id: str | None) -> list[str]:
    """Return the run's resumable checkpoints, newest first."""
    backups = [name for name in directory.names if name == last_name + RESUMED_SUFFIX]
    names = [
        name
        for name in [*directory.checkpoints, *backups]
        if run_id and (metadata := directory.read_metadata(name)).run == run_id and metadata.is_resumable
    ]
    return sorted(names, key=lambda name: directory.read_metadata(name).progress, reverse=True)


def _find_corruption(path: str) -> CheckpointError | None:
    """Return the error of a corrupt checkpoint. An I/O error is raised."""
    try:
        with open_checkpoint(path) as file:
            # Every rank runs this, before they can divide the work. Loading verifies each rank's shards.
            if file.format != "sharded":
                verify_file(file)
    except (CorruptCheckpointError, UnknownFormatError) as error:
        return error
    except UnsupportedFormatError:
        pass  # `torch.load` may read it.
    return None
