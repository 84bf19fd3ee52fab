import json
import math
import os
from functools import reduce

import fsspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightning_cfg import explain, load_yaml, update_yaml_scalar
from lightning_cfg.config import files as family
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.errors import ConfigError
from tests.config.support import load_text, write_files


def test_load_yaml_parent_path_is_relative_to_child():
    write_files("shared/root.yaml", "model: {width: 8, depth: 2}\nlayers: [1, 2]")
    write_files("shared/base.yaml", "extends: root.yaml\nmodel: {depth: 3}")
    cfg = load_yaml(write_files("runs/a.yaml", "extends: ../shared/base.yaml\nlayers: [3]"))
    assert cfg == {"model": {"width": 8, "depth": 3}, "layers": [3]}
    assert type(cfg) is dict
    assert yaml.safe_load(yaml.safe_dump(cfg)) == cfg


def test_load_yaml_several_parents_later_one_wins():
    write_files("a.yaml", "{x: a, y: a, z: a}")
    write_files("b.yaml", "{y: b, z: b}")
    assert load_text("extends: [a.yaml, b.yaml]\nz: child") == {"x": "a", "y": "b", "z": "child"}


def test_load_yaml_shared_grandparent_applies_once():
    write_files("base.yaml", "width: 8\nlr: 1\ntags+: [base]")
    write_files("wide.yaml", "extends: base.yaml\nwidth: 64\ntags+: [wide]")
    write_files("slow.yaml", "extends: base.yaml\nlr: 0.1\ntags+: slow")
    assert load_text("extends: [wide.yaml, slow.yaml]") == {
        "width": 64,
        "lr": 0.1,
        "tags": ["base", "wide", "slow"],
    }


def test_load_yaml_plus_key_appends_and_null_clears():
    write_files(
        "base.yaml",
        "trainer: {callbacks: [a]}\nfreeze: {match: x}\npretrain_languages: [de, en]\nlanguage: fr",
    )
    cfg = load_text(
        "extends: base.yaml\ntrainer: {callbacks+: [b]}\nfreeze: null\npretrain_languages: null\nc++: 1"
    )
    assert cfg == {
        "trainer": {"callbacks": ["a", "b"]},
        "freeze": None,
        "pretrain_languages": None,
        "language": "fr",
        "c++": 1,
        "corpus": "fr",
    }


