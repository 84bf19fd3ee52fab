from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightning_cfg import checkpoint_dir, pool_key
from lightning_cfg.errors import ConfigError
from tests.config.support import load_text

POOLED = {"language": "fr", "pretrain_languages": ["en", "de"]}
mappings = pytest.mark.parametrize("make_mapping", [dict, frozendict, OmegaConf.create])


@mappings
@pytest.mark.parametrize(
    ("pool", "key"),
    [
        (["en", "de", "en"], "multi_de-en"),
        (("zh_CN", 2019), "multi_2019-zh_CN"),
        (["en", "${language}"], "multi_en-fr"),
        *[("en", "multi_en"), ([], None), (None, None), ("", None)],
    ],
)
def test_pool_key_any_pool_returns_sorted_members(make_mapping, pool, key):
    assert pool_key(make_mapping({"language": "fr", "pretrain_languages": pool})) == key


def test_pool_key_custom_names_select_keys():
    cfg = {"dataset": "wiki", "datasets": {"web", "books"}, "checkpoint": {"dir": "ck/${dataset}/wiki"}}
    named = {**cfg, "pool_names": {"pool": "datasets", "member": "dataset"}}
    assert pool_key(cfg) is None
    assert pool_key(cfg, pool="datasets") == pool_key(named) == "multi_books-web"
    directory = checkpoint_dir(cfg, pool="datasets", member="dataset")
    assert directory == checkpoint_dir(named) == "ck/multi_books-web/multi_books-web"
    assert load_text("pool_names: {member: dataset}", "wiki")["dataset"] == "wiki"
    with pytest.raises(ConfigError, match=r"pool_names must be a mapping .*'pools'"):
        pool_key({"pool_names": {"pools": "datasets"}})


@pytest.mark.parametrize(
    ("member", "message"), [(False, '"no" in quotes'), (None, "not a name"), (["a"], "not a name")]
)
def test_pool_key_invalid_member_raises(member, message):
    with pytest.raises(ConfigError, match=message):
        pool_key({"pretrain_languages": ["en", member]})


def test_pool_key_comma_separated_string_raises():
    with pytest.raises(ConfigError, match=r"as a list: \[de,en\]"):
        pool_key({"pretrain_languages": "de,en"})


def test_pool_key_long_pool_returns_stable_digest():
    pool = [f"language{number:03}" for number in range(300)]
    key = pool_key({"pretrain_languages": pool})
    assert key.endswith("_7071fd6ba33c")
    assert key == pool_key({"pretrain_languages": pool[::-1]}) != pool_key({"pretrain_languages": pool[:-1]})


@given(st.lists(st.text(min_size=1) | st.sampled_from(["..", "../x", "/etc", "a\\b", "é" * 200]), min_size=1))
def test_pool_key_any_members_returns_valid_directory_name(members):
    key = pool_key({"pretrain_languages": [member.replace("$", "") or "x" for member in members]})
    Path(key).mkdir(exist_ok=True)
    assert Path(key).resolve().parent == Path.cwd()
    assert ".." not in key
    assert not set(key) & set('<>:"/\\|?* ')


def test_pool_key_sanitized_members_stay_distinct():
    assert len({pool_key({"pretrain_languages": [name]}) for name in ["a/b", "a:b", "a_b"]}) == 3


@mappings
@pytest.mark.parametrize(
    ("template", "unpooled", "pooled"),
    [
        ("ck/${language}/seg", "ck/fr/seg", "ck/multi_de-en/seg"),
        ("ck/dlm_${language}", "ck/dlm_fr", "ck/dlm_multi_de-en"),
        ("ck/${run}", "ck/run_fr", "ck/run_multi_de-en"),
        ("ck/${corpus}", "ck/fr", "ck/multi_de-en"),
        ("s3://b/de/", "s3://b/de/", "s3://b/multi_de-en/"),
        ("fr", "fr", "multi_de-en"),
        ("ck/de/seg", "ck/de/seg", "ck/de/seg"),
        ("ck/garden", "ck/garden", "ck/garden"),
    ],
)
def test_checkpoint_dir_pooled_run_replaces_language(make_mapping, template, unpooled, pooled):
    cfg = {"language": "fr", "run": "run_${language}", "checkpoint": {"dir": template}}
    assert checkpoint_dir(make_mapping(cfg)) == unpooled
    assert checkpoint_dir(make_mapping({**cfg, **POOLED})) == pooled


