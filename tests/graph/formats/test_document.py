"""A corrupt or oversized document raises one of the package's errors, which names the cause."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError, ConfigError, GraphError
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.serializer import serialize


def save_checkpoint(nodes=None, **entry):
    graph = json.dumps({"main": None, "initialised": {}, "nodes": nodes})
    state = {"0.weight": torch.zeros(1, 1), "0.bias": torch.zeros(1)}
    torch.save({"state_dict": state, "lightning_cfg": {"format": 1, "graph": graph, **entry}}, "file.ckpt")
    return "file.ckpt"


def make_nested_lists(levels, width):
    return [0, *(["list", None, [], [index] * width, ""] for index in range(levels))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"graph": "{"}, "graph is corrupt"),
        ({"nodes": make_nested_lists(500, 1)}, "more than 100 levels"),
        ({"nodes": make_nested_lists(40, 2)}, "expands to more than"),
        ({"nodes": ["x" * 100_000, *make_nested_lists(16, 2)[1:]]}, "expands to more than"),
        (
            {"nodes": [["module", "torch.nn.Tanh", [], [], ""], *make_nested_lists(20, 2)[1:]]},
            "expands to more than",
        ),
        ({"nodes": [["module", "torch.nn.Gone", [], [], ""]]}, "torch.nn.Gone cannot be found"),
        (
            {"nodes": [["ref", ".x", [], [], ""], ["module", "torch.nn.Tanh", ["x"], [0], "a"]]},
            "Cannot build x",
        ),
    ],
)
def test_load_invalid_document_raises_with_cause(arguments, message):
    with pytest.raises((CheckpointError, GraphError), match=message):
        lc.load(save_checkpoint(**arguments))


@pytest.mark.parametrize(("version", "message"), [(99, "format 99.*Upgrade"), ("1", "damaged|corrupt")])
def test_load_unknown_format_version_raises(version, message):
    with pytest.raises(CheckpointError, match=message):
        lc.load(save_checkpoint(format=version))


def test_load_unusable_file_raises_with_path():
    content = Path(save_checkpoint()).read_bytes()
    Path("cut.ckpt").write_bytes(content[: len(content) // 2])
    Path("text.ckpt").write_text("hello")
    torch.save({"state_dict": {}}, "stock.ckpt")
    for name, message in (
        ("cut", "truncated"),
        ("text", "neither"),
        ("stock", "into="),
        ("gone", "no such file"),
    ):
        with pytest.raises((CheckpointError, GraphError), match=f"{name}.ckpt.*{message}"):
            lc.load(f"{name}.ckpt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{_target_: 3}", "_target_ at the top level must be a str"),
        (
            "a: {class_path: torch.nn.Tanh, init_arg: {}}",
            "a has the unknown key 'init_arg'. Did you mean 'init_args'",
        ),
        ("a: {_target_: torch.nn.Linear}", r"Cannot build a \(torch.nn.Linear\).*in_features"),
        ("a: {_ref_: .b}", "refers to b, which the document does not have"),
        ("{_tensor_: float}", "tensor description .float."),
        ("{_module_: torch.nn.ModuleList, _modules_: {0..999999999: {}}}", "0..999999999 .* too long"),
        ("[" * 150 + "]" * 150, "more than 100 levels"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("nope://x.yaml", "Cannot read nope://x.yaml"),
    ],
)
def test_from_yaml_invalid_text_raises_with_cause(text, message):
    with pytest.raises((ConfigError, GraphError), match=message):
        lc.from_yaml(text)


def test_to_yaml_deeply_nested_value_is_opaque():
    value = []
    for _ in range(5000):
        value = [value]
    assert "nested more than 100" in " ".join(lc.to_yaml(value).split())


def make_valid_rows():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    model.extra = {"same": model[0], "values": ({1}, torch.relu)}
    return json.loads(dump_document(serialize(model).graph))["nodes"]


INVALID_VALUES = st.sampled_from(
    [
        None,
        -1,
        0,
        3,
        99,
        "",
        "x",
        "..0",
        "aaaa",
        [],
        [0],
        [0, 0],
        {},
        "ref",
        "module",
        "object",
        "call",
        "function",
    ]
)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 4), INVALID_VALUES), min_size=1, max_size=3))
def test_load_mutated_document_succeeds_or_raises_package_error(edits):
    nodes = make_valid_rows()
    rows = [row for row in nodes if isinstance(row, list)]
    for index, field, invalid_value in edits:
        rows[index % len(rows)][field] = invalid_value
    with contextlib.suppress(lc.LightningCfgError):
        assert isinstance(lc.load(save_checkpoint(nodes)), nn.Module)


def test_read_snapshot_repeated_long_string_raises():
    with pytest.raises(CheckpointError, match="too large"):
        assert lc.read_snapshot(save_checkpoint([0], config={"texts": ["x" * 100_000] * 40_000})).config


def test_instantiate_failed_interpolation_raises():
    with pytest.raises(GraphError, match="nowhere"):
        lc.instantiate(OmegaConf.create({"a": "${nowhere}"}))
