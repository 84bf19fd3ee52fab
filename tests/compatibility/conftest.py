import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.compatibility.scenarios import FIXTURE_DIRECTORY


@pytest.fixture(params=["format_1/python_3.11", "format_1/python_3.13", "format_2/python_3.15"])
def read_expected(request, monkeypatch):
    """Copy the files of one release to the working directory, and return a reader of `expected/`."""
    shutil.copytree(FIXTURE_DIRECTORY / request.param, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    return lambda name: json.loads(Path(f"expected/{name}.json").read_text())
