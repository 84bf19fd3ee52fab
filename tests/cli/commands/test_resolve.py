from pathlib import Path

import pytest

import lightning_cfg as lc
from tests.reporting.example_runs import BASE_CONFIG, MARKUP, PASSWORD


def test_resolve_output_loads_as_same_config(runs, program):
    overrides = ["model.lr=3e-4", r"literal=\${kept}", "word=010x", f"note=x{MARKUP}"]
    result = program("resolve", "wide.yaml", overrides[0], "--language", "no", *overrides[1:])
    Path("flat.yaml").write_text(result.out, encoding="utf-8")
    expected = lc.load_yaml("wide.yaml", "no", overrides=overrides)
    assert lc.load_yaml("flat.yaml") == expected and PASSWORD in result.out
    assert program("resolve", "flat.yaml", "--json").json == expected
    assert not set("\x1b\x9b\u202e") & set(program("resolve", "flat.yaml", terminal=True).uncoloured)


def test_resolve_explain_prints_origins(runs, program):
    lines = program("resolve", "wide.yaml", "--explain", "depth=2").lines
    assert {"depth = 2 # override depth", "model.width = 7 # wide.yaml:3"} <= set(lines)
    entry = program("resolve", "wide.yaml", "--explain", "--json").json["checkpoint.dir"]
    assert entry == {"value": "runs/wide", "source": "base.yaml", "line": 8, "template": "runs/${name}"}


def test_resolve_keep_unresolved_prints_placeholder(program):
    Path("a.yaml").write_text("out: ${hydra:run.dir}\n")
    assert program("resolve", "a.yaml").status == 2
    assert program("resolve", "a.yaml", "--keep-unresolved").out == "out: ${hydra:run.dir}\n"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.lr", "3e-4", 3e-4),
        ("model.lr", "-1e-3", -1e-3),
        ("model.lr", "null", None),
        ("model.lr", "no", False),
        ("language", "no", "no"),
        ("model.lr", "'12'", "12"),
        ("model.lr", "a: b # c", "a: b # c"),
        ("model.lr", "${depth}", 48),
    ],
)
def test_set_scalar_changes_one_line(program, key, text, value):
    Path("a.yaml").write_text(BASE_CONFIG)
    assert program("set", "a.yaml", key, text) == (0, "", "")
    actual = lc.cfg_get(lc.load_yaml("a.yaml"), *key.split("."))
    assert (actual, type(actual)) == (value, type(value))
    after = Path("a.yaml").read_text()
    assert (
        len(set(after.splitlines()) - set(BASE_CONFIG.splitlines())) == 1 and "# Found by a sweep." in after
    )
