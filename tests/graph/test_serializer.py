"""The serializer on random models, and on values that torch cannot save."""

import collections
import io
import random

import fiddle as fdl
import pytest
import torch
from fiddle.experimental import serialization
from torch import nn

import lightning_cfg as lc
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle_json
from lightning_cfg.graph.serializer import serialize
from lightning_cfg.reflection.handler_results import Omitted
from tests.support import Regressor, make_loader, make_trainer

LAYERS = [
    lambda: nn.Linear(2, 2),
    lambda: nn.Linear(2, 2, bias=False),
    lambda: nn.Conv1d(1, 1, 1),
    lambda: nn.BatchNorm1d(2),
    lambda: nn.GRU(1, 1),
    nn.Dropout,
    nn.Tanh,
]
# Values that are equal without being the same, and values whose node depends on their path.
VALUES = [1, 1.0, True, 0.0, -0.0, None, "a", "x" * 3000, 2**3000, (1, 2), (1.0, 2), ([],), [], torch.relu]


def make_random_tree(rng, depth=3):
    if depth and rng.random() < 0.8:
        return nn.Sequential(*(make_random_tree(rng, depth - 1) for _ in range(rng.randrange(1, 4))))
    return rng.choice(LAYERS)()


def make_random_model(rng):
    model = make_random_tree(rng)
    modules, weights = list(model.modules()), list(model.parameters()) or [nn.Parameter(torch.ones(1))]
    for _ in range(rng.randrange(8)):
        module, weight, value = rng.choice(modules), rng.choice(weights), rng.choice(VALUES)
        match rng.randrange(9):
            case 0:
                module.note = value
            case 1:
                weight.note = value
            case 2:
                module.tied = weight
            case 3:
                module.others = [rng.choice(modules), weight]
            case 4:
                module.register_buffer("mask", torch.ones(2), persistent=rng.random() < 0.5)
            case 5:
                module.add_module("rebuilt", None if module is modules[-1] else modules[-1])
            case 6:
                module.register_forward_hook(torch.add)
            case 7:
                module.eval()
            case 8:
                weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("weights", [False, True])
def test_serialize_deferred_values_give_same_nodes_as_scan(weights):
    handlers = lc.PredicateDispatch()
    handlers.register(lambda target: False)(None)  # With any handler, every tensor and tuple is deferred.
    for seed in range(150):
        rng = random.Random(seed)
        model = make_random_model(rng)
        modules = [*list(model.modules())[1:], *model.parameters(), None]
        options = {
            "external": weights,
            "weights": weights,
            "modes": {id(rng.choice(modules)): rng.random() < 0.5},
            "substitutes": {id(rng.choice(modules)): Omitted("an output")} if seed % 3 == 0 else {},
        }
        scanned, deferred = serialize(model, **options), serialize(model, handlers, **options)
        assert dump_document(scanned.graph) == dump_document(deferred.graph), seed
        assert scanned.data.keys() == deferred.data.keys()
        assert all(value is deferred.data[path] for path, value in scanned.data.items())


def test_to_fiddle_json_random_model_keeps_copies_and_sharing():
    for seed in range(40):
        model = make_random_model(random.Random(seed))
        rebuilt = fdl.build(serialization.load_json(to_fiddle_json(serialize(model))))
        assert lc.to_yaml(rebuilt) == lc.to_yaml(model), seed


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_serialize_unsupported_tensor_is_only_opaque_node():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    model[1].ragged = nn.Parameter(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    root = serialize(model).graph.root
    assert (root.get("0").kind, root.get("1", "ragged").kind) == ("module", "opaque")


def test_checkpoint_large_integers_load_with_weights_only():
    edge = 2**2039
    model = Regressor()
    model.numbers = numbers = [
        [edge - 1, 1 - edge] * 200,
        [edge, -edge] * 200,
        [(2**3000,)] * 300,
        {2**3000 + index: index for index in range(300)},
        collections.Counter({10**5000: 10**5000}),
    ]
    trainer = make_trainer(lc.Snapshot())
    trainer.fit(model, make_loader())
    path = trainer.checkpoint_callback.best_model_path
    assert "graph" in torch.load(path, weights_only=True)["lightning_cfg"]
    assert lc.load(path).numbers == numbers
    assert lc.from_yaml(lc.to_yaml(numbers)) == numbers


def test_to_yaml_unsavable_dtype_is_not_stored():
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    tensors = [torch.ones(16, dtype=torch.uint8).view(dtype) for dtype in dtypes if str(dtype)[6] != "q"]
    for tensor in tensors:
        data = {}
        text = lc.to_yaml([tensor], data=data)
        assert data or "torch cannot save" in text
        torch.save(data, stream := io.BytesIO())
        assert torch.load(io.BytesIO(stream.getvalue()), weights_only=True).keys() == data.keys()
