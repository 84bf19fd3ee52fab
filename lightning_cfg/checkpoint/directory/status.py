"""Read and write the file that holds the status of a checkpoint directory's run. Imports no torch."""

import hashlib
import json
import os
import platform
import posixpath
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from lightning_cfg.errors import CheckpointError
from lightning_cfg.utils.filesystem import open_atomic, resolve_filesystem

STATUS_FILE_NAME = ".status.json"
HEARTBEAT_INTERVAL_SECONDS = 60.0
HEARTBEAT_TIMEOUT_SECONDS = 300.0

_FIELD_TYPES = {"run": str, "step": int, "config": dict, "updated": float, "machine": str, "pid": int}


class RunStatus(StrEnum):
    """Whether a fit is in progress, or how it ended."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class StatusRecord(NamedTuple):
    """The contents of a status file. ``config`` lets ``ls`` describe a run that has no checkpoint."""

    run_id: str
    status: RunStatus
    step: int
    config: Mapping[Any, Any]


def write_status(directory: str, record: StatusRecord) -> None:
    """Replace the status file of ``directory``, adding the time and the identity of this process."""
    fields = {
        "run": record.run_id,
        "status": record.status,
        "step": record.step,
        "config": record.config,
        "updated": time.time(),
        "machine": _get_machine_id(),
        "pid": os.getpid(),
    }
    with open_atomic(posixpath.join(directory, STATUS_FILE_NAME)) as stream:
        stream.write(json.dumps(fields, default=str).encode())


def read_status(directory: str) -> StatusRecord | None:
    """Return the status record of ``directory``, or None if it has no status file.

    A killed process cannot update the file, so ``running`` is reported as ``interrupted`` if the process no
    longer exists on this machine, or the last heartbeat is older than ``HEARTBEAT_TIMEOUT_SECONDS``.

    Raises:
        CheckpointError: The file is malformed.
    """
    path = posixpath.join(directory, STATUS_FILE_NAME)
    filesystem, filesystem_path = resolve_filesystem(path)
    try:
        fields = json.loads(filesystem.cat_file(filesystem_path))
        status = RunStatus(fields["status"])
        for name, expected_type in _FIELD_TYPES.items():
            if type(fields[name]) is not expected_type:
                raise TypeError(f"{name!r} must have the type {expected_type.__name__}")
    except FileNotFoundError:
        return None
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is not a valid status file ({error!r:.200}). Delete it: no checkpoint depends on it."
        ) from None
    if status is RunStatus.RUNNING and (
        time.time() - fields["updated"] > HEARTBEAT_TIMEOUT_SECONDS
        or (fields["machine"] == _get_machine_id() and _has_process_exited(fields["pid"]))
    ):
        status = RunStatus.INTERRUPTED
    return StatusRecord(fields["run"], status, fields["step"], fields["config"])


def _get_machine_id() -> str:
    """Hash the host name and the PID namespace, which together define the scope of a process ID."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{platform.node()} {namespace}".encode()).hexdigest()[:16]


def _has_process_exited(pid: int) -> bool:
    if sys.platform != "win32":  # On Windows, signal 0 is CTRL_C_EVENT and not an existence check.
        try:
            os.kill(pid, 0)
        except (OverflowError, ProcessLookupError):
            return True
        except PermissionError:
            pass  # The process exists and belongs to another user.
    return False
