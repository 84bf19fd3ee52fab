"""Every code block of the manual runs, and every link resolves."""

import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import lightning_cfg as lc
from lightning_cfg.hardware.matmul_precision import MatmulSettings
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# `diff` exits with 1 on a difference, and `make test` would start these tests again.
SHELL_PRELUDE = """
set -e
lightning-cfg() { command lightning-cfg "$@" || [[ $? == 1 && $1 == diff ]]; }
make() { command make --dry-run --directory "$CHECKOUT" "$@"; }
"""


def extract_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_config(code):
    """Write a block that names its file for later blocks. Any other must be a valid config by itself."""
    name = re.match(r"# (\S+\.yaml)\n", code)
    path = Path(name[1] if name else "fragment.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)
    if not name:
        lc.default_callbacks(lc.load_yaml(path, "no"))


def run_shell(code):
    shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "CHECKOUT": str(ROOT)}
    result = subprocess.run(
        ["bash", "-c", SHELL_PRELUDE + code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, code + result.stderr


@pytest.mark.filterwarnings("default::lightning_cfg.LightningCfgWarning")
@pytest.mark.parametrize("page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_docs_code_blocks_run(page, monkeypatch):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr("lightning_cfg.to_config.handlers", [])
    precision = MatmulSettings.capture()
    try:
        for language, code in extract_code_blocks(page):
            if language == "yaml":
                write_config(code)
            elif language == "python":
                exec(compile(code, str(page), "exec"), vars(module))
            elif language in ("sh", "bash"):
                run_shell(code)
            else:
                assert language == "text", f"Nothing runs a {language!r} block."
    finally:
        precision.restore()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
