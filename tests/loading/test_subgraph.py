import sys

import pytest
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError, TrustError
from tests.checkpoint.support import flip_tensor_bit
from tests.loading.support import INPUT, LAYERS_SOURCE, fit_and_save
from tests.support import Regressor, assert_equal_tensors


def test_load_submodule_needs_no_other_class_or_tensor(write_module):
    model = Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8))
    fit_and_save(model)
    del sys.modules["layers"]
    flip_tensor_bit("model.ckpt", model.head.weight)
    with pytest.raises(TrustError, match=r"(?s)Cannot build backbone in.*layers\.Backbone"):
        lc.load("model.ckpt", submodule="backbone")
    linear = lc.load("model.ckpt", submodule="backbone.linear")
    assert type(linear) is nn.Linear and torch.equal(linear(INPUT), model.backbone.linear(INPUT))


def test_load_submodule_references_out_of_subtree_are_resolved():
    model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8)))
    model.decoder = nn.Sequential(nn.Linear(8, 8), model.backbone[1], nn.Linear(8, 8))
    model.decoder[0].weight = model.decoder[2].weight = model.backbone[1].weight
    model.backbone.settings = model.decoder.settings = {"labels": ["a", "b"]}
    fit_and_save(model)
    decoder = lc.load("model.ckpt", submodule="decoder")
    assert_equal_tensors(decoder.state_dict(), model.decoder.state_dict())
    assert decoder[0].weight is decoder[1].weight is decoder[2].weight
    assert decoder.settings == {"labels": ["a", "b"]}
    assert torch.equal(lc.load("model.ckpt", submodule="decoder.1.bias"), model.backbone[1].bias)


def test_load_submodule_reference_to_parent_builds_parent():
    model = Regressor()
    model.head.owners = [model]
    expected = fit_and_save(model)
    head = lc.load("model.ckpt", submodule="head")
    assert head.owners[0].head is head and torch.equal(head.owners[0](INPUT), expected)


def test_load_submodule_non_module_attribute_is_returned():
    model = Regressor()
    model.vocabulary = {"tokens": ["a", "b"]}
    fit_and_save(model)
    assert lc.load("model.ckpt", submodule="vocabulary", map_location="cpu") == model.vocabulary
    assert lc.load("model.ckpt", submodule="vocabulary.tokens.1") == "b"


def test_load_submodule_frozen_by_callback_can_be_unfrozen():
    fit_and_save(Regressor(), callbacks=[lc.Snapshot(), lc.Freeze("backbone")])
    assert lc.unfreeze(lc.load("model.ckpt", submodule="backbone")).params == ("0.weight", "0.bias")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"submodule": "backbon"}, "'backbon'.*Did you mean 'backbone'.*backbone, head"),
        ({"submodule": 3}, "submodule= must be a dotted path.*got 3"),
        ({"submodule": "head", "into": nn.Linear(8, 1)}, "into= cannot be combined.*warm_start"),
    ],
)
def test_load_submodule_invalid_argument_raises(options, message):
    fit_and_save(Regressor())
    with pytest.raises(CheckpointError, match=message):
        lc.load("model.ckpt", **options)
