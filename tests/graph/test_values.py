"""Round trips of every built-in type of value through every format."""

import argparse
import collections
import copy
import datetime
import decimal
import fractions
import functools
import math
import pathlib
import re
import types
import typing

import fiddle as fdl
import numpy as np
import pytest
import torch
import yaml
from fiddle.experimental import serialization
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError, TrustError
from lightning_cfg.graph.formats.document import dump_document, load_document
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle_json
from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.serializer import serialize
from tests.graph import kinds

VALUES = [
    (1, [2.5, None], {"a": ()}),
    {1: "a", "1": "b", (1, 2): None, None: True, 0.5: 1},
    {"_target_": "not.a.call", "nested": {"class_path": "neither"}},
    ["no", "1e-3", "010", "", "a\nb", "${x}", -0.0, math.inf, 1e-9, 10**30],
    {3, 1, 2},
    frozenset({"a"}),
    b"",
    b"\xff\x00" * 400,
    bytearray(b"ab"),
    1 + 2j,
    range(1, 9, 2),
    slice(None, 3),
    ...,
    pathlib.Path("a/b"),
    pathlib.PureWindowsPath("C:/a"),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    datetime.date(2020, 1, 2),
    datetime.timedelta(hours=1),
    decimal.Decimal("0.10"),
    fractions.Fraction(1, 3),
    re.compile("a+", re.I),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    collections.deque([1], maxlen=3),
    types.MappingProxyType({"a": 1}),
    argparse.Namespace(lr=0.1, _args_=1),
    types.SimpleNamespace(a=[1]),
    kinds.Colour.RED,
    kinds.Access.READ | kinds.Access.WRITE,
    kinds.Point(1, [2]),
    kinds.Settings(0.1, kinds.Frozen(2)),
    kinds.Doubling(2),
    kinds.Tagged("t", a=1),
    kinds.Ordered(1),
    frozendict(a=1, b=[2]),
    functools.partial(torch.mul, functools.Placeholder, 2),
    kinds.MISSING,
    types.NoneType,
    int | None,
    dict[str, list[torch.Tensor | None]],
    tuple[int, ...],
    collections.abc.Callable[[int], str],
    typing.Any,
    typing.Annotated[int, "unit"],
    typing.Literal["a", 1],
    typing.List["Undefined"],  # noqa: F821, UP006
    typing.Tuple,  # noqa: UP006
    typing.Callable[[int], None],
    np.float32(0.1),
    np.float64(0.1),
    np.int64(3),
    np.bool_(True),
    np.complex64(1j),
    np.datetime64("2020-01-02"),
    np.dtype("float16"),
    np.arange(6, dtype="int8").reshape(2, 3),
    np.linspace(0, 1, 100),
    np.zeros((0, 3)),
    np.array([{"a": 1}, None], dtype=object),
    torch.bfloat16,
    torch.device("cuda", 1),
    torch.Size([2, 3]),
    torch.channels_last,
    torch.tensor([[0.1, 2]], dtype=torch.float16),
    torch.zeros(0, 2, dtype=torch.bool),
    torch.optim.AdamW,
    nn.functional.gelu,
    functools.partial(torch.optim.SGD, lr=0.1),
    functools.partial(nn.Linear, 3),
    OmegaConf.create({"a": {"b": [1, 2]}, "c": "text"}),
]


def round_trip_yaml(value):
    return lc.from_yaml(lc.to_yaml(value))


def round_trip_files(value):
    lc.to_yaml(value, "value.yaml")
    return lc.from_yaml("value.yaml")


def round_trip_fiddle(value):
    return fdl.build(lc.to_config(value))


def round_trip_fiddle_json(value):
    return fdl.build(serialization.load_json(to_fiddle_json(serialize(value))))


def round_trip_safe_dump(value):
    with lc.safe_yaml_representers():
        return lc.instantiate(yaml.safe_load(yaml.safe_dump(kinds.Settings(0, value)))).extra


ROUND_TRIPS = [
    round_trip_yaml,
    round_trip_files,
    round_trip_fiddle,
    round_trip_fiddle_json,
    round_trip_safe_dump,
]


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_round_trip_builtin_values_keep_type_and_value(round_trip):
    for value in VALUES:
        rebuilt = round_trip(value)
        assert (type(rebuilt), repr(rebuilt)) == (type(value), repr(value))
        assert getattr(rebuilt, "tag", None) == getattr(value, "tag", None)


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_round_trip_shared_values_keep_identity(round_trip):
    shared, loop = [1], {}
    loop["self"] = loop
    rebuilt = round_trip({"a": shared, "b": kinds.Settings(1, shared), "equal": [1], "loop": loop})
    assert rebuilt["a"] is rebuilt["b"].extra
    assert rebuilt["a"] is not rebuilt["equal"]
    assert rebuilt["loop"]["self"] is rebuilt["loop"]


KEYS = st.text(max_size=3) | st.integers(-2, 2) | st.sampled_from(["_ref_", "_dict_", "a.b", "0..1", "<<"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(kinds.Settings, inner)
    ),
    max_leaves=12,
)


@given(DATA)
def test_round_trip_any_nesting_is_equal(value):
    value = [value, value]
    assert repr(round_trip_yaml(value)) == repr(round_trip_fiddle_json(value)) == repr(value)
    graph = serialize(value).graph
    assert repr(to_data(load_document(dump_document(graph)).root)) == repr(to_data(graph.root))


