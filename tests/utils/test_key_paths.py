import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import format_path, parse_path


@given(st.lists(st.text(max_size=5), max_size=4))
def test_parse_path_formatted_keys_round_trip(keys):
    assert parse_path(format_path(keys)) == tuple(keys)


def test_format_path_index_uses_dot():
    assert format_path(["layers", 0, "a.b"]) == 'layers.0["a.b"]'
    assert parse_path("layers[0].weight") == parse_path("layers.0.weight") == ("layers", "0", "weight")


@pytest.mark.parametrize("text", [".a", "a.", "a..b", "a[b]", 'a["\\q"]', "a b"])
def test_parse_path_malformed_text_reports_position(text):
    with pytest.raises(ConfigError, match="at character"):
        parse_path(text)
