"""The cost of building a document is bounded, and ordinary objects are within the bounds."""

import collections
import functools
import json
import re

import fiddle as fdl
import numpy as np  # noqa: F401  The documents name it.
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError
from lightning_cfg.graph.formats import from_data
from lightning_cfg.graph.trust import budget
from lightning_cfg.graph.trust.call_costs import COST_CHECKS
from lightning_cfg.reflection.allowlist import ALLOWLIST
from lightning_cfg.reflection.blobs import encode_blob
from tests.graph import kinds
from tests.graph.trust.documents import (
    EXPENSIVE_DOCUMENTS,
    HUGE,
    RANGE,
    SUM,
    make_call,
    make_module,
    save_checkpoint,
)


@pytest.mark.parametrize("name", EXPENSIVE_DOCUMENTS)
def test_readers_expensive_document_raise_with_path(name, monkeypatch):
    monkeypatch.setattr(budget, "MAX_TENSORS", 100)  # Reaching the real limit takes a second.
    document, words = EXPENSIVE_DOCUMENTS[name]
    document = make_module(stored=document)
    location = "its modules" if name == "exponential modules" else "stored"
    readers = [lc.instantiate, lambda data: lc.from_yaml(json.dumps(data, indent=0))]
    if "_tensor_" not in str(document):
        readers.append(lambda data: lc.load(save_checkpoint(data)))
    for read in readers:
        with pytest.raises(GraphError, match=f"(?s){location}.*{re.escape(words)}"):
            read(document)


def test_cost_checks_cover_only_allowlisted_names():
    assert COST_CHECKS.keys() <= ALLOWLIST


def test_instantiate_with_suggested_trust_has_no_limit(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 100)
    for config in (make_call("torch.nn.Linear", 9, 9), make_call("builtins.sum", [1])):
        name = config["_target_"]
        with pytest.raises(GraphError, match=re.escape(f"trusted=['{name}']")):
            lc.instantiate(config)
        assert lc.instantiate(config, trusted=[name])


def test_budget_several_calls_share_one_limit(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 1000)
    assert len(lc.instantiate([make_call("torch.nn.Linear", 9, 9)] * 2)) == 2
    with pytest.raises(GraphError, match=r"Cannot build 2 .*would allocate"):
        lc.instantiate([make_call("torch.nn.Linear", 9, 9)] * 3)


def test_instantiate_unevaluated_values_are_not_charged():
    built = lc.instantiate([RANGE, SUM, make_call("torch.nn.Linear", 10**6, 10**6, device="meta")])
    assert (len(built[0]), built[1].func, built[2].weight.shape) == (HUGE, sum, (10**6, 10**6))


def test_from_yaml_expanded_tensor_conversion_is_charged():
    data = {"x": torch.zeros(1, dtype=torch.int8).expand(HUGE)}
    assert lc.from_yaml(f"x: {{_tensor_: 'int8[{HUGE}]'}}", data=data)["x"].shape == (HUGE,)
    with pytest.raises(GraphError, match=r"Cannot build x .*more than 1 GiB"):
        lc.from_yaml(f"x: {{_tensor_: 'float64[{HUGE}]'}}", data=data)


def test_budget_stored_values_are_free_on_first_visit(monkeypatch):
    monkeypatch.setattr(budget, "MAX_NODES", 100)
    words = [f"word number {number}" for number in range(1000)]
    ranks = dict.fromkeys(enumerate(words), 1)
    value, data = [set(words), collections.deque(range(1000)), collections.OrderedDict.fromkeys(words)], {}
    assert lc.from_yaml(lc.to_yaml(value, data=data), data=data) == value
    assert lc.from_yaml(lc.to_yaml(ranks, data=data), data=data) == ranks
    twice = json.dumps({name: make_call("builtins.list", {"_blob_": "list[1000]"}) for name in "ab"})
    with pytest.raises(GraphError, match=r"Cannot build b .*would visit"):
        lc.from_yaml(twice, data={"a.0": words, "b.0": words})


