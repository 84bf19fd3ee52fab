"""Objects whose class, state or name is unusual."""

import collections
import dataclasses
import functools
import sys
import typing
from pathlib import Path

import fiddle as fdl
import pytest
import torch
from fiddle.experimental import serialization
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError, TrustError
from lightning_cfg.graph.format_1 import to_format_1
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle_json
from lightning_cfg.graph.serializer import serialize

if typing.TYPE_CHECKING:
    from decimal import Decimal


class Scale(nn.Module):
    """Pickles only its constructor argument, as the layers of einops do."""

    def __init__(self, factor):
        super().__init__()
        self.function = functools.partial(torch.mul, other=factor)
        self.offset = nn.Parameter(torch.zeros(1))

    def __getstate__(self):
        return {"factor": self.function.keywords["other"]}

    def __setstate__(self, state):
        self.__init__(**state)

    def forward(self, x):
        return self.function(x) + self.offset


def test_from_yaml_custom_state_module_keeps_weights_mode_and_hooks():
    model = nn.Sequential(Scale(3)).eval()
    model[0].offset.data += 1
    model[0].register_forward_hook(double_output)
    lc.to_yaml(model, "model.yaml")
    with pytest.raises(TrustError, match=r"Scale.*__setstate__"):
        lc.from_yaml("model.yaml")
    rebuilt = lc.from_yaml("model.yaml", trusted=[Scale, double_output])
    assert (rebuilt(torch.ones(1)).item(), rebuilt[0].training) == (8, False)
    assert to_format_1(serialize(model), "3.11.9").get("0").kind == "opaque"


def double_output(module: nn.Module, inputs: tuple, output: torch.Tensor):
    return output * 2


class OutputMixin:
    def get(self, name):
        return getattr(self, name)


def test_from_yaml_run_time_tuple_class_is_rebuilt():
    class Output(OutputMixin, collections.namedtuple("output", "mean scale", defaults=[1])):
        pass

    output_class, output = lc.from_yaml(lc.to_yaml([Output, Output(2, 3)]), trusted=[OutputMixin])
    assert (output, type(output), output_class(5).get("scale")) == ((2, 3), output_class, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("subscript", [{"key": 1}, "key"], "generic type"),
        ("subscript", [{"_target_": "builtins.list", "_call_": False}, [[1] * 40] * 40], "1000 parts"),
        (
            "tuple_subclass",
            [
                "Name",
                {"_target_": "builtins.tuple", "_args_": [[{"_target_": "torch.nn.Tanh", "_call_": False}]]},
            ],
            "must be tuple classes",
        ),
    ],
)
def test_instantiate_invalid_generated_type_raises(function, arguments, message):
    with pytest.raises(GraphError, match=message):
        lc.instantiate({"_target_": f"lightning_cfg.make.{function}", "_args_": arguments})


def test_from_yaml_update_wrapper_restores_annotate():
    module = functools.update_wrapper(nn.Identity(), double_output)
    rebuilt = lc.from_yaml(lc.to_yaml(module), trusted=[double_output])
    assert (rebuilt.__name__, rebuilt.__annotate__) == ("double_output", double_output.__annotate__)


@dataclasses.dataclass
class Deferred:
    scale: Decimal | None = None


def test_to_config_deferred_annotation_builds():
    assert fdl.build(lc.to_config(Deferred(2))) == Deferred(2)
    assert fdl.build(serialization.load_json(to_fiddle_json(serialize(Deferred(2))))) == Deferred(2)


def test_instantiate_class_behind_lazy_import_builds(monkeypatch):
    Path("lazy_zoo").mkdir()
    Path("lazy_zoo/__init__.py").write_text("lazy from lazy_zoo.net import Net\n")
    for name in ("net", "other"):
        Path(f"lazy_zoo/{name}.py").write_text("from torch import nn\nclass Net(nn.Module): pass\n")
    monkeypatch.syspath_prepend(Path.cwd())
    import lazy_zoo

    assert "lazy_zoo.net" not in sys.modules
    for name in ("lazy_zoo.net.Net", "lazy_zoo.Net"):
        assert type(lc.instantiate({"_module_": name})) is lazy_zoo.Net
    with pytest.raises(TrustError, match=r"lazy_zoo\.other\.Net is not imported"):
        lc.instantiate({"_module_": "lazy_zoo.other.Net"})
