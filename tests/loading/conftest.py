import importlib
import sys
from pathlib import Path

import pytest


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def remove_modules():
        for name in ("layers", "moved"):
            sys.modules.pop(name, None)
            (tmp_path / f"{name}.py").unlink(missing_ok=True)

    def write(name, source):
        remove_modules()
        Path(f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    remove_modules()
