"""Stored lambdas and inner functions resolve to the same code, or to an error."""

import importlib.util
import itertools
import sys
import textwrap
from pathlib import Path

import pytest

import lightning_cfg as lc
from lightning_cfg import make
from lightning_cfg.errors import GraphError
from lightning_cfg.reflection.fingerprints import compute_fingerprint

SOURCE = """
from torch import nn

class Model(nn.Module):
    def __init__(self, scale=2):
        super().__init__()
{}
"""
VERSION_NUMBERS = itertools.count()


@pytest.fixture
def define_model(monkeypatch):
    """Return a function that imports a new version of one module, from the statements of a constructor."""

    def import_version(*statements, has_source=True):
        path = Path(f"version_{next(VERSION_NUMBERS)}.py").resolve()
        source = SOURCE.format(textwrap.indent("\n".join(statements), " " * 8))
        if has_source:
            path.write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("edited", path))
        monkeypatch.setitem(sys.modules, "edited", module)
        exec(compile(source, str(path), "exec"), vars(module))
        return module.Model

    return import_version


@pytest.mark.parametrize("has_source", [True, False])
def test_from_yaml_reordered_lambdas_resolve_to_same_code(define_model, has_source):
    statements = [
        "self.a = lambda x: x * 2 + 1",
        "self.b = lambda x: x * 2 + 3",
        "self.c = lambda x: x * 2 - 1",
    ]
    text = lc.to_yaml(define_model(*statements, has_source=has_source)())
    define_model("self.new = lambda x: 0", *reversed(statements), has_source=has_source)
    model = lc.from_yaml(text)
    assert [model.a(10), model.b(10), model.c(10)] == [21, 23, 19]


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + 1", "x + 2"),
        ("x + 1", "x - 1"),
        ("x + 1", "x + 1.0"),
        ("x + 0", "x + False"),
        ("x * 0.0", "x * -0.0"),
        ("x < 1", "x <= 1"),
        ("x is None", "x is not None"),
        ("x[1:]", "x[:1]"),
        ("x.sum((0, 1))", "x.sum((0, 2))"),
        ("x.sum(dim=0)", "x.sum(keepdim=0)"),
        ("scale - x", "x - scale"),
        ("[y + 1 for y in x]", "[y + 2 for y in x]"),
        ("lambda y=1: y", "lambda y=2: y"),
        ("x or None", "x and None"),
        ("f'{x!r}'", "f'{x!s}'"),
    ],
)
def test_from_yaml_only_lambda_edited_raises(define_model, old, new, has_source):
    text = lc.to_yaml(define_model(f"self.a = lambda x: {old}", has_source=has_source)())
    define_model(f"self.a = lambda x: {new}", has_source=has_source)
    with pytest.raises(GraphError, match=r"<lambda> inside edited\.Model\.__init__.*into="):
        lc.from_yaml(text)


def test_from_yaml_reformatted_function_resolves(define_model):
    text = lc.to_yaml(define_model("def shift(x, by=1): return x*scale+by", "self.a = shift")())
    define_model(
        "def shift(x: int, by=5) -> int:", '    "Shift."', "    return (x * scale) + by  # A comment."
    )
    assert lc.from_yaml(text).a(10) == 21


def test_to_yaml_file_edited_after_import_records_running_code(define_model):
    model = define_model("self.a = lambda x: x + 100")()
    path = Path(sys.modules["edited"].__file__)
    path.write_text(path.read_text().replace("100", "2000"))
    text = lc.to_yaml(model)
    assert lc.from_yaml(text).a(0) == 100
    define_model("self.a = lambda x: x + 2000")
    with pytest.raises(GraphError, match="bytecode differs"):
        lc.from_yaml(text)


def test_from_yaml_missing_source_raises(define_model):
    text = lc.to_yaml(define_model("self.a = lambda x: x + 7")())
    define_model("", "self.a = lambda x: x + 7", has_source=False)
    with pytest.raises(GraphError, match="source file is missing"):
        lc.from_yaml(text)


def test_compute_fingerprint_fixed_source_has_stored_value(define_model):
    function = define_model("self.a = lambda x, *, y=1: [z[1:, -1] * scale for z in x if z is not y]")().a
    assert compute_fingerprint(function.__code__) == "source:be936679b84ee273"  # Also under Python 3.13.


# The addresses of the first statement under Python 3.11 and 3.13.
@pytest.mark.parametrize("address", ["e9e0b9c6 1/1", "cc8d4822 1/1"])
def test_inner_function_format_1_address_resolves_until_edited(define_model, address):
    statements = [f"self.a = lambda x: [y[1:] * 2 for y in x] + [{last}]" for last in (-1, 3)]
    function = make.inner_function(define_model(*reversed(statements)).__init__, "<lambda>", address)
    assert function(["ab"]) == ["bb", -1]
    edited_class = define_model(statements[0].replace("-1", "4"), statements[1])
    with pytest.raises(GraphError, match="has changed since the save"):
        make.inner_function(edited_class.__init__, "<lambda>", address)
