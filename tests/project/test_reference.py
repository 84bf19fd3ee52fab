"""The reference and the docstrings agree with the code. To update: python -m tests.project.reference"""

import inspect
import re

import pytest

import lightning_cfg as lc
from lightning_cfg import errors
from lightning_cfg.cli.request.validation import PACKAGE_KEYS
from lightning_cfg.saving.settings import CHECKPOINT_KEYS
from lightning_cfg.utils.signatures import get_signature
from tests.project.reference import API_HEADING, PAGE, format_signature, get_public_callables, parse_docstring

public_callables = pytest.mark.parametrize("name", get_public_callables())


def get_parameter_names(target):
    return list(get_signature(target).parameters)


@public_callables
def test_reference_entry_has_signature_and_every_parameter(name):
    target = getattr(lc, name)
    entry = PAGE.read_text().partition(f"### `{name}`\n")[2].partition("\n### ")[0]
    assert f"`{format_signature(name, target)}`" in entry
    assert set(re.findall(r"^\| `\**(\w+)` \|", entry, re.MULTILINE)) == set(get_parameter_names(target))


@public_callables
def test_docstring_public_name_has_arguments_result_and_example(name):
    target = getattr(lc, name)
    docstring = inspect.getdoc(target)
    documented = {
        item.arg_name.lstrip("*") for item in parse_docstring(target).params if item.args[0] == "param"
    }
    assert documented == set(get_parameter_names(target))
    assert "Example:" in docstring
    if inspect.isfunction(target):
        assert re.search("^(Returns|Yields):", docstring, re.MULTILINE)
        assert "Raises:" in docstring or not re.search(
            r"^\s+raise\b", inspect.getsource(target), re.MULTILINE
        )


def test_reference_lists_every_export_and_error():
    error_names = [
        name for name, value in vars(errors).items() if getattr(value, "__module__", "") == errors.__name__
    ]
    names = [*lc.__all__, *(name for name in error_names if inspect.isclass(getattr(errors, name)))]
    text = PAGE.read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_reference_lists_every_config_key():
    documented = set(re.findall(r"`([\w.<>]+)`", PAGE.read_text().partition(API_HEADING)[0]))
    assert set(PACKAGE_KEYS) <= {key.partition(".")[0] for key in documented}
    sections = {"freeze": lc.Freeze, "hardware": lc.Hardware, "resume": lc.ResumeGuard}
    section_keys = {section: get_parameter_names(callback) for section, callback in sections.items()}
    for section, keys in {**section_keys, "checkpoint": CHECKPOINT_KEYS}.items():
        expected = {f"{section}.{key}" for key in keys}
        assert {key for key in documented if key.startswith(f"{section}.")} == expected
