import json
import os
import pickle
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.redaction.objects import redact_object
from lightning_cfg.graph.redaction.redactor import Redactor, redact_secrets
from lightning_cfg.graph.serializer import serialize
from tests.graph.redaction.examples import CREDENTIAL_FORMS, ORDINARY_VALUES

KEY = "Zx81kQ0aLm27Pq93Rt45Uv"


@pytest.mark.parametrize(
    "name",
    ["api_key", "apiKey", "HF_TOKEN", "token", "db.password", "aws_secret_access_key", "client-secret"],
)
def test_redact_secrets_sensitive_name_is_redacted(name):
    assert redact_secrets({name: "abc"}) == {name: "<redacted>"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer", "gpt2"),
        ("max_tokens", 5),
        ("eos_token", "<|endoftext|>"),
        ("pad_token", "PAD"),
        ("use_cls_token", True),
        ("token", "[CLS]"),
        ("use_auth_token", "true"),
        ("bot_token", "### Response:"),
        ("token", "@@"),
        ("PASSWORD", "B-PASSWORD"),
        ("label2id", {"O": 0, "password": 1}),
        ("url", "postgres://{user}:{password}@host?key={key}"),
        ("forward_pass", "fused"),
        ("key", "input_ids"),
        ("sort_key", "validation_loss_epoch_10_20"),
        ("api_key", None),
        ("url", "https://example.org:8080/a@b?page=2"),
        ("name", "task-with-a-very-long-name-0123456789-abcdef"),
    ],
)
def test_redact_secrets_similar_name_is_unchanged(name, value):
    assert redact_secrets({name: value}) == {name: value}


def test_redact_secrets_distinctive_secret_is_redacted_everywhere():
    config = {"note": f"use {KEY}!", "deploy_token": KEY, "db": "pg://me:p@ss1@host/db", "again": ["p@ss1"]}
    assert redact_secrets(config) == {
        "note": "use <redacted>!",
        "deploy_token": "<redacted>",
        "db": "pg://me:<redacted>@host/db",
        "again": ["<redacted>"],
    }


@pytest.mark.parametrize("password", ["abc", "test", "postgres", "1234", "gpt2", "train_data"])
def test_redactor_ordinary_password_leaves_other_values_unchanged(password):
    others = {"mode": password, "path": f"data/{password}.csv", "note": f"a {password} b"}
    config = {"db": {"password": password}, "dsn": f"pg://me:{password}@host", **others}
    expected = {"db": {"password": "<redacted>"}, "dsn": "pg://me:<redacted>@host", **others}
    assert redact_secrets(config) == expected
    assert redact_object(config, Redactor()) == expected
    assert dump_redacted_graph(config).count("<redacted>") == 2
    assert all(json.dumps(value) in dump_redacted_graph(config) for value in others.values())


def test_redact_secrets_short_secret_inside_longer_word_is_unchanged():
    assert redact_secrets({"password": "resnet50", "net": "resnet50d"})["net"] == "resnet50d"


