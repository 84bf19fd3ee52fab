import json
import os
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg import update_yaml_scalar
from lightning_cfg.config.composer import compose_document
from lightning_cfg.config.dialect import Dumper, parse_yaml
from lightning_cfg.config.nodes import is_same_data, iter_leaf_origins
from lightning_cfg.errors import ConfigError
from tests.config.support import documents, scalars, texts, write_files


def edit_text(text, key_path, value, encoding="utf-8"):
    path = Path("a.yaml")
    path.write_bytes(text.encode(encoding))
    assert update_yaml_scalar(path, key_path, value) is True
    return path.read_bytes().decode(encoding)


@pytest.mark.parametrize(
    ("before", "key_path", "value", "after"),
    [
        ("# 😀\nm:\n  lr:   1  # rate\nlr: 1\n", "m.lr", 1e-5, "# 😀\nm:\n  lr:   1.0e-05  # rate\nlr: 1\n"),
        ("\ufeffa: 1\r\nb: 2", ["b"], "x # y: z", "\ufeffa: 1\r\nb: 'x # y: z'"),
        ("a: {b: [1, 2], c: 3}", "a.b.1", "x, y]", "a: {b: [1, 'x, y]'], c: 3}"),
        ('a: "x"\n', "a", "y", 'a: "y"\n'),
        ('a: "x"\n', "a", 2, "a: 2\n"),
        ("a: x\n", "a", "no", "a: 'no'\n"),
        ("a: x\n", "a", "1\n2", 'a: "1\\n2"\n'),
        ("a:  # unset\nb: 1", "a", True, "a: true  # unset\nb: 1"),
        ("a: {b, c: }", "a.b", 1, "a: {b: 1, c: }"),
        ("-\n- 1", [0], None, "-\n- 1"),
        ("a: 1e-3", "a", 0.001, "a: 1e-3"),
        ("a: 1", "a", True, "a: true"),
        ("a: &x !!str 1\n", "a", 2, "a: &x 2\n"),
        ("a: !!str\nb: 1", "a", 2, "a: 2\nb: 1"),
        ("a: &x 1\nb: *x\n", "b", 2, "a: &x 1\nb: 2\n"),
        ("a: |-  # why\r\n  x\r\n  y\r\n\r\n# next\r\nb: 1", "a", "z", "a: z  # why\r\n\r\n# next\r\nb: 1"),
        ("a: one\n  two\nb: 1", "a", "z", "a: z\nb: 1"),
        ("a.b: {0: x, no: y}", "a.b.0", Path("p/q"), "a.b: {0: p/q, no: y}"),
        ("no: 1", ("no",), np.float32(0.5), "no: 0.5"),
        ("a: x", "a", "ck/${language}", "a: 'ck/${language}'"),
    ],
)
def test_update_yaml_scalar_any_layout_changes_only_the_value(before, key_path, value, after):
    assert edit_text(before, key_path, value) == after


def test_update_yaml_scalar_utf16_file_keeps_encoding():
    assert edit_text("\ufeffé: 1\r\n", "é", "ü", "utf-16-le") == "\ufeffé: ü\r\n"


@pytest.mark.parametrize("value", [float("inf"), 1e-5, "\x1b[0m", "é😀"])
def test_update_yaml_scalar_json_file_writes_json_literal(value):
    assert update_yaml_scalar(write_files("config.json", '{"a": 1}'), "a", value)
    assert json.loads(Path("config.json").read_bytes()) == {"a": value}


def test_update_yaml_scalar_compact_json_stays_valid():
    assert update_yaml_scalar(write_files("a.json", '{"a":1}'), "a", "x")
    assert json.loads(Path("a.json").read_text()) == {"a": "x"}


@pytest.mark.parametrize("key_path", ["b", "a.b", "list.1", "inherited"])
def test_update_yaml_scalar_missing_key_returns_false(key_path):
    write_files("base.yaml", "inherited: 1")
    path = write_files("a.yaml", "extends: base.yaml\na: 1\nlist: [1]")
    before = path.stat()
    assert update_yaml_scalar(path, key_path, 2) is False
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    ("text", "key_path", "value", "message"),
    [
        ("a: &x 1\nb: *x", "a", 2, "through an alias, that would also change b"),
        ("a: &x {k: 1}\nb: *x", "b.k", 2, "also change a.k"),
        ("a: &x {k: 1}\nb: {<<: *x}", "b.k", 2, "also change a.k"),
        ("a: &x {k: 1}\nb: {<<: *x}", "a.k", 2, "also change b.k"),
        ("a: 1\na: 1", "a", 2, "written twice"),
        ("a: {k: 1}", "a", 2, "is a mapping, not a scalar"),
        ("a: 1", "a", [2], "got list"),
        ("a: 1", "", 2, "path is empty"),
        ("a: [", "a", 2, "invalid YAML"),
    ],
)
def test_update_yaml_scalar_rejected_edit_keeps_file(text, key_path, value, message):
    with pytest.raises(ConfigError, match=message):
        update_yaml_scalar(write_files("a.yaml", text), key_path, value)
    assert Path("a.yaml").read_text() == text


def test_update_yaml_scalar_symlink_keeps_link_and_permissions():
    target = write_files("real/a.yaml", "a: 1")
    target.chmod(0o640)
    os.symlink(target, "link.yaml")
    update_yaml_scalar("link.yaml", "a", 2)
    assert (Path("link.yaml").is_symlink(), target.stat().st_mode & 0o777, target.read_text()) == (
        True,
        0o640,
        "a: 2",
    )


def test_update_yaml_scalar_failed_write_keeps_file(monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        update_yaml_scalar(write_files("a.yaml", "a: 1"), "a", 2)
    assert (os.listdir(), Path("a.yaml").read_text()) == (["a.yaml"], "a: 1")


@given(
    documents(),
    scalars,
    st.sampled_from([False, True, None]),
    st.sampled_from([None, '"', "'", "|", ">"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.data(),
)
def test_update_yaml_scalar_any_value_round_trips(data, value, flow, style, newline, bom, draws):
    data = {"first": 0, **data}
    layout = {"default_flow_style": flow, "default_style": style, "line_break": newline, "width": 20}
    text = f"# é{newline}{yaml.dump(data, Dumper=Dumper, allow_unicode=True, **layout)}# end{newline}"
    root = compose_document(text, "a.yaml")
    paths = [
        keys
        for keys, _ in iter_leaf_origins(root)
        if not isinstance(reduce(getitem, keys, data), dict | list)
    ]
    keys = draws.draw(st.sampled_from(paths))
    start, end = reduce(lambda node, key: node.value[key], keys, root).span

    result = edit_text(bom + text, keys, value)

    reduce(getitem, keys[:-1], data)[keys[-1]] = value
    assert is_same_data(parse_yaml(result.encode(), "a.yaml"), data)
    assert is_same_data(yaml.load(result.encode(), yaml.CSafeLoader), data)
    assert result.startswith(bom + text[:start])
    assert result.endswith(text[end:])


@given(
    documents(keys=texts),
    scalars,
    st.booleans(),
    st.sampled_from([None, 2, "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_update_yaml_scalar_any_json_dump_changes_only_the_value(data, value, ensure_ascii, indent, encoding):
    def dump_json(last):
        return json.dumps({"😀": data, "last": last}, ensure_ascii=ensure_ascii, indent=indent)

    path = Path("a.json")
    path.write_bytes(dump_json("old").encode(encoding))
    assert update_yaml_scalar(path, "last", value)
    expected = json.dumps(value, ensure_ascii=False).join(dump_json("old").rsplit('"old"', 1))
    assert path.read_bytes() == expected.encode(encoding)
