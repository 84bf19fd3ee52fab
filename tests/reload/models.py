"""Models with unusual state. It imports no model library, so that `load` must.

`format_1.ckpt` names this module and its classes, and records the code of their lambdas.
"""

import enum
import functools
import weakref
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.optim import swa_utils


def get_first_tensor(output):
    return output if isinstance(output, torch.Tensor) else get_first_tensor(output[0])


class Task(L.LightningModule):
    """Trains any network. A batch is the network's keyword arguments, or a list of positional ones."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return get_first_tensor(self.net(**batch) if isinstance(batch, dict) else self.net(*batch))

    def training_step(self, batch, batch_idx):
        return self(batch).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Pooling(enum.Enum):
    MEAN = "mean"
    MAX = "max"


class WithHyperparameters(Task):
    def __init__(self, net, folder=Path("data"), pooling=Pooling.MAX, optimizer=torch.optim.SGD):
        super().__init__(net)
        self.save_hyperparameters()

    def forward(self, batch):
        return getattr(torch, self.hparams.pooling.value)(super().forward(batch))


class BuiltLate(Task):
    def __init__(self):
        super().__init__(None)

    def configure_model(self):
        if self.net is None:
            self.net = nn.Linear(4, 3)


class WithMetrics(Task):
    def __init__(self, net, metrics):
        super().__init__(net)
        self.metrics = metrics

    def forward(self, batch):
        logits = super().forward(batch)
        scores = self.metrics(logits, torch.arange(len(logits)) % 3)
        return logits + sum(score.float().sum() for score in scores.values())


class LooseTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("transient", torch.randn(4), persistent=False)
        self.plain = torch.randn(4)
        self.nested = {"scales": [torch.randn(4), (torch.randn(4).double(),)]}
        self.hidden = [nn.Linear(4, 4).requires_grad_(False)]
        self.row = self.linear.weight.detach()[1]
        self.linear.bias.no_decay = True

    def forward(self, x):
        first, (second,) = self.nested["scales"]
        assert self.linear.bias.no_decay
        return self.hidden[0](self.linear(x)) * self.transient + self.plain + first + second + self.row


class Functions(nn.Module):
    def __init__(self, power=3):
        super().__init__()
        self.linear = nn.Linear(4, 4)

        def shifted(x, by=0.5, *, times=2):
            return self.linear(x) * times + by

        self.steps = [lambda x: x**power, lambda x: x + 1, lambda x: x - 1, shifted, self.halve]
        self.steps += [nn.functional.gelu, torch.tanh, functools.partial(nn.functional.softmax, dim=-1)]

    def halve(self, x):
        return x / 2

    def forward(self, x):
        return functools.reduce(lambda value, step: step(value), self.steps, x)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.handle = self.linear.register_forward_hook(self.double)
        self.linear.register_forward_pre_hook(
            lambda module, args, kwargs: ((args[0] + 1,), {}), with_kwargs=True
        )
        self.linear.register_full_backward_hook(lambda module, inputs, outputs: None)

    def double(self, module, args, output):
        return output * 2

    def forward(self, x):
        return self.linear(x.requires_grad_())


class Family(nn.Module):
    """Children that refer to their parent and to each other."""

    def __init__(self):
        super().__init__()
        self.order = []
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.order += [self.second, self.first, self.order]
        self.first.relatives = {"parent": self, "next": self.second}

    def forward(self, x):
        assert self.first.relatives["parent"] is self and self.order[2] is self.order
        return self.first.relatives["next"](self.order[1](x))


class Settings(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Unusual(nn.Linear):
    """Has state outside the module's `__dict__`: slots, tensor hooks, properties and weak references."""

    __slots__ = ("offset",)

    def __init__(self):
        super().__init__(4, 4)
        self.offset, self.scale, self.settings = 3, 2, Settings(calls=0)
        self.weight.register_hook(lambda gradient: gradient * 0.5)
        self.bits = self.bias.detach().view(torch.int32)
        self.weak = [weakref.ref(self.bias), weakref.proxy(self)]

    @functools.cached_property
    def noise(self):
        return torch.randn(4)

    @property
    def scale(self):
        return self._scale

    @scale.setter
    def scale(self, value):
        self._scale = value * 2

    def forward(self, x):
        self.settings.calls += 1
        assert self.weak[0]() is self.bias and self.weak[1].weight is self.weight
        return super().forward(x) * self.scale + self.offset + self.noise + self.settings["calls"]


class Priors(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.prior = torch.distributions.MultivariateNormal(torch.zeros(4), torch.eye(4))
        self.edges = torch.eye(4).to_sparse()
        self.scales = nn.ParameterDict({"a": torch.randn(4)})

    def forward(self, x):
        return self.prior.log_prob(super().forward(x) @ self.edges.to_dense() * self.scales["a"])


class WithAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.average = swa_utils.AveragedModel(self.linear, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))

    def forward(self, x):
        self.average.update_parameters(self.linear)
        return self.linear(x) + self.average(x).detach()


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Transposed(nn.Linear):
    """Saves its weight transposed."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.weight.detach().T.clone()


class HiddenStates(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids):
        return torch.stack(self.encoder(input_ids, output_hidden_states=True).hidden_states)


def observe_model(model, batch):
    """Return everything that a reload must preserve, including the result of one more training step."""
    names = {}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    observations = {
        "modules": [
            (name.replace("._orig_mod", ""), type(module).__name__, module.training)
            for name, module in model.named_modules(remove_duplicate=False)
            if not hasattr(module, "_orig_mod")
        ],
        "tensors": [
            (
                names.setdefault(id(tensor), name).replace("._orig_mod", ""),
                str(tensor.dtype),
                tensor.requires_grad,
            )
            for name, tensor in tensors
        ],
        "state_dict": [key.replace("._orig_mod", "") for key in model.state_dict()],
        "hparams": repr(dict(model.hparams)),
    }
    torch.manual_seed(1)
    model.zero_grad()
    observations["loss"] = model.training_step(batch, 0)
    observations["loss"].backward()
    model.configure_optimizers().step()
    observations["output"] = model.eval()(batch)
    return {
        key: value.detach() if isinstance(value, torch.Tensor) else value
        for key, value in observations.items()
    }
