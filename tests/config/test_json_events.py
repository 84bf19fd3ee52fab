import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg import explain, load_yaml
from lightning_cfg.config.nodes import is_same_data
from lightning_cfg.errors import ConfigError
from tests.config.support import documents, texts, write_files


@given(documents(keys=texts.filter(lambda key: not key.startswith("\\"))), st.booleans(), st.booleans())
def test_load_yaml_any_json_dump_matches_json_loads(data, ensure_ascii, is_indented):
    text = json.dumps(data, ensure_ascii=ensure_ascii, indent="\t" if is_indented else None)
    with open("a.json", "w", encoding="utf-8", newline="") as stream:
        stream.write(text)
    assert is_same_data(load_yaml("a.json"), json.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model": {"lr": 0.1 // tuned\n}}', "a.json:1: invalid JSON at column 22.*no comments"),
        ('{\n/* note */ "lr": 0.1}', "a.json:2: invalid JSON.*no comments"),
        ('{"layers": [256\n 128]}', "a.json:2: invalid JSON.*','"),
        ("{'lr': True}", "a.json:1: invalid JSON.*double quotes"),
        ('{"lr": 1,\n"lr": 2}', "line 1 and line 2"),
        pytest.param("[" * 300 + "]" * 300, "more than 200 deep", id="deep"),
        pytest.param("[" * 1_000_000, "more than 200 deep", id="very deep"),
    ],
)
def test_load_yaml_invalid_json_reports_location(text, message):
    with pytest.raises(ConfigError, match=message):
        load_yaml(write_files("a.json", text))


def test_load_yaml_json_plus_key_appends_only_to_a_parent_value():
    write_files("base.json", '{"layers": [1], "ions": {"K": 1, "K+": 2}}')
    child = write_files("a.json", '{"extends": "base.json", "layers+": [2], "ions": {"K+": 3, "Na+": 4}}')
    assert load_yaml(child) == {"layers": [1, 2], "ions": {"K": 1, "K+": 3, "Na+": 4}}


def test_explain_json_file_reports_lines():
    explanation = explain(write_files("a.json", '{\n"a": "x\\ny",\n"b": [\n"${a}"]}'))
    assert explanation == {"a": ("x\ny", "a.json", 2, None), "b.0": ("x\ny", "a.json", 4, "${a}")}
