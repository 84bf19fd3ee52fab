import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import ParameterError, SelectorError
from tests.params.models import Net, clone_state_dict, get_trainable_names, make_module
from tests.support import assert_equal_tensors

NORMS = [
    nn.BatchNorm1d,
    nn.SyncBatchNorm,
    lambda n: nn.InstanceNorm1d(n, momentum=0.3, track_running_stats=True),
]
COPY_FUNCTIONS = [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("copy_model", COPY_FUNCTIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_freeze_norm_after_train_keeps_statistics_until_unfreeze(norm, copy_model):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), norm(2))
    reference, before = copy.deepcopy(model), clone_state_dict(model)
    assert lc.freeze(model, "[1]").statistics == ("1",)
    assert not model[1].training
    model = copy_model(model).train()
    x = torch.randn(4, 2, 3)
    model(x)
    assert_equal_tensors(clone_state_dict(model), before)

    lc.unfreeze(model)
    assert_equal_tensors(model(x), reference(x))
    assert_equal_tensors(clone_state_dict(model), clone_state_dict(reference))
    assert vars(model[1]).keys() == vars(reference[1]).keys()
    assert get_trainable_names(model) == get_trainable_names(reference)


def test_freeze_without_freeze_stats_updates_statistics():
    model = Net(norm=nn.BatchNorm1d)
    lc.freeze(model, "backbone", freeze_stats=False)
    model(torch.randn(4, 4))
    assert model.backbone[1].num_batches_tracked == 1
    assert lc.freeze(Net(norm=nn.BatchNorm1d), "*.weight").statistics == ()


def test_unfreeze_norm_follows_parent_mode_unless_explicitly_eval():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).eval())
    lc.freeze(model)
    lc.unfreeze(model)
    assert [norm.training for norm in model] == [True, False]
    lc.freeze(model)
    lc.unfreeze(model.eval())
    assert not model[0].training


@pytest.mark.parametrize("copy_model", COPY_FUNCTIONS)
def test_unfreeze_lora_base_stays_frozen_unless_selected(copy_model):
    from peft import LoraConfig, inject_adapter_in_model

    model = inject_adapter_in_model(LoraConfig(r=2, target_modules=["a"]), make_module(a=nn.Linear(4, 4)))
    adapters = get_trainable_names(model)
    lc.freeze(model)
    lc.freeze(model)
    model = copy_model(model)
    assert list(lc.unfreeze(model, "a").params) == get_trainable_names(model) == adapters
    with pytest.warns(lc.LightningCfgWarning, match="changed nothing.*force=True"):
        lc.unfreeze(model, "a")
    assert lc.unfreeze(model, "a.base_layer.bias").params == ("a.base_layer.bias",)
    assert lc.unfreeze(model, force=True).params == ("a.base_layer.weight",)


def test_freeze_stale_gradient_causes_no_weight_decay():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    model(torch.ones(2)).sum().backward()
    before = clone_state_dict(model)
    lc.freeze(model, "weight")
    optimizer.step()
    assert torch.equal(model.weight, before["weight"])
    assert not torch.equal(model.bias, before["bias"])


def test_freeze_tied_weight_warns_and_unfreezes_by_either_owner():
    model = make_module(embed=nn.Embedding(3, 2), head=nn.Linear(2, 3))
    model.head.weight = model.embed.weight
    with pytest.warns(lc.LightningCfgWarning, match="embed.weight also selects head.weight"):
        assert lc.freeze(model, "embed").params == ("embed.weight",)
    assert lc.unfreeze(model.head).params == ("weight",)


def test_freeze_unregistered_lazy_and_integer_parameters_are_handled():
    model = make_module(
        hidden=[nn.PReLU()], lazy=nn.LazyLinear(2), steps=nn.Parameter(torch.tensor(1), False)
    )
    assert lc.freeze(model).params == ("lazy.weight", "lazy.bias", "hidden.0.weight")
    model.lazy(torch.ones(3))
    assert get_trainable_names(model) == []
    assert len(lc.unfreeze(model, force=True).params) == 3


LAYERS = [lambda: nn.Linear(1, 1), lambda: nn.Linear(1, 1, bias=False), lambda: nn.BatchNorm1d(1), nn.ReLU]


@st.composite
def draw_shared_model(draw):
    modules = [nn.PReLU()]
    for _ in range(draw(st.integers(1, 6))):
        parts = st.sampled_from(LAYERS).map(lambda make: make()) | st.sampled_from(modules)
        modules.append(nn.Sequential(*draw(st.lists(parts, min_size=1, max_size=3))))
    model = make_module(a=modules[-1], b=draw(st.sampled_from(modules)), c=nn.Linear(1, 1))
    if draw(st.booleans()):
        draw(st.sampled_from(modules)).tied = draw(st.sampled_from(list(model.parameters())))
    return model


@pytest.mark.filterwarnings("ignore:Weights are tied")
@settings(max_examples=40)
@given(draw_shared_model(), st.data())
def test_freeze_any_submodule_matches_torch_and_is_reversible(model, data):
    parts = {
        name: part
        for name, part in model.named_modules(remove_duplicate=False)
        if name and list(part.parameters())
    }
    name = data.draw(st.sampled_from(list(parts)))
    inside = set(parts[name].modules()) | set(parts[name].parameters())
    before = [(module.training, set(vars(module))) for module in model.modules()]

    changed = lc.freeze(model, name)
    assert list(changed.params) == [path for path, param in model.named_parameters() if param in inside]
    assert get_trainable_names(model) == [
        path for path, param in model.named_parameters() if param not in inside
    ]
    norms = {path: part for path, part in model.named_modules() if isinstance(part, nn.BatchNorm1d)}
    assert list(changed.statistics) == [path for path, norm in norms.items() if norm in inside]
    assert lc.count_params(model).frozen == lc.count_params(model, name).total

    unfrozen = lc.unfreeze(model, data.draw(st.sampled_from([None, name, "*"])))
    assert (unfrozen.params, unfrozen.statistics) == (changed.params, changed.statistics)
    assert [(module.training, set(vars(module))) for module in model.modules()] == before


def test_freeze_error_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.LazyBatchNorm1d())
    with pytest.raises(SelectorError, match=r"1 \(ReLU\), with nothing to freeze"):
        lc.freeze(model, ["0", "1"])
    with pytest.raises(ParameterError, match="Run one batch"):
        lc.freeze(model)
    assert len(get_trainable_names(model)) == 4
