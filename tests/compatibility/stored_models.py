"""The classes that the stored runs name. Do not move, rename or edit them: the files record their code."""

import collections
import dataclasses
import datetime
import enum
import functools
from pathlib import Path, PurePosixPath

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Reduction(enum.Enum):
    MEAN = "mean"
    SUM = "sum"


@dataclasses.dataclass
class Options:
    vocabulary_path: Path
    reduction: Reduction = Reduction.MEAN


Range = collections.namedtuple("Range", "low high")


def make_dataset():
    inputs = torch.linspace(-3, 3, 64).reshape(16, 4).sin()
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def make_dataloader(shuffle=False):
    return DataLoader(make_dataset(), batch_size=4, shuffle=shuffle)


class Activations(nn.Module):
    """Has several lambdas in one method, of which the first two differ only in a small integer."""

    def __init__(self, scale=0.5):
        super().__init__()
        self.first = lambda x: x * 2 + 1
        self.second = lambda x: x * 2 + 3
        self.closure = lambda x, offset=1: (x - offset) * scale
        self.keywords = lambda x: x.clamp(min=-20, max=1000.0) - x.mean(dim=-1, keepdim=True)
        self.nested = lambda x: sum(x * weight for weight in (0.25, 0.125))
        self.add_only_lambda()

    def add_only_lambda(self):
        self.only = lambda x: x / 4

    def forward(self, x):
        return self.only(self.nested(self.keywords(self.closure(self.first(x) * self.second(x).tanh()))))


class Regressor(L.LightningModule):
    def __init__(self, lr: float = 0.05, output_size: int = 1, data_path: Path = Path("data/train")):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.backbone = nn.Sequential(
            nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), Activations(), nn.Dropout(0.1), nn.Linear(4, 4)
        )
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.backbone[4].weight
        self.head = nn.Linear(4, output_size)
        self.register_buffer("shift", torch.arange(4.0), persistent=False)
        self.activation = functools.partial(nn.functional.leaky_relu, negative_slope=0.2)
        self.cache_path = Path("cache/features")
        self.options = Options(Path("data/vocabulary.txt"))
        self.dataset = make_dataset()
        self.api_key = "example-key-0123456789"

    def forward(self, x):
        return self.head(self.activation(self.tied(self.backbone(x + self.shift))))

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (epoch + 2))]


class ShardedRegressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 4), Activations())
        self.head = nn.Linear(4, 2)

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.backbone[0], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class RegressionData(L.LightningDataModule):
    def __init__(self, shuffle: bool = True):
        super().__init__()
        self.shuffle = shuffle

    def train_dataloader(self):
        return make_dataloader(self.shuffle)

    def val_dataloader(self):
        return make_dataloader()


def make_values():
    """Return one value of each common type that `to_yaml` stores."""
    return {
        "path": Path("data/train"),
        "pure_path": PurePosixPath("a/b"),
        "options": Options(Path("vocabulary.txt"), Reduction.SUM),
        "range": Range(1, 2.5),
        "containers": [(1, "two"), {3}, frozenset({4}), collections.OrderedDict(a=1), {(1, 2): b"bytes"}],
        "date": datetime.date(2020, 1, 2),
        "dtype": torch.bfloat16,
        "scalar": np.float32(1.5),
        "large_integer": 2**3000,
    }
