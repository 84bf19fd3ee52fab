from types import MappingProxyType

import pytest
import yaml
from omegaconf import OmegaConf

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError


@pytest.fixture(params=[dict, frozendict, MappingProxyType, OmegaConf.create])
def make_mapping(request):
    return request.param


def test_cfg_get_missing_or_null_segment_returns_default(make_mapping):
    cfg = make_mapping({"a": {"zero": 0, "off": False, "null": None, "items": [{"k": 1}], "text": "abc"}})
    assert lc.cfg_get(cfg, "a", "zero", default=9) == 0
    assert lc.cfg_get(cfg, "a", "off", default=9) is False
    assert lc.cfg_get(cfg, "a", "items", 0, "k") == 1
    for keys in [
        ("b",),
        ("a", "null"),
        ("a", "null", "x"),
        ("a", "text", 0),
        ("a", "items", 1),
        ("a", "zero", "x"),
    ]:
        assert lc.cfg_get(cfg, *keys, default=9) == 9
    assert lc.cfg_get(None, "a") is None


def test_resolve_pretrained_several_sources_prefers_model_config(make_mapping):
    model = make_mapping({"checkpoint": {"from_pretrained": "model.ckpt"}})
    data = make_mapping({"languages": {"de": {"pretrained_slt": "de.ckpt"}}})
    assert lc.pretrained_checkpoint(model) == lc.resolve_pretrained(model, data, "de") == "model.ckpt"
    assert lc.resolve_pretrained({}, data, "de", "other") == "de.ckpt"
    assert lc.resolve_pretrained({}, data, "fr", "other") == lc.pretrained_checkpoint({}, "other") == "other"


@pytest.mark.parametrize(
    ("setting", "enabled"),
    [(False, False), ("false", False), ("No", False), ("0", False), ("true", True), (None, True)],
)
def test_save_best_enabled_string_value_is_parsed(make_mapping, setting, enabled):
    assert lc.save_best_enabled(make_mapping({"checkpoint": {"save_best": setting}})) is enabled


def test_save_best_enabled_invalid_value_raises():
    assert lc.save_best_enabled({}, default=False) is False
    with pytest.raises(ConfigError, match="true or false"):
        lc.save_best_enabled({"checkpoint": {"save_best": "flase"}})


def test_language_accessors_missing_setting_return_default(make_mapping):
    cfg = make_mapping({"language_model": {"name": "mbart"}, "languages": {"no": {"target_lang": "no_NO"}}})
    assert (lc.language_model_name(cfg), lc.language_model_name({})) == ("mbart", "google/mt5-base")
    assert (lc.target_language(cfg, "no"), lc.target_language(cfg, "de")) == ("no_NO", "en_XX")


def test_target_language_false_key_raises():
    with pytest.raises(ConfigError, match="in quotes"):
        lc.target_language(yaml.safe_load("languages: {no: {target_lang: no_NO}}"), "no")