def test_redactor_environment_secret_is_redacted_by_value(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert redact_secrets({"x": KEY}) == {"x": "<redacted>"}
    assert Redactor().redact_data({"x": KEY}, from_environment=True) == {"x": "${oc.env:WANDB_API_KEY}"}


def test_redact_command_secret_options_are_redacted():
    command = ["train.py", "--token", "abc", "--model.api_key=def", "data.password=ghi", "--max_tokens", "5"]
    assert Redactor().redact_command(command) == [
        "train.py",
        "--token",
        "<redacted>",
        "--model.api_key=<redacted>",
        "data.password=<redacted>",
        "--max_tokens",
        "5",
    ]


def dump_redacted_graph(value):
    serialized, redactor = serialize(value, external=True), Redactor()
    redactor.collect_graph_secrets(serialized.graph.root)
    serialized.graph.root = redactor.redact_graph(serialized.graph.root, serialized.data)
    return dump_document(serialized.graph) + repr(serialized.data)


@pytest.mark.parametrize(
    "value",
    [
        {"api_keys": {"vendor": "hunter22"}},
        {"credentials": {"login": {"pin": "hunter22"}}},
        {"auth": ("me", "hunter22")},
        {"db_pass": "hunter22"},
        {"password": 2222},
        {"dsn": "host=db user=me password=hunter22 port=1"},
        {"argument": '--model={"api_key": "hunter22"}'},
        {"object": "Namespace({'password': 'two words, 22'})"},
        {"header": "Bearer hunter22hunter22"},
    ],
    ids=repr,
)
def test_redactor_secret_in_container_or_text_is_redacted(value):
    for written in (repr(redact_secrets(value)), dump_redacted_graph(value)):
        assert "22" not in written and "<redacted>" in written


def write_all_forms(value):
    """Return the text that a config, a graph and pickled hyperparameters store for ``value``."""
    pickled = pickle.dumps(redact_object(value, Redactor())).decode("latin1")
    return [repr(redact_secrets(value)), dump_redacted_graph(value), pickled]


@pytest.mark.parametrize("name", CREDENTIAL_FORMS)
def test_redactor_credential_form_is_absent_from_every_output(name):
    value, secret = CREDENTIAL_FORMS[name]
    assert secret in repr(value)
    for text in write_all_forms({"section": value}):
        assert secret not in text and "<redacted>" in text


@pytest.mark.parametrize("value", ORDINARY_VALUES, ids=repr)
def test_redactor_ordinary_value_is_unchanged_in_every_output(value):
    assert not any("<redacted>" in text for text in write_all_forms(value))


@pytest.mark.parametrize(
    "secret", [KEY * 200, KEY.encode(), KEY.encode() * 200], ids=["long", "bytes", "long bytes"]
)
def test_redact_graph_long_or_binary_secret_is_removed(secret):
    text = dump_redacted_graph({"private_key": secret, "text": "x" * len(secret)})
    assert KEY[:8] not in text and "Wng4MWtR" not in text and "x" * len(secret) in text


def test_redact_graph_large_dict_is_searched_by_name():
    text = dump_redacted_graph(
        {"flags": {**{f"flag_{index}": index / 2 for index in range(5000)}, "password": "sunshine"}}
    )
    assert "sunshine" not in text and "flag_4999" in text


def test_redact_data_from_environment_names_only_secret_variables(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "test")
    monkeypatch.setenv("MODE", "test")
    redacted = Redactor().redact_data({"password": "test", "mode": "test"}, from_environment=True)
    assert redacted == {"password": "${oc.env:DB_PASSWORD}", "mode": "test"}


def test_redactor_pickle_contains_no_secret():
    (redactor := Redactor()).collect_secrets({"api_key": KEY})
    assert KEY.encode() not in pickle.dumps(redactor)


@pytest.mark.skipif("LIGHTNING_CFG_CORPUS" not in os.environ, reason="needs the corpus of public configs")
def test_redact_secrets_public_configs_are_unchanged():
    changed_paths, config_count = [], 0
    for path in sorted(Path(os.environ["LIGHTNING_CFG_CORPUS"], "configs").rglob("*.y*ml")):
        try:
            config = yaml.load(path.read_text(), yaml.BaseLoader)
        except yaml.YAMLError:
            continue
        config_count += 1
        if redact_secrets(config) != config or redact_object(config, Redactor()) is not config:
            changed_paths.append(path)
    assert config_count > 40
    assert changed_paths == []


WORDS = ["password", "secret", "token", "house", "tree", "river", "stone", "cloud"]


@pytest.mark.parametrize(
    "value",
    [
        {"pooling": {"token": "mean"}, "reduction": "mean"},
        {"token": ["the", "cat"], "stop_words": ["the"]},
        {"to_german": dict.fromkeys(WORDS, "Geheimnis")},
        {
            "tokenizer": json.dumps(dict.fromkeys(["://", "ab", "@", *map(str, range(999))], 1)).replace(
                " ", ""
            )
        },
    ],
    ids=lambda value: next(iter(value)),
)
def test_redact_graph_vocabulary_is_unchanged(value):
    assert "redacted" not in dump_redacted_graph(value)


@given(st.lists(st.text("ab.(", min_size=4, max_size=16).map("a1:{}".format), min_size=1))
def test_redact_text_secrets_with_common_prefix_are_fully_redacted(values):
    redactor = Redactor()
    redactor.collect_secrets({"api_keys": values})
    assert {redactor.redact_text(f"x {value} y") for value in values} == {"x <redacted> y"}
