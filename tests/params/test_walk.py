import collections
import copy
import dataclasses
import functools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lightning_cfg as lc
from lightning_cfg.errors import ParameterError
from lightning_cfg.params.wrappers import strip_wrappers, unwrap_module
from tests.params.models import get_paths, make_module, make_parameter
from tests.support import Regressor, make_loader, make_trainer, run_python


@dataclasses.dataclass(slots=True)
class Slotted:
    layer: nn.Module


class Helper:
    def __init__(self, inside):
        self.inside = inside

    def method(self):
        pass


Pair = collections.namedtuple("Pair", "left right")


def test_walk_params_registered_model_equals_named_parameters():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)
    entries = list(lc.walk_params(model))
    assert [(e.path, id(e.param)) for e in entries] == [(n, id(p)) for n, p in model.named_parameters()]
    assert all(e.owner is model.get_submodule(e.path.rpartition(".")[0]) and e.registered for e in entries)


def test_walk_params_plain_containers_are_traversed():
    model = make_module(
        mixed=[
            1,
            "text",
            nn.Linear(1, 1, bias=False),
            (None, {"a.b": make_parameter(), 3: make_parameter()}),
            torch.ones(1),
        ],
        record=Slotted(nn.PReLU()),
        pair=Pair(0, make_parameter()),
        space=types.SimpleNamespace(w=make_parameter()),
        helper=Helper(collections.deque([make_parameter()])),
        call=functools.partial(torch.add, other=make_parameter()),
        bound=Helper(make_parameter()).method,
    )
    assert get_paths(model) == [
        "mixed.2.weight",
        'mixed.3.1["a.b"]',
        "mixed.3.1.3",
        "record.layer.weight",
        "pair.right",
        "space.w",
        "helper.inside.0",
        "call.keywords.other",
        "bound.__self__.inside",
    ]
    entries = list(lc.walk_params(model))
    assert not any(entry.registered for entry in entries)
    assert (entries[0].owner, entries[1].owner) == (model.mixed[2], model)
    assert get_paths(model, 'mixed[3][1]["a.b"]') == ['mixed.3.1["a.b"]']


@pytest.mark.parametrize("wrap", [lambda w: (w,), lambda w: (1, (w,)), lambda w: [w]])
@pytest.mark.parametrize("name", ["normalized_shape", "extra"])
def test_count_params_one_unregistered_among_equal_layers_is_found(name, wrap):
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(1)) for _ in range(200)))
    lc.freeze(model[189])  # Its record is an additional attribute too.
    setattr(model[190][0], name, wrap(make_parameter(7)))
    model[195][0].bias = model[3][0].bias
    counts = lc.count_params(model)
    assert (counts.total, counts.unregistered) == (406, 7)


def test_count_params_modules_with_distinct_attributes_finds_unregistered():
    model = nn.Sequential(
        *(make_module(**{f"number{i}": i}) for i in range(100)), make_module(last=[make_parameter(7)])
    )
    assert lc.count_params(model).unregistered == 7


def test_walk_params_frozendict_is_traversed():
    assert get_paths(make_module(heads=frozendict(main=nn.PReLU()))) == ["heads.main.weight"]


def test_walk_params_shared_values_yielded_once_with_aliases():
    block, unregistered = nn.Linear(2, 2, bias=False), [nn.PReLU()]
    model = make_module(early=[block], a=block, b=block, tied=block.weight, x=unregistered, y=unregistered)
    assert {entry.path: set(entry.aliases) for entry in lc.walk_params(model)} == {
        "tied": {"a.weight", "b.weight"},
        "x.0.weight": {"y.0.weight"},
    }


def test_walk_params_library_attributes_add_no_parameters():
    class HyperparameterModel(Regressor):
        def __init__(self, backbone):
            super().__init__(backbone)
            self.save_hyperparameters()

    for model in (
        HyperparameterModel(nn.LSTM(2, 2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
    ):
        assert [(e.path, e.aliases) for e in lc.walk_params(model)] == [
            (name, ()) for name, _ in model.named_parameters()
        ]


def test_walk_params_cycles_terminate():
    model = make_module(child=nn.Linear(1, 1))
    model.child.parent = model
    ring = [make_parameter()]
    ring += [ring, model]
    model.ring = ring
    assert [(e.path, e.aliases) for e in lc.walk_params(model)] == [
        ("child.weight", ()),
        ("child.bias", ()),
        ("ring.0", ()),
    ]


def test_walk_params_reference_to_parent_is_not_followed():
    model = Regressor()
    model.head.owner = [model]
    lc.freeze(model.head)
    assert get_paths(model.head) == ["weight", "bias"]
    assert model.backbone[0].weight.requires_grad


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda inner: [inner], lambda inner: make_module(x=[inner])])
def test_count_params_nesting_beyond_recursion_limit_succeeds(wrap):
    inner = nn.Linear(1, 1)
    for _ in range(3000):
        inner = wrap(inner)
    model = make_module(deep=inner)
    assert lc.count_params(model).total == 2
    assert len(lc.freeze(model, "*.bias").params) == 1


