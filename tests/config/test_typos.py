import pytest

from lightning_cfg import load_yaml
from lightning_cfg.config.dialect import parse_yaml
from lightning_cfg.errors import ConfigError
from tests.config.support import load_text, write_files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\xa0\xa0lr: 0.1", r":2: found a no-break space \(U\+00A0\)"),
        ("a: 1\nlr: 0.1\xa0", ":2: found a no-break space"),
        ("lr: 0.1\xa0# tuned", ":1: found a no-break space"),
        ("model:\n  lr:\xa00.1", ":2: found a no-break space"),
        ("layers:\n  -\xa01", ":2: found a no-break space"),
        ("steps: 10\u202f000", ":1: found a narrow no-break space"),
        ("optimizer: adam\u200b", ":1: found a zero width space"),
        ("a: 1\nmodel: {lr:0.001}", ":2: expected a colon and a space"),
        ("model: {lr=0.001, depth: 2}", ":1: expected a colon and a space"),
        ("model:\n  lr:0.001\n  depth:2", ": expected a colon and a space"),
    ],
)
def test_load_yaml_typing_error_reports_line(text, message):
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}"):
        load_text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: Bonjour\xa0!", "Bonjour\xa0!"),
        ('a: "0.1\xa0"', "0.1\xa0"),
        ("a: cuda:0", "cuda:0"),
        ("a:\n  s3://bucket/key", "s3://bucket/key"),
        ("a:\n  - cuda:0", ["cuda:0"]),
        ("a: {cuda:0: 1}", {"cuda:0": 1}),
        ("a:\n  cuda:0:", {"cuda:0": None}),
    ],
)
def test_load_yaml_similar_valid_text_is_accepted(text, expected):
    assert load_text(text) == {"a": expected}


def test_load_yaml_stored_file_with_unquoted_no_break_space_is_accepted():
    assert load_yaml(write_files("resolved.yaml", "a: \xa0")) == parse_yaml("a: \xa0", "a") == {"a": "\xa0"}
