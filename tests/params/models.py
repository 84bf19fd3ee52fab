"""Small models and runs for the tests of parameters."""

import lightning as L
import torch
from torch import nn

import lightning_cfg as lc
from tests.support import Regressor, make_loader, make_trainer


def make_parameter(size=1):
    return nn.Parameter(torch.ones(size))


def make_module(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def get_paths(model, *match, **options):
    return [entry.path for entry in lc.walk_params(model, *match, **options)]


def get_trainable_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def make_adamw(model):
    return torch.optim.AdamW(filter(lambda p: p.requires_grad, model.parameters()), lr=0.05, weight_decay=0.1)


class Net(Regressor):
    """Starts from the same weights every time. ``optimize`` replaces ``configure_optimizers``."""

    def __init__(self, optimize=make_adamw, norm=nn.LayerNorm):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 8)))
        self.optimize = optimize

    def configure_optimizers(self):
        return self.optimize(self)


class Manual(Net):
    """One optimizer for the backbone and one for the head."""

    def __init__(self):
        super().__init__(lambda model: [make_adamw(model.backbone), make_adamw(model.head)])
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()


def make_staged_freeze():
    """Return a two-stage schedule for epochs of four batches."""
    return lc.Freeze("backbone", [{"step": 3, "match": "backbone[-1]", "lr_scale": 0.25}, {"epoch": 2}])


class Batches:
    """The test loader's rows in order, split between ranks. Its index is restored on resume."""

    def __init__(self, rank=0, ranks=1):
        self.batches = [(x[rank::ranks], y[rank::ranks]) for x, y in make_loader(32, 8)]
        self.index = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.index %= len(self)
        while self.index < len(self):
            self.index += 1
            yield self.batches[self.index - 1]

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class Probe(L.Callback):
    """Records ``read(trainer, model)`` at the end of each batch."""

    def __init__(self, read):
        self.read = read
        self.seen = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.seen.append(self.read(trainer, pl_module))


def fit_model(model, *callbacks, ckpt_path=None, data=None, **options):
    defaults = {"max_epochs": 3, "limit_val_batches": 0}
    saves = any(isinstance(callback, L.pytorch.callbacks.ModelCheckpoint) for callback in callbacks)
    trainer = make_trainer(*callbacks, **{**defaults, "enable_checkpointing": saves, **options})
    trainer.fit(model, data or Batches(), ckpt_path=ckpt_path)
    return trainer


def clone_state_dict(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