def test_to_yaml_common_values_use_hydra_keys():
    def to_plain_yaml(value):
        return yaml.safe_load(lc.to_yaml(value))

    assert to_plain_yaml(kinds.Colour.RED) == {"_target_": "tests.graph.kinds.Colour", "_args_": ["red"]}
    assert to_plain_yaml(torch.float16) == {"_target_": "torch.float16", "_call_": False}
    assert to_plain_yaml(nn.functional.gelu) == {"_target_": "torch.nn.functional.gelu", "_call_": False}
    assert to_plain_yaml(functools.partial(torch.optim.SGD, lr=0.1)) == {
        "_target_": "torch.optim.SGD",
        "_partial_": True,
        "lr": 0.1,
    }


@pytest.mark.parametrize("value", [kinds.Unknown(3), kinds.Slotted(3)])
def test_from_yaml_unknown_object_needs_trust(value):
    text = lc.to_yaml(value)
    assert "size: 3" in text
    with pytest.raises(TrustError, match="is not trusted"):
        lc.from_yaml(text)
    assert lc.from_yaml(text, trusted=[type(value)]) == value


def test_from_yaml_opaque_value_raises_with_path():
    text = lc.to_yaml({"rows": [iter(x for x in ())]})
    assert "_opaque_" in text
    with pytest.raises(GraphError, match=r"rows\.0: builtins\.generator is not stored"):
        lc.from_yaml(text)


def test_to_yaml_large_values_go_to_data():
    value = {"text": "x" * 5000, "bytes": b"y" * 5000, "array": np.arange(5000), "tensor": torch.arange(5000)}
    value["vocabulary"] = {str(number): number for number in range(5000)}
    before, data = copy.deepcopy(value), {}
    text = lc.to_yaml(value, data=data)
    assert len(text) < 400
    assert repr(lc.from_yaml(text, data=data)) == repr(value) == repr(before)
    with pytest.raises(GraphError, match="stored beside the document"):
        lc.from_yaml(text)


def test_round_trip_weights_without_data_are_meta():
    layer = nn.Linear(2, 2)
    assert round_trip_yaml(layer).weight.is_meta
    assert round_trip_fiddle(layer).weight.is_meta
    assert torch.equal(round_trip_files(layer).weight, layer.weight)


def test_to_yaml_slice_omits_rest_of_storage():
    lc.to_yaml(torch.zeros(1_000_000)[:10], "slice.yaml")
    assert pathlib.Path("slice.data.pt").stat().st_size < 10_000


def test_round_trip_omegaconf_is_resolved_once(monkeypatch):
    monkeypatch.setenv("PRIVATE", "value")
    config = OmegaConf.create({"a": 1, "b": "${a}", "c": r"\${oc.env:PRIVATE}", "d": "${hydra:job}"})
    OmegaConf.set_struct(config, True)
    rebuilt = round_trip_yaml(config)
    assert dict(rebuilt) == {"a": 1, "b": 1, "c": "${oc.env:PRIVATE}", "d": "${hydra:job}"}
    assert OmegaConf.is_struct(rebuilt)


def test_round_trip_generator_keeps_state():
    generator = torch.Generator().manual_seed(3)
    assert torch.rand(1, generator=round_trip_yaml(generator)) == torch.rand(1, generator=generator)


def test_safe_dump_submodules_keep_order():
    rebuilt = round_trip_safe_dump(nn.Sequential(collections.OrderedDict(z=nn.Tanh(), a=nn.ReLU())))
    assert list(map(type, rebuilt)) == [nn.Tanh, nn.ReLU]


def test_safe_yaml_representers_after_error_restore_pyyaml():
    def copy_dumper_state():
        return [copy.copy(dict(vars(dumper))) for dumper in (yaml.SafeDumper, yaml.CSafeDumper)]

    before = copy_dumper_state()
    with pytest.raises(ZeroDivisionError), lc.safe_yaml_representers():
        with lc.safe_yaml_representers():
            pass
        assert "torch.int8" in yaml.safe_dump(torch.int8)
        raise ZeroDivisionError
    assert copy_dumper_state() == before
    with pytest.raises(yaml.representer.RepresenterError):
        yaml.safe_dump(torch.int8)


class Twice(functools.partial):
    def __call__(self, *args):
        return 2 * super().__call__(*args)


def test_round_trip_partial_subclass_keeps_class():
    assert lc.from_yaml(lc.to_yaml(Twice(max, 3)), trusted=[Twice])(1) == 6


def test_from_yaml_views_share_copied_storage():
    whole, data = torch.zeros(4), {}
    rebuilt, part = lc.from_yaml(lc.to_yaml([whole, whole[2:]], data=data), data=data)
    part += 1
    assert (rebuilt.tolist(), whole.tolist()) == ([0, 0, 1, 1], [0, 0, 0, 0])


def test_round_trip_runtime_object_never_becomes_none():
    rows = torch.utils.data.TensorDataset(torch.ones(2))
    with pytest.raises(GraphError, match="a dataset is not stored"):
        lc.from_yaml(lc.to_yaml(functools.partial(len, rows)))
    layer = torch.nn.Identity()
    layer.rows = rows
    for convert in (lc.to_config, lambda module: lc.from_yaml(lc.to_yaml(module))):
        with pytest.warns(lc.LightningCfgWarning, match=r"without rows \(a dataset\)"):
            convert(layer)


def test_instantiate_any_mapping_type_builds_targets():
    spec = {"_target_": "torch.nn.ReLU"}
    counts = collections.Counter({(1, 2): 3})
    built = lc.instantiate([collections.OrderedDict(spec), OmegaConf.create({"a": [spec]}), counts])
    assert (type(built[0]), type(built[1]["a"][0])) == (nn.ReLU, nn.ReLU)
    assert built[2] is counts


def test_to_config_unusual_plain_values_are_unchanged():
    shared = [1]
    for value in ({0.5: 1, None: 2}, [shared, shared]):
        assert lc.to_config(value) is value
