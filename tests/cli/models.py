"""The classes that the CLI tests name in their configs."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import lightning as L
from lightning.pytorch.cli import LightningCLI
from torch import nn

from tests.support import Regressor, make_loader


class Backbone(nn.Sequential):
    def __init__(self, dropout: float = 0.0):
        super().__init__(nn.Linear(4, 8), nn.Dropout(dropout))


class Model(Regressor):
    def __init__(
        self,
        backbone: nn.Module | None = None,
        lr: float = 0.05,
        name: str | None = None,
        sizes: list[int] = [1],  # noqa: B006
        note=None,
        norm: Literal["no", "batch"] = "batch",
    ):
        super().__init__(backbone, lr)
        self.save_hyperparameters(ignore="backbone", logger=False)
        self.name = name
        self.sizes = sizes
        self.note = note

    def test_step(self, batch, batch_idx):
        self.log("lr", self.lr)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Data(L.LightningDataModule):
    def __init__(self, language="en", root: str = "data"):
        super().__init__()
        self.language, self.root = language, root

    def train_dataloader(self):
        return make_loader(shuffle=True)

    def val_dataloader(self):
        return make_loader()

    test_dataloader = predict_dataloader = val_dataloader


class StockCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--language", type=str)
        parser.add_argument("--checkpoint", type=dict)


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclass
class LossSettings:
    weight: float = 1.0
    margin: float = 0.0


class UnsavedModel(Regressor):
    """Has many kinds of argument, and does not call `save_hyperparameters`."""

    def __init__(
        self,
        scale: float = 1.0,
        weights: dict[str, float] | None = None,
        options=None,
        kernel: tuple[int, int] = (3, 3),
        pooling: Pooling = Pooling.MEAN,
        vocabulary: Path | None = None,
        loss: LossSettings = LossSettings(),  # noqa: B008
        activation: type[nn.Module] = nn.ReLU,
        layers: list[nn.Module] | None = None,
        heads: dict[str, nn.Module] | None = None,
        password: str | None = None,
    ):
        super().__init__(nn.Sequential(nn.Linear(4, 8), *(layers or ()), *(heads or {}).values()))
        self.scale = scale
        self.weights = weights
        self.options = options
        self.kernel = kernel
        self.pooling = pooling
        self.vocabulary = vocabulary
        self.loss = loss
        self.activation = activation
        self.layers = layers
        self.heads = heads
        self.password = password

    def forward(self, x):
        return super().forward(x) * self.scale


class Block(nn.Module):
    def __init__(self, inner: nn.Module | None = None, gain: float = 1.0):
        super().__init__()
        self.inner, self.gain = inner, gain
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.gain * self.linear(x if self.inner is None else self.inner(x))


class DerivedScaleModel(Regressor):
    """Does not store its argument."""

    def __init__(self, scale: float = 1.0):
        super().__init__(lr=scale / 100)
