"""Models and helpers for the tests of loading."""

import torch

import lightning_cfg as lc
from tests.support import make_loader, make_trainer

WEIGHT_NAMES = ["backbone.0.weight", "backbone.0.bias", "head.weight", "head.bias"]
INPUT = torch.ones(2, 4)

LAYERS_SOURCE = """
import torch
from torch import nn
from tests.support import Regressor

class Backbone(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.linear = nn.Linear(4, width)
        self.steps = [lambda x: x + 1, lambda x: x * 3]
        # more

    def forward(self, x):
        return self.steps[1](self.linear(x))  # output
"""


def fit_and_save(model, path="model.ckpt", callbacks=None):
    trainer = make_trainer(*([lc.Snapshot()] if callbacks is None else callbacks), enable_checkpointing=False)
    trainer.fit(model, make_loader())
    trainer.save_checkpoint(path)
    return model.eval()(INPUT.clone())


def are_weights_equal(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def save_weights(model, path="w.pt"):
    torch.save(model.state_dict(), path)
    return model
