"""The package's structure: import direction, private Lightning access, dependencies and public names."""

import ast
import graphlib
import importlib.metadata
import re
import sys
import tomllib

import pytest

import lightning_cfg as lc
from tests.support import ROOT, run_python

PACKAGE = ROOT / "lightning_cfg"
LAYERS = [
    {"errors", "utils"},
    {"config", "hardware"},
    {"params"},
    {"reflection"},
    {"make"},
    {"graph"},
    {"checkpoint"},
    {"integration"},
    {"freezing"},
    {"loading", "snapshot"},
    {"reporting"},
    {"saving"},
    {"resume"},
    {"callbacks"},
    {"cli", "__main__"},
]
# Only a list of Lightning's private attribute names. It imports nothing, so any layer may use it.
ATTRIBUTE_NAMES_MODULE = "lightning_cfg.integration.module_attributes"
# Imported only to handle a value of that library, so the user's program has installed it.
OPTIONAL_IMPORTS = {"omegaconf", "peft", "tokenizers"}


@pytest.fixture(scope="module")
def syntax_trees():
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(
            path.read_text(), feature_version=(3, 12)
        )
        for path in PACKAGE.rglob("*.py")
        if path.name != "__init__.py"
    }


def find_imported_names(tree):
    """Yield the dotted name of everything that `tree` imports, also inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports(syntax_trees):
    return {name: syntax_trees.keys() & find_imported_names(tree) for name, tree in syntax_trees.items()}


def get_layer_index(module_name):
    return next(index for index, packages in enumerate(LAYERS) if module_name.split(".")[1] in packages)


def test_imports_every_module_uses_lower_layers(imports):
    violations = [
        (name, imported)
        for name in imports
        for imported in imports[name]
        if get_layer_index(imported) > get_layer_index(name) and imported != ATTRIBUTE_NAMES_MODULE
    ]
    assert violations == []


def test_imports_whole_package_has_no_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_dependencies_declared_equal_imported(syntax_trees):
    def normalize_name(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    packages = {
        name.partition(".")[0] for tree in syntax_trees.values() for name in find_imported_names(tree)
    }
    packages -= {*sys.stdlib_module_names, *OPTIONAL_IMPORTS, "lightning_cfg"}
    distributions = importlib.metadata.packages_distributions()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {normalize_name(distributions[name][0]) for name in packages} == set(map(normalize_name, declared))


@pytest.mark.slow
def test_import_reading_functions_needs_no_heavy_library():
    code = "import sys, lightning_cfg as lc; lc.load_yaml, lc.read_snapshot, lc.diff; print(*sys.modules)"
    assert {"fiddle", "lightning", "torch"}.isdisjoint(run_python("-c", code).stdout.split())


@pytest.mark.parametrize("name", lc.__all__)
def test_public_name_is_in_reference(name):
    assert getattr(lc, name) is not None
    assert f"`{name}" in (ROOT / "docs" / "reference.md").read_text()
