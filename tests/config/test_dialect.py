import math
from copy import deepcopy

import pytest
import yaml
from hypothesis import given
from omegaconf import OmegaConf

from lightning_cfg.config.dialect import dump_yaml, parse_yaml
from lightning_cfg.config.nodes import MAX_DEPTH, is_same_data
from lightning_cfg.errors import ConfigError
from tests.config.support import documents, texts
from tests.support import run_python


def parse_text(text, **options):
    return parse_yaml(text, "a.yaml", **options)


@pytest.mark.parametrize(
    ("scalar", "expected"),
    [
        *[("1e-3", 0.001), ("1E5", 1e5), ("1.0e3", 1e3), ("-.5", -0.5), ("2.", 2.0), ("1_000.5", 1000.5)],
        *[("1_000", 1000), ("010", 10), ("-08", -8), ("0x1F", 31), ("0o17", 15), ("0b11", 3), ("+1", 1)],
        *[("-.inf", -math.inf), (".NaN", math.nan), ("~", None), ("", None), ("Null", None)],
        *[("yes", True), ("No", False), ("ON", True), ("off", False), ("True", True)],
        *[("'no'", "no"), ("!!str 5", "5"), ("!!float 1", 1.0), ("!!int '7'", 7), ("!!binary YQ==", b"a")],
        ("!!set {a, b}", {"a", "b"}),
    ],
)
def test_parse_yaml_scalar_returns_typed_value(scalar, expected):
    assert is_same_data(parse_text(f"key: {scalar}")["key"], expected)


@pytest.mark.parametrize(
    "scalar",
    ["12:00:00", "1:30", "2024-01-15", "2024-13-45", "1.2.3", "123e4567", "y", "=", "1_", "٣", "9" * 5000],
)
def test_parse_yaml_number_like_string_stays_string(scalar):
    assert parse_text(f"key: {scalar}") == {"key": scalar}


def test_parse_yaml_no_as_key_or_language_stays_string():
    text = "no: 1\non: 2\nlanguage: no\npretrain_languages: [da, no]\n"
    text += "data: {target_lang: no, detect_language: no}"
    assert parse_text(text) == {
        "no": 1,
        "on": 2,
        "language": "no",
        "pretrain_languages": ["da", "no"],
        "data": {"target_lang": "no", "detect_language": False},
    }


def test_parse_yaml_dotted_and_typed_keys_are_kept():
    assert parse_text("a.b: 1\n2: x\ntrue: y") == {"a.b": 1, 2: "x", True: "y"}


def test_parse_yaml_merge_key_prefers_first_mapping():
    data = parse_text("a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}\nd: *a\n'<<': 1")
    assert data["c"] == {"x": 1, "y": 3, "z": 2}
    assert data["d"] is data["a"]
    assert data["<<"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parse_yaml_bom_and_crlf_are_accepted(encoding):
    assert parse_text("a: é\r\nb: |\r\n  x\r\n".encode(encoding)) == {"a": "é", "b": "x\n"}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "---\n---\n"])
def test_parse_yaml_empty_document_returns_none(text):
    assert parse_text(text) is None


def test_parse_yaml_duplicate_key_with_equal_value_is_accepted():
    assert parse_text("a: [1e-3]\na: [0.001]") == {"a": [0.001]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nb: 2\nlr: 3", "'lr' has different values on line 1 and line 3"),
        ("a: 1\na: true", "line 1 and line 2"),
        ("a: 1\nb: [1\nc: 2", r"a.yaml:3: invalid YAML.*starts on line 2"),
        ("a: [${x}, 1]", "quote a placeholder"),
        ("a:\n\tb: 1", "not tabs"),
        ("a:\xa01\nb: 2", "no-break space"),
        ("name: {epoch}-{step}", "Quote a string that starts with a brace"),
        ("a: &a [*a]", r"a.yaml:1: the alias \*a is inside"),
        ("a: *b", "has no anchor"),
        ("a: !!python/object/apply:os.getcwd []", "!!python/object/apply:os.getcwd is not supported"),
        ("a: !include b.yaml", "!include is not supported"),
        ("a: !!int x", "not a valid !!int"),
        ("[a]: 1", "a key must be a scalar"),
        ("<<: 1", "<< takes a mapping"),
        ("a: 1\n---\nb: 2", "a.yaml:3: a second document"),
        (b"a: caf\xe9\n", "Save it as UTF-8"),
        ("a: \ud800", "not YAML text"),
    ],
)
def test_parse_yaml_invalid_text_reports_location_and_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_text(text)


def test_parse_yaml_extreme_nesting_raises():
    with pytest.raises(ConfigError, match=r"deep|depth"):
        parse_text("[" * 100_000)


def test_parse_yaml_nesting_through_aliases_is_limited():
    assert parse_text("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    chain = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_DEPTH))
    for text in ["- " * 100_000, "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), chain]:
        with pytest.raises(ConfigError, match=f"more than {MAX_DEPTH} deep"):
            parse_text(text)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_parse_yaml_alias_expansion_is_limited(level):
    text = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(60))
    with pytest.raises(ConfigError, match="more than 1,000,000 values"):
        parse_text(text)


def test_parse_yaml_max_nodes_sets_limit():
    assert parse_text("[1, 2]", max_nodes=3) == [1, 2]
    with pytest.raises(ConfigError, match="more than 2 values"):
        parse_text("[1, 2]", max_nodes=2)


@given(documents())
def test_dump_yaml_any_data_round_trips_in_both_readers(data):
    text = dump_yaml(data)
    assert is_same_data(parse_text(text), data)
    assert is_same_data(yaml.safe_load(text), data)
    assert list(parse_text(text)) == list(data)


def test_dump_yaml_ambiguous_strings_round_trip_in_omegaconf():
    data = {"floats": [1e-5, 1e22, 0.1], "texts": ["1e-3", "010", "08", "0o7", "no", "y", "1:30", "123e4567"]}
    assert is_same_data(OmegaConf.to_container(OmegaConf.create(dump_yaml(data))), data)


@pytest.mark.parametrize(("value", "message"), [(object(), "got <class 'object'>"), ("\ud800", "surrogates")])
def test_dump_yaml_unrepresentable_value_raises(value, message):
    with pytest.raises(ConfigError, match=message):
        dump_yaml({"a": value})


@given(texts, texts)
def test_parse_yaml_any_text_parses_or_raises_config_error(key, value):
    try:
        data = parse_text(f"{key}: {value}")
    except ConfigError as error:
        assert str(error).startswith("a.yaml")
    else:
        assert is_same_data(parse_text(dump_yaml(deepcopy(data))), data)


@pytest.mark.slow
def test_config_package_use_imports_no_torch_and_keeps_pyyaml_get_state():
    run_python(
        "-c",
        """
import pathlib, sys, yaml
def get_state():
    classes = yaml.SafeDumper, yaml.CSafeDumper, yaml.SafeLoader, yaml.CSafeLoader
    tables = "yaml_representers", "yaml_multi_representers", "yaml_constructors", "yaml_implicit_resolvers"
    return repr([getattr(kind, table, None) for kind in classes for table in tables])
before = get_state()
import lightning_cfg as lc, lightning_cfg.config.run_config
pathlib.Path("a.yaml").write_text("a: 1")
lc.update_yaml_scalar("a.yaml", "a", "x"), lc.checkpoint_dir(lc.load_yaml("a.yaml")), lc.cfg_get({})
assert get_state() == before
assert not {"torch", "lightning", "fiddle", "omegaconf"} & set(sys.modules)
""",
    )
