"""Decide whether a fit continues the run in a directory, archives that run, or is rejected."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from lightning_cfg.checkpoint.directory.archive import choose_archive_name, list_archived_names
from lightning_cfg.checkpoint.directory.listing import (
    CHECKPOINT_EXTENSION,
    RunDirectory,
    RunMetadata,
    canonicalize_path,
)
from lightning_cfg.errors import CheckpointError, FolderError
from lightning_cfg.utils.filesystem import is_local, path_exists, resolve_filesystem, strip_credentials

_MAX_LISTED_CHANGES = 20

#: Returns the differences between the run that wrote a checkpoint and this fit, one per line.
type ChangeLister = Callable[[str], Sequence[str]]


@dataclass(frozen=True)
class DirectoryRequest:
    """A directory that a fit will write to.

    Attributes:
        path: The path or URL.
        extension: The extension of its checkpoints.
        depth: The number of subdirectory levels in the checkpoint filename.
        may_archive: Whether another run in the directory is archived, rather than an error.
        link_archived_best: Whether that run's best checkpoint leaves a symlink at its path.
        pretrained_path: The warm start's source, which must not be archived.
        last_name: The name of the latest state.
        saves_last: Whether the fit keeps ``last_name`` current.
        is_last_corrupt: Whether ``last_name`` failed verification.
        writes_in_place: Whether a custom ``CheckpointIO`` may rewrite files in place.
    """

    path: str
    extension: str = CHECKPOINT_EXTENSION
    depth: int = 0
    may_archive: bool = False
    link_archived_best: bool = False
    pretrained_path: str | None = None
    last_name: str = "last.ckpt"
    saves_last: bool = True
    is_last_corrupt: bool = False
    writes_in_place: bool = False

    def list_directory(self) -> RunDirectory:
        """Return the directory's current listing."""
        return RunDirectory(self.path, extension=self.extension, depth=self.depth)

    def merge_with(self, other: "DirectoryRequest") -> "DirectoryRequest":
        """Return the combined request of two callbacks that share the directory."""
        return replace(
            self,
            depth=max(self.depth, other.depth),
            may_archive=self.may_archive or other.may_archive,
            link_archived_best=self.link_archived_best and other.link_archived_best,
            pretrained_path=self.pretrained_path or other.pretrained_path,
            last_name=self.last_name if self.saves_last else other.last_name,
            saves_last=self.saves_last or other.saves_last,
            is_last_corrupt=self.is_last_corrupt or other.is_last_corrupt,
        )


@dataclass
class RunPlan:
    """The identity of a fit's run, and what happens to each directory. It is equal on all ranks.

    Attributes:
        id: The run ID.
        directories: The paths of the requested directories.
        resume_path: The canonical path of the checkpoint that the fit resumes from.
        protected_paths: The checkpoints that this Trainer's fits resumed from.
        reserved_paths: The previous paths of archived checkpoints, which this run does not reuse.
        continued_directories: The directories that already hold this run.
        archive_names: For each directory that holds another run, where that run moves to.
    """

    id: str
    directories: list[str]
    resume_path: str | None
    protected_paths: list[str] = field(default_factory=list)
    reserved_paths: set[str] = field(default_factory=set)
    continued_directories: list[str] = field(default_factory=list)
    archive_names: dict[str, str] = field(default_factory=dict)


def plan_run(
    requests: Sequence[DirectoryRequest],
    listings: Sequence[RunDirectory],
    resume_path: str | None,
    previous_run: RunPlan | None,
    list_changes: ChangeLister,
) -> RunPlan:
    """Decide the ownership of each directory, without changing any file.

    Args:
        requests: The requested directories.
        listings: The listing of each request.
        resume_path: The checkpoint that the fit resumes from.
        previous_run: The run of the Trainer's previous fit.
        list_changes: Describes, for the error message, how another run differs.

    Raises:
        FolderError: If a directory holds another run that cannot be archived.
    """
    run = RunPlan("", [request.path for request in requests], resume_path and canonicalize_path(resume_path))
    earlier_paths = previous_run.protected_paths if previous_run else []
    run.protected_paths = list(filter(None, [run.resume_path, *earlier_paths]))
    for request, directory in zip(requests, listings, strict=True):
        run.reserved_paths.update(map(directory.get_path, list_archived_names(directory)))
        last_name = directory.find_last()
        if last_name is None:
            continue
        owner = directory.read_latest_metadata()
        if (
            _resumes_owner(resume_path, directory, owner, listings)
            if resume_path
            else _continues_previous_run(previous_run, request, owner)
        ):
            run.id = run.id or owner.run or ""
            run.continued_directories.append(request.path)
        else:
            _check_archivable(request, directory, last_name, resume_path, list_changes)
            label = owner.run if owner.run and owner.run.replace("-", "").isalnum() else _generate_run_id()
            run.archive_names[request.path] = choose_archive_name(directory, label)
            run.reserved_paths.update(map(directory.get_path, directory.checkpoints))
    # A fit that resumes from another directory's checkpoint starts a new run.
    run.id = run.id or (previous_run.id if previous_run and not resume_path else _generate_run_id())
    return run


