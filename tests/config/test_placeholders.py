import os
from copy import deepcopy
from pathlib import Path
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightning_cfg import resolve_placeholders
from lightning_cfg.errors import ConfigError
from tests.config.support import load_text

VALUES = {
    "n": 3,
    "language": "de",
    "a": {"b": [1.5, {"c": True}], 0: "zero"},
    "x.y": "dotted",
    "targets": {"de": "de_DE"},
    "link": "${a}",
    "nothing": None,
}


def resolve_template(template, **options):
    return resolve_placeholders({**VALUES, "it": template}, **options)["it"]


@pytest.mark.parametrize(
    ("template", "value"),
    [
        *[("${n}", 3), ("${ n }", 3), ("${nothing}", None), ("${a.b}", [1.5, {"c": True}])],
        *[("${a.b.1.c}", True), ("${a.b[0]}", 1.5), ("${a.0}", "zero"), ("${x.y}", "dotted")],
        *[("${link.b.0}", 1.5), ("${targets.${language}}", "de_DE"), ("${corpus}", "de"), ("${.n}", 3)],
        *[("${n}${n}", "33"), ("${corpus}-{epoch:02d}", "de-{epoch:02d}"), ("$n {n} $", "$n {n} $")],
        *[(r"\${n}", "${n}"), (r"a\\${n}", r"a\3"), (r"a\b${n}", r"a\b3"), (r"\${${n}}", "${3}")],
        ({"p": 1, "q": "${.p}", "r": ["${..p}"]}, {"p": 1, "q": 1, "r": [1]}),
        (("${n}", Path("${n}")), (3, Path("${n}"))),
    ],
)
def test_resolve_placeholders_reference_returns_typed_value(template, value):
    assert resolve_template(template) == value
    assert type(resolve_template(template)) is type(value)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        *[("${oc.env:SET}", "${n}"), ("${oc.env:SET,${unknown}}", "${n}"), ("${oc.env:UNSET,4}", "4")],
        *[("${oc.env:UNSET, 'a, b'}", "a, b"), ("${oc.env:UNSET,null}", None), ("${oc.env:UNSET,}", "")],
        *[("${oc.env:UNSET,s3://b/${n}}", "s3://b/3"), ("${oc.env:UNSET,{epoch}}", "{epoch}")],
        ("${oc.env:UNSET,${n}}", "3"),
    ],
)
def test_resolve_placeholders_environment_variable_returns_string(template, value):
    os.environ["SET"] = "${n}"
    assert resolve_template(template) == value


def test_resolve_placeholders_any_mapping_returns_copy():
    before = deepcopy(VALUES)
    result = resolve_placeholders(MappingProxyType(VALUES))
    result["a"]["b"].clear()
    assert before == VALUES
    assert list(result) == list(VALUES)


def test_resolve_placeholders_resolved_escape_stays_literal():
    cfg = load_text("n: 1\nliteral: \\${n}\ncopy: <${literal}>")
    assert cfg == {"n": 1, "literal": "${n}", "copy": "<${n}>"}
    assert resolve_placeholders(deepcopy(cfg)) == cfg
    assert resolve_placeholders({"n": 1, "fresh": "${n}"})["fresh"] == 1


def test_load_yaml_no_inside_string_keeps_spelling():
    assert load_text("source: no\npath: data/${source}")["path"] == "data/no"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("${langauge}", r"config.yaml:4: it: \$\{langauge\} names no key. Did you mean 'language'"),
        ("${model.widht}", "Did you mean 'model.width'"),
        ("${modle.width}", "Did you mean 'model.width'"),
        ("${model.width.x}", "looks for 'x' in model.width, which is a number"),
        ("ck/${language}", r"is null \(see config.yaml:1\)"),
        ("${corpus}", "Set corpus, language or pretrain_languages"),
        ("${oc.env:UNSET}", "needs the variable UNSET"),
        ("${now:%Y}", 'unresolved="keep"'),
        ("${model", "never closed"),
        ("${}", "names no key"),
        ("${" * 30 + "}" * 30, "nested more than 20"),
    ],
)
def test_load_yaml_unknown_placeholder_raises_or_is_kept(template, message):
    text = f"language:\nmodel:\n  width: 8\nit: {template}"
    with pytest.raises(ConfigError, match=message):
        load_text(text)
    assert load_text(text, unresolved="keep")["it"] == template


def test_resolve_placeholders_kept_placeholder_resolves_later():
    cfg = load_text("n: 1\na: ${n}/${later}\nb: <${a}>", unresolved="keep")
    assert cfg["b"] == "<1/${later}>"
    assert resolve_placeholders({**cfg, "later": 2})["b"] == "<1/2>"


def test_resolve_placeholders_unknown_mode_raises():
    with pytest.raises(ConfigError, match="'error' or 'keep'"):
        resolve_template(1, unresolved="ignore")


@pytest.mark.parametrize(
    ("text", "chain"),
    [
        (
            "a: ${b}\nb: x${c}\nc: ${a}",
            r"a \(config.yaml:1\) -> b \(config.yaml:2\) -> c \(config.yaml:3\) -> a",
        ),
        ("a:\n  b: ${a}", r"a \(config.yaml:1\) -> a.b \(config.yaml:2\) -> a"),
        ("language: ${corpus}", "language .* -> corpus .* -> language"),
    ],
)
def test_load_yaml_placeholder_cycle_reports_chain(text, chain):
    with pytest.raises(ConfigError, match=chain):
        load_text(text, unresolved="keep")


def test_resolve_placeholders_long_chain_resolves():
    chain = {f"k{n}": f"${{k{n + 1}}}" for n in range(5000)}
    assert resolve_placeholders({**chain, "k5000": 7})["k0"] == 7


@pytest.mark.parametrize(
    ("level", "count", "message"),
    [
        (lambda below: below * 2, 60, "limit of 50,000,000 characters"),
        (lambda below: [below] * 100, 10, "more than 1,000,000 values"),
        (lambda below: [below], 300, "more than 200 deep"),
    ],
)
def test_resolve_placeholders_expansion_is_limited(level, count, message):
    with pytest.raises(ConfigError, match=message):
        resolve_placeholders({"k0": "x", **{f"k{n + 1}": level(f"${{k{n}}}") for n in range(count)}})


@pytest.mark.slow
def test_resolve_placeholders_repeated_template_counts_toward_limit():
    with pytest.raises(ConfigError, match="limit of 50,000,000 characters"):
        resolve_placeholders({"n": 1, "many": ["${n}" + "x" * 5_000_000] * 10_000})


def test_resolve_placeholders_recursive_mapping_raises():
    cfg = {}
    cfg["self"] = cfg
    with pytest.raises(ConfigError, match="contain itself"):
        resolve_placeholders(cfg)


@st.composite
def generate_acyclic_configs(draw):
    cfg = {"k0": draw(st.integers() | st.booleans() | st.floats(allow_nan=False))}
    for number in range(1, draw(st.integers(2, 6))):
        part = st.sampled_from([*(f"${{{key}}}" for key in cfg), "/", "a b", "{epoch}", r"\${x}"])
        cfg[f"k{number}"] = "".join(draw(st.lists(part, min_size=1, max_size=3)))
    return dict(draw(st.permutations(list(cfg.items()))))


@given(generate_acyclic_configs())
def test_resolve_placeholders_any_acyclic_config_matches_omegaconf(cfg):
    assert resolve_placeholders(cfg) == OmegaConf.to_container(OmegaConf.create(cfg), resolve=True)
