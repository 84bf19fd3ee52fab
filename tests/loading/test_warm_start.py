import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_cfg.errors import CheckpointError
from lightning_cfg.loading.warm_start import warm_start
from tests.loading.support import WEIGHT_NAMES, are_weights_equal, save_weights
from tests.support import Regressor, make_loader, make_trainer


class LinearWithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def make_tied_model():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "out": nn.Linear(3, 5, bias=False)})
    model.out.weight = model.embed.weight
    return model


@pytest.mark.parametrize("form", ["lightning", "plain", "nested", "safetensors"])
def test_warm_start_each_file_format_loads(form):
    source, model = Regressor(), Regressor()
    if form == "lightning":
        trainer = make_trainer(enable_checkpointing=False)
        trainer.fit(source, make_loader())
        trainer.save_checkpoint("w")
    elif form == "safetensors":
        save_file(source.state_dict(), "w")
    else:
        torch.save(
            source.state_dict() if form == "plain" else {"model": source.state_dict(), "epoch": 1}, "w"
        )
    weight = model.head.weight
    report = warm_start(model, "w")
    assert are_weights_equal(model, source) and model.head.weight is weight
    assert (report.matched, report.missing, report.unexpected, report.mismatched) == (
        WEIGHT_NAMES,
        [],
        [],
        {},
    )


def test_warm_start_partial_match_is_reported():
    source = Regressor()
    source.head, source.old = nn.Linear(8, 3), nn.Linear(1, 1, bias=False)
    save_weights(source)
    model = Regressor()
    model.new = nn.Linear(1, 1, bias=False)
    head = copy.deepcopy(model.head)
    report = warm_start(model, "w.pt")
    assert (report.matched, report.missing, report.unexpected) == (
        WEIGHT_NAMES[:2],
        ["new.weight"],
        ["old.weight"],
    )
    assert report.mismatched["head.weight"] == "[3, 8] in the file, [1, 8] in the model"
    assert are_weights_equal(model.backbone, source.backbone) and are_weights_equal(model.head, head)


def test_warm_start_no_match_lists_both_sides():
    save_weights(nn.ModuleDict({"encoder": nn.Linear(4, 8)}))
    with pytest.raises(CheckpointError, match=r"w\.pt: nothing.*'encoder\.weight'.*'backbone\.0\.weight'"):
        warm_start(Regressor(), "w.pt")
    save_weights(nn.Linear(2, 2))
    with pytest.raises(CheckpointError, match=r"keys match.*\[2, 2\] in the file"):
        warm_start(nn.Linear(3, 3), "w.pt")


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
@pytest.mark.parametrize("side", [0, 1])
def test_warm_start_wrapper_on_either_side_is_ignored(wrap, side):
    source, model = pair = Regressor(), Regressor()
    pair[side].backbone = wrap(pair[side].backbone)
    save_weights(source)
    assert warm_start(model, "w.pt").matched == WEIGHT_NAMES
    assert are_weights_equal(model, source)


def test_warm_start_tied_weight_stored_once_fills_both_keys():
    source, model = make_tied_model(), make_tied_model()
    save_model(source, "w")
    report = warm_start(model, "w")
    assert (report.matched, report.missing) == (["embed.weight", "out.weight"], [])
    assert are_weights_equal(model, source) and model.out.weight is model.embed.weight


def test_warm_start_weight_tied_only_in_model_is_mismatched():
    source = save_weights(nn.ModuleDict({"embed": nn.Embedding(5, 3), "out": nn.Linear(3, 5, bias=False)}))
    model = make_tied_model()
    assert "tied to embed.weight" in warm_start(model, "w.pt").mismatched["out.weight"]
    assert torch.equal(model.out.weight, source.embed.weight)


@given(st.lists(st.sampled_from(["module", "net", "0", "a"]), min_size=1, max_size=4), st.booleans())
def test_warm_start_prefix_on_either_side_is_found(segments, in_model):
    inner, bare = (nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)) for _ in range(2))
    outer = inner
    for segment in reversed(segments):
        outer = nn.ModuleDict({segment: outer, "other": nn.Linear(2, 3)})
    source, model = (bare, outer) if in_model else (outer, bare)
    save_weights(source)
    report = warm_start(model, "w.pt")
    assert (report.prefix_added if in_model else report.prefix_removed) == ".".join(segments) + "."
    assert are_weights_equal(inner, bare)


def test_warm_start_coincidental_match_does_not_hide_prefix():
    def make_backbone():
        return nn.ModuleDict({"body": nn.Linear(4, 8), "head": nn.Linear(8, 1)})

    source, model = save_weights(make_backbone()), Regressor(make_backbone())
    assert warm_start(model, "w.pt").missing == WEIGHT_NAMES[2:]
    assert are_weights_equal(model.backbone, source)


def test_warm_start_ambiguous_prefix_raises_unless_tied():
    source = save_weights(nn.Linear(2, 2))
    model = nn.ModuleDict({"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)})
    with pytest.raises(CheckpointError, match=r"w\.pt.*'student\.', 'teacher\.'"):
        warm_start(model, "w.pt")
    model.teacher = model.student
    assert len(warm_start(model, "w.pt").matched) == 4
    assert are_weights_equal(model.student, source)


@pytest.mark.slow
def test_warm_start_transformers_file_fills_backbone():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=7, bos_token_id=0, eos_token_id=0)
    source, model = GPT2LMHeadModel(config), Regressor(GPT2LMHeadModel(config))
    source.save_pretrained("gpt")
    report = warm_start(model, "gpt/model.safetensors")
    assert (report.prefix_added, report.missing, report.unexpected) == ("backbone.", WEIGHT_NAMES[2:], [])
    assert are_weights_equal(model.backbone, source)


def test_warm_start_lazy_layers_and_extra_state_load():
    source = nn.Sequential(nn.Linear(2, 3), LinearWithExtraState(3, 3), nn.BatchNorm1d(3))
    source(torch.randn(4, 2))
    source[1].extra = {"seen": torch.ones(2), "dtype": torch.int8}
    save_weights(source.double())
    model = nn.Sequential(nn.LazyLinear(3), LinearWithExtraState(3, 3), nn.BatchNorm1d(3))
    assert not warm_start(model, "w.pt").missing
    assert torch.equal(model[0].weight, source[0].weight.float())
    assert model[2].num_batches_tracked == 1
    assert (model[1].extra["dtype"], model[1].extra["seen"].tolist()) == (torch.int8, [1, 1])


def test_warm_start_meta_tensor_raises():
    save_weights(nn.Linear(2, 2))
    with pytest.raises(CheckpointError, match="meta device"):
        warm_start(nn.Linear(2, 2, device="meta"), "w.pt")
    save_weights(nn.Linear(2, 2, device="meta"))
    with pytest.raises(CheckpointError, match="holds no values"):
        warm_start(nn.Linear(2, 2), "w.pt")
