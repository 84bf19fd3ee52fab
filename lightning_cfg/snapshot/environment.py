"""Capture the environment of a run: versions, commit, seed, command line and hardware."""

import inspect
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

from lightning.pytorch import Trainer

from lightning_cfg.hardware.summary import get_effective_hardware

_GIT_TIMEOUT_SECONDS = 10


def capture_environment(trainer: Trainer, names: Iterable[str]) -> dict[str, Any]:
    """Return the environment, with the version of each package that occurs in the dotted ``names``."""
    seed = os.environ.get("PL_GLOBAL_SEED", "")
    packages = {"lightning", "lightning_cfg", "torch", *(name.partition(".")[0] for name in names)}
    versions = {package: _get_version(package) for package in sorted(packages - sys.stdlib_module_names)}
    return {
        "versions": {
            "python": platform.python_version(),
            **{name: text for name, text in versions.items() if text},
        },
        "platform": f"{platform.system()} {platform.machine()}",
        "git": _read_git_status(_get_source_directory(type(trainer.lightning_module)))
        or _read_git_status(os.getcwd()),
        "seed": int(seed) if seed.isdecimal() else None,
        "command": list(sys.argv),
        "hardware": get_effective_hardware(trainer),
    }


def _get_version(package: str) -> str | None:
    if version := vars(sys.modules.get(package, sys)).get("__version__"):
        return str(version)
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(package)
    return None


def _get_source_directory(cls: type) -> str:
    with suppress(OSError, TypeError):
        return os.path.dirname(os.path.abspath(inspect.getfile(cls)))
    return os.getcwd()


def _read_git_status(directory: str) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(
            command, cwd=directory, capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return {"commit": headers.get("branch.oid"), "dirty": len(lines) > len(headers)}
