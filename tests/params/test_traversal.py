import torch
from torch import nn

from lightning_cfg.params.traversal import iter_modules
from tests.params.models import make_module


def test_iter_modules_plain_model_equals_named_modules():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)
    model.register_module("absent", None)
    assert list(iter_modules(model)) == list(model.named_modules())


def test_iter_modules_wrappers_are_removed():
    layer = nn.PReLU()
    model = make_module(layer=torch.compile(layer, backend="eager"))
    assert list(iter_modules(nn.DataParallel(model))) == [("", model), ("layer", layer)]


def test_iter_modules_duplicates_are_listed_but_not_entered():
    block = nn.Sequential(nn.PReLU())
    model = make_module(first=block, second=block)
    block.parent = model
    assert list(dict(iter_modules(model))) == ["", "first", "first.0"]
    paths = [path for path, _ in iter_modules(model, remove_duplicate=False)]
    assert paths == ["", "first", "first.0", "first.parent", "second"]
