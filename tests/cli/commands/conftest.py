import contextlib
import json
import re
import shutil
from typing import NamedTuple

import pytest
from rich import reconfigure

from lightning_cfg.cli.program import main
from tests.reporting.example_runs import train_example_runs


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def reject_constant(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=reject_constant)

    @property
    def lines(self):
        """The output lines, without color codes and with whitespace collapsed."""
        return [" ".join(line.split()) for line in self.uncoloured.splitlines()]

    @property
    def uncoloured(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", self.out)


@pytest.fixture(scope="session")
def example_runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    with contextlib.chdir(directory):
        train_example_runs()
    return directory


@pytest.fixture
def runs(example_runs_directory, tmp_path):
    shutil.copytree(example_runs_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def program(capsys, monkeypatch):
    """Return a function that runs a command in this process, piped or on an 80-column terminal."""

    def run_command(*arguments, terminal=False):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.delenv("NO_COLOR", raising=False)
        reconfigure()
        capsys.readouterr()
        return CommandResult(main(list(map(str, arguments))), *capsys.readouterr())

    yield run_command
    monkeypatch.undo()
    reconfigure()