def test_load_yaml_pooled_run_replaces_language_only_in_directory():
    cfg = load_text("""
        pretrain_languages: [en, no]
        language: de
        run: dlm_${language}
        checkpoint: {dir: "ck/${run}", from_pretrained: "old/${run}"}
        logs: ${checkpoint.dir}/logs
    """)
    assert cfg["checkpoint"] == {"dir": "ck/dlm_multi_en-no", "from_pretrained": "old/dlm_de"}
    assert (cfg["run"], cfg["logs"]) == ("dlm_de", "ck/dlm_multi_en-no/logs")
    assert checkpoint_dir(cfg) == "ck/dlm_multi_en-no"


@mappings
def test_checkpoint_dir_pooled_run_needs_no_language(make_mapping):
    cfg = {"pretrain_languages": ["de"], "checkpoint": {"dir": "ck/${language}/x"}}
    assert checkpoint_dir(make_mapping(cfg)) == "ck/multi_de/x"


def test_checkpoint_dir_placeholder_section_is_pooled():
    cfg = {**POOLED, "usual": {"dir": "ck/${language}/x"}, "checkpoint": "${usual}"}
    assert checkpoint_dir(cfg) == "ck/multi_de-en/x"


def test_checkpoint_dir_default_is_resolved():
    assert checkpoint_dir({}) is checkpoint_dir({"checkpoint": None}) is None
    assert checkpoint_dir({"checkpoint": {"dir": None}}, "ck") == "ck"
    assert checkpoint_dir(POOLED, Path("ck/${language}/x")) == "ck/multi_de-en/x"
    assert checkpoint_dir({**POOLED, "checkpoint": {"dir": Path("ck/de")}}) == "ck/multi_de-en"


def test_checkpoint_dir_unrelated_placeholder_is_ignored():
    assert checkpoint_dir({"checkpoint": {"dir": "ck"}, "other": "${unknown}"}) == "ck"
    with pytest.raises(ConfigError, match="names no key"):
        checkpoint_dir({"checkpoint": {"dir": "ck/${language}"}})
    with pytest.raises(ConfigError, match="must be a path"):
        checkpoint_dir({"checkpoint": {"dir": ["ck"]}})


NESTED = {
    "pool_names": {"pool": "pretrain.languages", "member": "data.source"},
    "pretrain": {"languages": ["ase", "asf"], "name": "${corpus}"},
    "data": {"source": "asf"},
}


@mappings
@pytest.mark.parametrize("template", ["ck/${corpus}", "ck/${data.source}", "ck/asf"])
def test_checkpoint_dir_dotted_pool_names_uses_pool_key(make_mapping, template):
    cfg = {**NESTED, "checkpoint": {"dir": template}}
    assert checkpoint_dir(make_mapping(cfg)) == "ck/multi_ase-asf"
    assert checkpoint_dir(make_mapping({**cfg, "pretrain": None})) == "ck/asf"


def test_load_yaml_dotted_pool_names_sets_nested_language():
    text = "pool_names: {pool: a.all, member: a.one}\na: {one: de, all: }\nname: ${corpus}"
    assert load_text(text, "fr")["a"]["one"] == load_text(text, "fr")["name"] == "fr"
    cfg = load_text(text, overrides=["a.one=no", "a.all=[no, eng]"])
    assert (cfg["a"], cfg["name"]) == ({"one": "no", "all": ["no", "eng"]}, "multi_eng-no")