def test_load_yaml_child_of_placeholder_merges_after_resolution():
    write_files("base.yaml", "small: {a: 1, b: 1}\nmodel: ${small}\nsome: [1]\nall: ${some}")
    cfg = load_text("extends: base.yaml\nmodel: {b: 2}\nall+: ${some}", overrides=["model.c=3", "all+=4"])
    assert (cfg["model"], cfg["small"], cfg["all"]) == ({"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 1}, [1, 1, 4])


def test_load_yaml_aliased_values_are_independent_copies():
    cfg = load_text("a: &a {x: [1]}\nb: *a\nc: *a\nd: ${a}", overrides=["b.x.0=2"])
    cfg["c"]["x"].append(3)
    cfg["d"]["x"].append(4)
    assert (cfg["a"], cfg["b"]) == ({"x": [1]}, {"x": [2]})


def test_load_yaml_empty_file_returns_empty_dict():
    write_files("empty.yaml", "")
    assert load_yaml("empty.yaml") == load_text("extends: empty.yaml") == load_text("extends:") == {}


def test_load_yaml_symlinked_file_finds_parent_of_target():
    write_files("real/base.yaml", "a: 1")
    write_files("real/deep/child.yaml", "extends: ../base.yaml")
    os.symlink("real/deep/child.yaml", "link.yaml")
    os.symlink("real/deep", "directory")
    assert load_yaml("link.yaml") == load_yaml("directory/child.yaml") == {"a": 1}


def test_load_yaml_fsspec_url_reads_parents(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(
        {f"{root}/base.yaml": b"a: 1", f"{root}/x/a.yaml": b"extends: ../base.yaml"}
    )
    assert load_yaml(f"{root}/x/a.yaml") == load_text(f"extends: {root}/x/a.yaml") == {"a": 1}


@pytest.mark.parametrize("content", [None, b"a: [", b"extends: a.yaml", b"extends: b.yaml", b"a: ${b}"])
def test_load_yaml_url_with_password_never_shows_it(tmp_path, content):
    url = f"memory://me:hunter2@{tmp_path.name}/a.yaml"
    if content:
        fsspec.filesystem("memory").pipe(url, content)
    with pytest.raises(ConfigError, match=f"memory://{tmp_path.name}/") as raised:
        load_yaml(url)
    assert "hunter2" not in f"{raised.value} {raised.value.__cause__} {raised.value.__context__}"
    fsspec.filesystem("memory").pipe(url, b"a: 1")
    assert update_yaml_scalar(url, "a", 2)
    assert str(explain(url)) == f"a = 2  # memory://{tmp_path.name}/a.yaml:1"


def test_load_yaml_parent_count_is_limited():
    for number in range(family.MAX_FILES):
        write_files(f"{number}.yaml", f"extends: {number + 1}.yaml")
    write_files(f"{family.MAX_FILES}.yaml", "a: 1")
    assert load_yaml("1.yaml") == {"a": 1}
    with pytest.raises(ConfigError, match="more than 1,000 files"):
        load_yaml("0.yaml")


def test_load_yaml_file_size_is_limited(monkeypatch):
    monkeypatch.setattr(family, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        load_text("#" * 2**21)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nextends: bsae.yaml", r"config.yaml:2: .*bsae.yaml does not exist. Did you mean 'base.yaml'"),
        (
            "extends: loop.yaml",
            "cycle: config.yaml -> loop.yaml -> ./config.yaml|-> loop.yaml -> config.yaml",
        ),
        ("extends: {a: 1}", "extends takes a path"),
        ("extends: .", "cannot be read"),
        ("- a", "config.yaml:1: the top level must be a mapping"),
        ("extends: base.yaml\nlr+: [2]", "config.yaml:2: . appends to a list, but base.yaml:1 sets a number"),
    ],
)
def test_load_yaml_invalid_inheritance_reports_location(text, message):
    write_files("base.yaml", "lr: 1")
    write_files("loop.yaml", "extends: ./config.yaml")
    with pytest.raises(ConfigError, match=message):
        load_text(text)


def test_load_yaml_language_and_overrides_precede_resolution():
    cfg = load_text("language: en\nlr: 1\nname: ${corpus}-${lr}", "de", overrides=["lr=1e-3"])
    assert cfg == {"language": "de", "lr": 0.001, "name": "de-0.001", "corpus": "de"}
    assert load_text("language: en", "de", overrides=["language=no"]) == {"language": "no", "corpus": "no"}


@pytest.mark.parametrize(
    ("text", "corpus"),
    [
        ("language: de\npretrain_languages: [no, da]", "multi_da-no"),
        ("language: de\npretrain_languages: []\ncorpus:", "de"),
        ("language: de\npretrain_languages: [da]\ncorpus: mine", "mine"),
        ("pools: {north: [sv, no]}\npretrain_languages: ${pools.north}", "multi_no-sv"),
        ("home: no\nlanguage: ${home}", "no"),
        ("pool_names: {pool: sets, member: set}\nsets: [on, off]", "multi_off-on"),
    ],
)
def test_load_yaml_unset_corpus_is_derived(text, corpus):
    assert load_text(text)["corpus"] == corpus


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("010", 10), ("off", False), ("null", None), ("'1'", "1"), ("a=b", "a=b"), ("${n}", 1)],
        *[("#1: x", "#1: x"), ("{epoch}-{step:02d}", "{epoch}-{step:02d}"), ("{epoch}", "{epoch}")],
        *[("[1, a]", [1, "a"]), ("{b: 1e-3}", {"b": 0.001}), ('{"b":1}', {"b": 1}), ("{}", {})],
    ],
)
def test_load_yaml_override_value_is_parsed(text, value):
    assert load_text("n: 1", overrides=[f"new.key={text}"])["new"] == {"key": value}


