import sys
import types

import pytest

from lightning_cfg.resume.attribute_state import AttributeTracker


@pytest.mark.parametrize(
    ("module_name", "directory", "is_stored"),
    [
        ("user_site_library", "other/site-packages", False),
        ("debian_library", "other/dist-packages", False),
        ("torch.source_build", "checkout", False),
        ("user_project", "checkout", True),
    ],
)
def test_attribute_tracker_stores_only_user_objects(monkeypatch, tmp_path, module_name, directory, is_stored):
    module = types.ModuleType(module_name)
    module.__file__ = str(tmp_path / directory / "module.py")
    monkeypatch.setitem(sys.modules, module_name, module)
    root = types.SimpleNamespace(helper=type("Helper", (), {"__module__": module_name})())
    tracker = AttributeTracker(lambda: {"model": root})
    root.helper.count = 1
    assert ("model.helper.count" in tracker.capture_state()) == is_stored