def _continues_previous_run(
    previous_run: RunPlan | None, request: DirectoryRequest, owner: RunMetadata
) -> bool:
    if previous_run is None:
        return False
    return owner.run == previous_run.id if owner.run else request.path in previous_run.directories


def _resumes_owner(
    resume_path: str, directory: RunDirectory, owner: RunMetadata, listings: Sequence[RunDirectory]
) -> bool:
    resumed = RunMetadata.read(resume_path)
    is_written_here = not resumed.directories.isdisjoint({owner.path, strip_credentials(directory.path)})
    if directory.find_name(resume_path):
        # A file without a run ID is the run's if it was written here. Loading reports an unreadable file.
        return owner.run in (None, resumed.run) or (
            resumed.run is None and (is_written_here or resumed.step < 0)
        )
    # A SLURM requeue, a backup or another callback's directory. A copy of the directory has the same run
    # ID, so the checkpoint must also have been written for this directory.
    is_known = resumed.run is not None or any(listing.find_name(resume_path) for listing in listings)
    return is_known and is_written_here and resumed.run == owner.run


def _check_archivable(
    request: DirectoryRequest,
    directory: RunDirectory,
    last_name: str,
    resume_path: str | None,
    list_changes: ChangeLister,
) -> None:
    if resume_path and not path_exists(resume_path):
        raise FileNotFoundError(f"Checkpoint file not found: {strip_credentials(resume_path)}")
    if not request.may_archive or (resume_path and directory.find_name(resume_path)):
        changes = list_changes(directory.get_path(last_name))
        raise FolderError(_format_ownership_error(directory, last_name, resume_path, changes))
    if request.pretrained_path and not resume_path:
        _check_pretrained_path(request.pretrained_path, directory)


def _check_pretrained_path(path: str, directory: RunDirectory) -> None:
    setting = f"`checkpoint.from_pretrained` is {path}"
    if not path_exists(path):
        raise CheckpointError(f"{setting}, which does not exist. Check the path.")
    filesystem, filesystem_path = resolve_filesystem(path)
    aliases = [path, os.path.realpath(filesystem_path)] if is_local(filesystem) else [path]
    directory_path = canonicalize_path(directory.path)
    if any(directory.find_name(alias) or canonicalize_path(alias) == directory_path for alias in aliases):
        raise FolderError(
            f"{setting}, which belongs to the run that this one would archive. Give this run another "
            "`checkpoint.dir`, or copy that checkpoint out of the directory and start from the copy."
        )


def _format_ownership_error(
    directory: RunDirectory, last_name: str, resume_path: str | None, changes: Sequence[str]
) -> str:
    owner = directory.read_latest_metadata()
    details = [last_name] + ([f"step {owner.step:,}"] if owner.step >= 0 else [])
    details += [f"run {owner.run}"] if owner.run else []
    lines = [f"{directory.path} holds the checkpoints of another run ({', '.join(details)})."]
    if resume_path:
        lines.append(f"This fit resumes from {resume_path}, which is not part of that run.")
    if changes:
        lines.append("From that run to this one:")
        lines += [f"  {change}" for change in changes[:_MAX_LISTED_CHANGES]]
        if len(changes) > _MAX_LISTED_CHANGES:
            lines.append(f"  and {len(changes) - _MAX_LISTED_CHANGES} more")
    else:
        lines.append("No recorded setting differs between that run and this one.")
    ckpt_path = "last" if owner.run else directory.get_path(last_name)
    lines += [
        "Nothing was changed. Choose one:",
        f'  resume that run   trainer.fit(..., ckpt_path="{ckpt_path}"), or --ckpt_path under a CLI',
        "  rename this one   set `checkpoint.dir`, or PoolCheckpoint(dirpath=...), to a new directory",
    ]
    if not (resume_path and directory.find_name(resume_path)):
        lines.append('  archive that run  set `checkpoint.if_exists: archive`, or if_exists="archive"')
    return "\n".join(lines)


def _generate_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