def test_budget_repeated_decoding_of_one_blob_is_charged(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 1000)
    encoded = encode_blob(list(range(1000)))
    assert lc.from_yaml("a: {_blob_: 'list[1000]'}", data={"a": encoded}) == {"a": list(range(1000))}
    document = json.dumps({name: {"_blob_": "list[1000]"} for name in "ab"})
    with pytest.raises(GraphError, match=r"Cannot build b .*would allocate"):
        lc.from_yaml(document, data={"a": encoded, "b": encoded[:]})


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @staticmethod
    def around(inner):
        return Wrapper(inner)


def test_budget_stored_tensors_cover_handler_allocations(monkeypatch):
    for name, empty in (("handlers", []), ("classes", set())):
        monkeypatch.setattr(lc.to_config, name, empty)
    monkeypatch.setattr(budget, "MAX_BYTES", 0)
    monkeypatch.setattr(budget, "MAX_TENSORS", 0)
    lc.to_config.register_class(Wrapper)(lambda _: fdl.Config(Wrapper.around, fdl.Config(nn.Linear, 50, 50)))
    model, data = Wrapper(nn.Linear(50, 50)), {}
    assert torch.equal(lc.from_yaml(lc.to_yaml(model, data=data), data=data).inner.weight, model.inner.weight)


def test_instantiate_common_configs_need_no_trust():
    activation = make_call("torch.nn.functional.gelu", approximate="tanh", _partial_=True)
    layer = make_call(
        "torch.nn.TransformerEncoderLayer", make_call("_operator.mul", 2, 4), 2, 8, batch_first=True
    )
    configs = [
        make_call("torch.nn.TransformerEncoder", layer, num_layers=3),
        {**layer, "activation": activation},
        make_call("torch.nn.Transformer", 8, 2, dim_feedforward=8, batch_first=True),
        make_call("torch.nn.ModuleDict", {"rnn": make_call("torch.nn.GRU", 2, 3, num_layers=2)}),
        make_call("torch.nn.Conv2d", 3, 8, [3, 3], padding="same"),
        make_call("torch.nn.Embedding", 50_000, 4, padding_idx=0),
        make_call("torch.nn.CrossEntropyLoss", weight={"_tensor_": "float32[2]", "_values_": [1, 2]}),
    ]
    assert all(isinstance(built, nn.Module) for built in lc.instantiate(configs))
    optimizer = lc.instantiate(make_call("torch.optim.Adagrad", nn.Linear(1, 1).parameters(), lr=0.1))
    scheduler = make_call("torch.optim.lr_scheduler.LambdaLR", optimizer, lr_lambda=lambda step: 0.5)
    assert lc.instantiate(scheduler).get_last_lr() == [0.05]


def test_tensor_meter_leaves_initial_weights_unchanged():
    torch.manual_seed(0)
    built = lc.instantiate(make_call("torch.nn.LSTM", 2, 3))
    torch.manual_seed(0)
    assert all(map(torch.equal, built.parameters(), nn.LSTM(2, 3).parameters()))


def test_from_yaml_modules_in_sets_and_keys_round_trip():
    model = nn.Sequential(nn.Tanh())
    model.seen = {model, model[0], functools.partial(torch.relu), kinds.Frozen(1), torch.sin}
    model.by_part = {model[0]: [model], (1, kinds.Colour.RED): None}
    rebuilt = lc.from_yaml(lc.to_yaml(model))
    assert {rebuilt, rebuilt[0], kinds.Frozen(1), torch.sin} < rebuilt.seen
    assert rebuilt.by_part[rebuilt[0]] == [rebuilt]


def test_instantiate_wide_repeated_block_raises(monkeypatch):
    monkeypatch.setattr(from_data, "MAX_NODES", 500_000)
    names, values = [f"v{number}" for number in range(100)], list(range(100))
    block = {**make_module(**dict.fromkeys(names, 0)), "_each_": dict.fromkeys(names, values)}
    with pytest.raises(GraphError, match="_each_ at 0 expands"):
        lc.instantiate({"_module_": "torch.nn.ModuleList", "_modules_": {"0..99": block}})
