"""Resolve and check the input and output paths of a command."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_cfg.checkpoint.directory.listing import CHECKPOINT_EXTENSION, RunDirectory
from lightning_cfg.config.files import is_config_file
from lightning_cfg.errors import CheckpointError, LightningCfgError, format_name_list
from lightning_cfg.reporting.run_listing import find_run_directories
from lightning_cfg.utils.filesystem import resolve_filesystem


def resolve_run_path(path: str) -> str:
    """Return ``path``, or the only run directory below it, such as ``version_0/checkpoints``."""
    if is_config_file(path):
        raise CheckpointError(f"{path} is a config file, not a run. Print it with `lightning-cfg resolve`.")
    if path.endswith(CHECKPOINT_EXTENSION) or path.startswith(("http://", "https://")):
        return path
    try:
        run_names = [] if RunDirectory(path).checkpoints else find_run_directories(path)
    except (CheckpointError, ImportError, OSError, ValueError):
        return path  # It is a file, or opening it raises the specific error.
    if len(run_names) > 1:
        raise CheckpointError(
            f"{path} holds {len(run_names):,} runs: {format_name_list(run_names, 4)}. Pass one of them, or "
            "compare them with `lightning-cfg ls`."
        )
    return posixpath.join(path, run_names[0]) if run_names else path


@contextmanager
def guard_output_file(path: str, force: bool) -> Iterator[None]:
    """Check that ``path`` may be written, and convert the block's I/O errors to ``LightningCfgError``."""
    with translate_write_errors(path):
        filesystem, filesystem_path = resolve_filesystem(path)
        if filesystem.exists(filesystem_path):
            if not filesystem.isfile(filesystem_path):
                raise LightningCfgError(f"{path} is not a regular file. Pass a file path to -o.")
            if not force:
                raise LightningCfgError(f"{path} exists. Add --force to replace it.")
        yield


@contextmanager
def translate_write_errors(path: str) -> Iterator[None]:
    """Convert the block's filesystem errors to a ``LightningCfgError`` that names ``path``."""
    try:
        yield
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        raise LightningCfgError(f"Cannot write {path}: {error}") from None