def test_walk_params_exponential_aliases_raise():
    model = nn.Linear(1, 1)
    for _ in range(40):
        model = nn.Sequential(model, model)
    assert lc.count_params(model).total == 2
    with pytest.raises(ParameterError, match="200,000 aliases"):
        _ = next(lc.walk_params(model)).aliases


def test_walk_params_runtime_objects_are_not_traversed():
    class Samples:
        secret = None

        def __len__(self):
            raise AssertionError

        def __getitem__(self, index):
            raise AssertionError

    model, data, samples = Regressor(), make_loader(), Samples()
    trainer = make_trainer(enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.secret = data.dataset.secret = samples.secret = nn.Linear(1, 1)
    model.kept = [
        trainer,
        trainer.fit,
        data,
        data.dataset,
        samples,
        torch.optim.SGD([make_parameter()]),
        torch,
        Helper,
    ]
    assert get_paths(model) == [name for name, _ in model.named_parameters()]


def test_walk_params_recurse_and_modules_options_apply():
    child = nn.Linear(1, 1)
    model = make_module(own=make_parameter(), child=child, extra=[make_parameter(), nn.PReLU(), child.weight])
    assert get_paths(model, recurse=False) == ["own", "extra.0"]
    entries = {entry.path: entry for entry in lc.walk_params(model, modules=True)}
    assert list(entries) == [
        "own",
        "child",
        "child.weight",
        "child.bias",
        "extra.0",
        "extra.1",
        "extra.1.weight",
    ]
    assert entries["child"].module is child


def test_walk_params_custom_traversal_replaces_default():
    class Bank:
        def __init__(self):
            self.shown, self.ignored = make_parameter(), make_parameter()

        def traverse_params(self):
            yield "kernel", self.shown

    class CustomModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(1, 1)
            self.loose = lambda w=make_parameter(): w  # noqa: B008

        def traverse_params(self):
            yield from ((e.path, e.param) for e in lc.walk_params(self, "*.weight"))
            yield "loose", self.loose()

    custom = CustomModule()
    model = make_module(bank=Bank(), custom=custom, reference=[custom.inner.bias])
    actual = {e.path: (e.registered, e.owner) for e in lc.walk_params(model)}
    assert actual == {
        "custom.inner.weight": (True, custom.inner),
        "custom.loose": (False, custom),
        "bank.kernel": (False, model),
    }
    assert get_paths(Bank()) == ["kernel"]
    Bank.traverse_params = lambda self: [self.shown]
    with pytest.raises(ParameterError, match=r"Bank.traverse_params\(\) at bank"):
        get_paths(model)


def test_walk_params_wrappers_are_removed_from_paths():
    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)), torch.compile(nn.PReLU(), backend="eager"))
    model = nn.DataParallel(torch.compile(inner, backend="eager"))
    assert get_paths(model) == ["0.weight", "0.bias", "1.weight"]
    assert get_paths(model, ["class:PReLU", "_orig_mod.0.bias"]) == ["0.bias", "1.weight"]
    assert unwrap_module(model) is inner
    assert get_paths(make_module(module=nn.PReLU())) == ["module.weight"]
    assert strip_wrappers("_orig_mod.a._fsdp_wrapped_module.my_orig_mod.w") == "a.my_orig_mod.w"


def test_walk_params_exported_module_equals_named_parameters():
    model = torch.export.export(
        nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), (torch.ones(3, 2),)
    ).module()
    assert get_paths(model) == [name for name, _ in model.named_parameters()]
    assert lc.count_params(model).buffers == 5


@pytest.mark.slow
def test_selector_modules_import_no_torch():
    run_python(
        "-c",
        "import sys; from lightning_cfg.params import summary_table, selector, tree, wrappers\n"
        "assert 'torch' not in sys.modules and '__main__' not in sys.stdlib_module_names",
    )


def make_nested_strategy(leaves):
    def make_containers(inner):
        items = st.lists(inner, max_size=3)
        keyed = items.map(lambda values: {f"k{i}": value for i, value in enumerate(values)})
        return st.one_of(
            items, items.map(tuple), keyed, keyed.map(lambda d: make_module(**d)), inner.map(Helper)
        )

    return st.recursive(leaves, make_containers, max_leaves=12)


@given(st.data())
def test_walk_params_any_structure_equals_deepcopy_reach(data):
    pool = [make_parameter(), make_parameter(), nn.PReLU(), nn.Linear(1, 1), 7, None]
    model = make_module(top=data.draw(make_nested_strategy(st.sampled_from(pool))))
    reached = {}
    copy.deepcopy(model, reached)
    entries = list(lc.walk_params(model))
    expected = [key for key, value in reached.items() if isinstance(value, nn.Parameter)]
    assert sorted(id(entry.param) for entry in entries) == sorted(expected)
    assert {id(e.param) for e in entries if e.registered} == set(map(id, model.parameters()))
    for entry in entries:
        for name in (entry.path, *entry.aliases):
            assert [actual.path for actual in lc.walk_params(model, name)] == [entry.path]
