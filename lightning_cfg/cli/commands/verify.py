"""``verify``: check the checksums of checkpoints."""

import posixpath
from argparse import Namespace
from typing import Literal, NamedTuple

from rich.text import Text

from lightning_cfg.checkpoint.directory.listing import RunDirectory, is_checkpoint_name
from lightning_cfg.checkpoint.reader.byte_source import translate_read_errors
from lightning_cfg.checkpoint.verification import verify_checkpoint
from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.layout import make_cell
from lightning_cfg.cli.commands.output import print_json, print_lines, show_progress
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError
from lightning_cfg.reporting.run_listing import find_run_directories
from lightning_cfg.utils.filesystem import resolve_filesystem, strip_credentials

#: The style and the exit status of each result.
_RESULTS = {
    "intact": ("green", 0),
    "unchecked": ("yellow", 0),
    "corrupt": ("red", 1),
    "unreadable": ("red", 2),
}


class _Verification(NamedTuple):
    checkpoint: str
    result: Literal["intact", "unchecked", "corrupt", "unreadable"]
    message: str | None = None


def add_arguments(parser: CommandParser) -> None:
    help_text = "a checkpoint, a directory for every checkpoint in or below it, or the URL of either"
    parser.add_argument("paths", metavar="PATH", nargs="+", help=help_text)
    parser.add_json_flag()


def run_command(arguments: Namespace) -> int:
    """Verify each checkpoint. Return 1 if any is corrupt, and 2 if any could not be read."""
    checkpoints = dict.fromkeys(
        checkpoint for path in arguments.paths for checkpoint in _find_checkpoints(path)
    )
    verifications = []
    for number, checkpoint in enumerate(checkpoints, 1):
        verifications.append(_verify_file(checkpoint, f"Verifying {number:,} of {len(checkpoints):,}"))
        if not arguments.json:
            print_lines([_format_verification(verifications[-1])])
    if arguments.json:
        print_json([verification._asdict() for verification in verifications])
    return max(_RESULTS[verification.result][1] for verification in verifications)


def _find_checkpoints(path: str) -> list[str]:
    if path.startswith(("http://", "https://")) or is_checkpoint_name(path.rstrip("/")):
        return [path]
    with translate_read_errors(path):
        filesystem, filesystem_path = resolve_filesystem(path)
        if not filesystem.isdir(filesystem_path) or filesystem.isfile(f"{filesystem_path}/.metadata"):
            return [path]  # A file, or a sharded checkpoint.
        directories = [
            path if name == "." else posixpath.join(path, name) for name in find_run_directories(path)
        ]
        checkpoints = [
            posixpath.join(directory, name)
            for directory in directories
            for name in sorted(RunDirectory(directory).list_run_files())
        ]
    if not checkpoints:
        raise CheckpointError(
            f"There is no .ckpt file in or below {path}. Pass a checkpoint or a run directory."
        )
    return checkpoints


def _verify_file(path: str, progress_description: str) -> _Verification:
    name = strip_credentials(path)
    try:
        with show_progress(progress_description) as progress:
            result = verify_checkpoint(path, progress=progress)
    except CorruptCheckpointError as error:
        return _Verification(name, "corrupt", str(error))
    except CheckpointError as error:
        return _Verification(name, "unreadable", str(error))
    if result.has_checksums:
        return _Verification(name, "intact")
    return _Verification(name, "unchecked", "The structure is valid, but the file stores no checksums.")


def _format_verification(verification: _Verification) -> Text:
    checkpoint, result, message = verification
    line = Text.assemble((f"{result:<11}", _RESULTS[result][0]), make_cell(checkpoint), overflow="fold")
    return line.append_text(make_cell(f"  {message}", "dim")) if message else line