def test_load_yaml_override_path_selects_value():
    text = "a.b: 1\nsteps: {0: x}\nitems: [{k: 1}, 2]\nmodel: {class_path: M, init_args: {lr: 1}}"
    changes = ["a.b=2", "steps.0=y", "items[0].k=2", "items.-1=3", "items+=[4]", '["x=y"]=1', "model.lr=2"]
    assert load_text(text, overrides=changes) == {
        "a.b": 2,
        "steps": {0: "y"},
        "items": [{"k": 2}, 3, 4],
        "model": {"class_path": "M", "init_args": {"lr": 2}},
        "x=y": 1,
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr", "not of the form key=value"),
        ("lr.x=1", "override lr.x: there is no 'x' in a number, which config.yaml:1 sets"),
        ("items.2=1", "no '2' in a list of 1"),
        ("items=[1", "override items:.*invalid YAML"),
        ("extends=b.yaml", "Only a file"),
        ("model={lr:0.1}", "override model: .*mapping at config.yaml:3. Put a space"),
    ],
)
def test_load_yaml_invalid_override_raises(override, message):
    with pytest.raises(ConfigError, match=message):
        load_text("lr: 1\nitems: [1]\nmodel: {lr: 1}", overrides=[override])


@pytest.mark.parametrize(
    ("override", "remedy"),
    [("+a.b=1", "a.b=..."), ("++a=1", "a=..."), ("--a=1", "a=..."), ("~a=1", "a=null")],
)
def test_load_yaml_prefixed_override_raises(override, remedy):
    with pytest.raises(ConfigError, match=f"Write {remedy}"):
        load_text("a: {b: 0}", overrides=[override])


def test_load_yaml_override_among_integer_keys_adds_integer():
    loaded = load_text("weights: {0: 1.0}\nnames: {a: x}", overrides=["weights.1=3.0", "names.1=y"])
    assert loaded == {"weights": {0: 1.0, 1: 3.0}, "names": {"a": "x", "1": "y"}}


def test_load_yaml_extends_with_plus_raises():
    with pytest.raises(ConfigError, match=r"config.yaml:1: .* without the \+"):
        load_text("extends+: base.yaml")


def test_load_yaml_python_json_extensions_round_trip():
    data = {"limit": [-math.inf, math.inf], "texts": ["😀", "Infinity", "\\ud83d\\ude00", "\\😀"]}
    assert load_yaml(write_files("config.json", json.dumps(data))) == data
    assert math.isnan(load_yaml(write_files("config.json", '{"a": NaN}'))["a"])


def test_explain_any_source_reports_origin():
    write_files("base.yaml", "model:\n  lr: 1\n  layers:\n    - 8\ndir: ck/${language}\nlanguage: en")
    write_files("a.yaml", "extends: base.yaml\nmodel:\n  layers+: [16]\ncopy: ${model.layers}\nempty: {}")
    explanation = explain("a.yaml", "de", overrides=["model.lr=2"])
    assert explanation == {
        "model.lr": (2, "override model.lr", None, None),
        "model.layers.0": (8, "base.yaml", 4, None),
        "model.layers.1": (16, "a.yaml", 3, None),
        "dir": ("ck/de", "base.yaml", 5, "ck/${language}"),
        "language": ("de", "language argument", None, None),
        "copy.0": (8, "a.yaml", 4, "${model.layers}"),
        "copy.1": (16, "a.yaml", 4, "${model.layers}"),
        "empty": ({}, "a.yaml", 5, None),
        "corpus": ("de", "derived from language", None, None),
    }
    assert "dir = 'ck/de'  # base.yaml:5, from 'ck/${language}'" in str(explanation).splitlines()


leaf = st.integers() | st.none()
section = st.fixed_dictionaries({}, optional={"x": leaf, "y": leaf, "items": st.lists(leaf, max_size=2)})
layer = st.fixed_dictionaries({}, optional={"a": section | st.none(), "b": section, "c": leaf})


@given(st.lists(layer, min_size=1, max_size=4))
def test_load_yaml_any_layers_merge_like_omegaconf(layers):
    for number, values in enumerate(layers):
        write_files(
            f"{number}.yaml", dump_yaml({**values, "extends": f"{number - 1}.yaml" if number else None})
        )
    merged = reduce(OmegaConf.merge, layers, OmegaConf.create())
    assert load_yaml(f"{len(layers) - 1}.yaml") == OmegaConf.to_container(merged)


def test_load_yaml_path_with_fraction_finds_float_key():
    text = "ap: {0.5: a, 0.75: b}\nstrict: ${ap.0.75}"
    changed = load_text(text, overrides=["ap.0.5=x", 'ap["0.75"]=y'])
    assert changed == {"ap": {0.5: "x", 0.75: "y"}, "strict": "y"}
