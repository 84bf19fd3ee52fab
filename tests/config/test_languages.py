import pytest

from lightning_cfg.config.nodes import is_same_data
from lightning_cfg.errors import ConfigError
from tests.config.support import load_text


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        *[("eval_languages", "[de, no]", ["de", "no"]), ("eval_languages", "no", "no")],
        *[("testLang", "no", "no"), ("lang_code", "no", "no"), ("zero_shot_langs", "[no]", ["no"])],
        *[("countries", "[SE, NO]", ["SE", "NO"]), ("pair", "[no, pt-BR]", ["no", "pt-BR"])],
        *[
            ("detect_language", "no", False),
            ("use_target_lang", "no", False),
            ("flags", "[yes, no]", [True, False]),
        ],
        *[("freeze_language_model", "no", False), ("decoder_language", "yes", True), ("x", "[no]", [False])],
    ],
)
def test_load_yaml_unquoted_no_is_read_by_context(key, text, expected):
    assert is_same_data(load_text(f"{key}: {text}")[key], expected)


def test_load_yaml_ambiguous_no_reports_line():
    with pytest.raises(ConfigError, match=r'config.yaml:2: decoder_language is no.*"no" in quotes, or false'):
        load_text("a: 1\ndecoder_language: no")
