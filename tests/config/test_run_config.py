import argparse
import pickle
from pathlib import Path

import jsonargparse
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightning_cfg import load_yaml
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.config.nodes import Origin, is_same_data
from lightning_cfg.config.run_config import RunConfig, escape_config, to_run_config
from lightning_cfg.errors import ConfigError
from tests.config.support import documents, load_text, scalars, texts, write_files

UNRESOLVED = {"language": "de", "checkpoint": {"dir": "ck/${corpus}"}, "items": [1]}
RESOLVED = {"language": "de", "checkpoint": {"dir": "ck/de"}, "items": [1]}


@pytest.mark.parametrize(
    "convert_config",
    [
        dict,
        frozendict,
        lambda values: frozendict(values, checkpoint=frozendict(values["checkpoint"])),
        OmegaConf.create,
        lambda values: jsonargparse.Namespace(
            **{**values, "checkpoint": jsonargparse.Namespace(dir="ck/${corpus}")}
        ),
        lambda values: argparse.Namespace(
            **{**values, "checkpoint": argparse.Namespace(**values["checkpoint"])}
        ),
    ],
)
def test_to_run_config_any_form_returns_resolved_copy(convert_config):
    config = to_run_config(convert_config(UNRESOLVED))
    assert config == RunConfig(RESOLVED, {}) == pickle.loads(pickle.dumps(config)) == to_run_config(config)
    to_run_config(config).values["items"].append(2)
    assert config.values["items"] == [1]
    assert config.values["items"] is not UNRESOLVED["items"]


def test_to_run_config_path_records_origins():
    config = to_run_config(write_files("a.yaml", "language: de\nm:\n  a.b: x${language}"))
    assert config.origins['m["a.b"]'] == Origin("a.yaml", 3, "x${language}")
    assert to_run_config(config) == config


def test_to_run_config_none_is_empty_and_list_raises():
    assert not to_run_config(None)
    with pytest.raises(ConfigError, match="must be a mapping, got list"):
        to_run_config([1])


def test_to_run_config_objects_and_unknown_placeholders_are_kept():
    model = object()
    values = {"model": model, "path": Path("a"), "out": "${hydra:runtime.cwd}"}
    assert to_run_config(values).values == values


def test_to_run_config_escaped_placeholder_stays_literal():
    cfg = load_text("n: 1\ncommand: echo \\${n}")
    assert (
        to_run_config(cfg).values["command"]
        == to_run_config(to_run_config(cfg)).values["command"]
        == "echo ${n}"
    )


def test_to_run_config_dict_config_uses_omegaconf_resolvers():
    cfg = OmegaConf.create({"lr": 1, "run": {"lr": "${lr}", "n": "${oc.decode:'2'}", "text": "\\${lr}"}})
    assert to_run_config(cfg.run).values == {"lr": 1, "n": 2, "text": "${lr}"}

    directory = "${oc.select:root,out}/${language}/x"
    pooled = OmegaConf.create(
        {"language": "de", "pretrain_languages": ["a", "b"], "checkpoint": {"dir": directory}}
    )
    OmegaConf.set_struct(pooled, True)
    OmegaConf.set_readonly(pooled, True)
    assert to_run_config(pooled).values["checkpoint"] == {"dir": "out/multi_a-b/x"}
    assert pooled.checkpoint.dir == "out/de/x"


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_to_run_config_pickled_result_needs_no_resolver():
    OmegaConf.register_new_resolver("parent_only", lambda: "outputs")
    try:
        pickled = pickle.dumps(to_run_config(OmegaConf.create({"checkpoint": {"dir": "${parent_only:}/ck"}})))
    finally:
        OmegaConf.clear_resolver("parent_only")
    assert b"omegaconf" not in pickled
    assert to_run_config(pickle.loads(pickled)).values == {"checkpoint": {"dir": "outputs/ck"}}


def test_to_run_config_unresolvable_dict_config_value_is_kept():
    values = {"a": ["${hydra:runtime.cwd}", {"b": "???"}]}
    assert to_run_config(OmegaConf.create(values)).values == values


def test_to_run_config_list_config_becomes_list():
    assert is_same_data(to_run_config(dict(OmegaConf.create({"a": [{"b": 1}]}))).values, {"a": [{"b": 1}]})


@pytest.mark.parametrize("convert_config", [dict, OmegaConf.create])
def test_to_run_config_false_language_raises(convert_config):
    with pytest.raises(ConfigError, match="in quotes"):
        to_run_config(convert_config({"language": False, "checkpoint": {"dir": "ck/${language}"}}))


templates = st.lists(st.sampled_from(["${", "}", "\\", "a", "$", "{"]), max_size=6).map("".join)


@given(
    documents(
        scalars | templates, texts | templates | st.sampled_from(["a+", "\\a+", "\\\\a+", "\\+", "c++"])
    )
)
def test_escape_config_any_values_round_trip(values):
    Path("resolved.yaml").write_text(dump_yaml(escape_config(values)), encoding="utf-8")
    assert is_same_data(load_yaml("resolved.yaml"), values)
