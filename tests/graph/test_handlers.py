"""Users' handlers, `instantiate`, and the objects of transformers."""

import functools
import operator
import threading

import fiddle as fdl
import pytest
import torch
import yaml
from fiddle.experimental import serialization
from omegaconf import OmegaConf
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError
from tests.graph import kinds
from tests.support import Regressor, make_loader, make_trainer, run_python


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    for name, empty in (("handlers", []), ("classes", set()), ("decomposers", {})):
        monkeypatch.setattr(lc.to_config, name, empty)


def test_to_config_plain_value_is_unchanged():
    value = {"a": [1, (2, None)]}
    assert lc.to_config(value) is value


def test_to_config_partial_becomes_fiddle_partial():
    config = lc.to_config(functools.partial(torch.optim.SGD, lr=0.1))
    assert config == fdl.Partial(torch.optim.SGD, lr=0.1)


def test_to_config_module_survives_fiddle_json():
    config = lc.to_config(nn.TransformerEncoderLayer(4, 2, activation="gelu"))
    layer = fdl.build(serialization.load_json(serialization.dump_json(config)))
    assert layer.activation is nn.functional.gelu


def test_register_several_handlers_first_match_wins():
    lc.to_config.register_class(kinds.Unknown)(lambda target: fdl.Config(kinds.Unknown, target.size + 1))
    lc.to_config.register(lambda target: hasattr(target, "size"))(lambda target: "second")
    assert lc.to_config(kinds.Unknown(1)) == fdl.Config(kinds.Unknown, 2)
    assert lc.from_yaml(lc.to_yaml([kinds.Unknown(1), kinds.Frozen(1)])) == [kinds.Unknown(2), "second"]


def test_predicate_dispatch_new_instance_is_independent():
    dispatch = lc.PredicateDispatch()
    dispatch.register_class(int)(lambda number: -number)
    assert (dispatch(2), dispatch("a"), lc.to_config(2)) == (-2, "a", 2)


def test_register_decomposer_every_format_round_trips(monkeypatch):
    @lc.register_decomposer
    class Sizes(lc.Decomposer):
        def supported_type(self):
            return kinds.Unknown

        def decompose(self, target):
            return {"twice": torch.tensor(target.size * 2)}

        def recompose(self, data):
            return kinds.Unknown(int(data["twice"]) // 2)

    text = lc.to_yaml(kinds.Unknown(4))
    assert "twice" in text
    assert lc.from_yaml(text) == fdl.build(lc.to_config(kinds.Unknown(4))) == kinds.Unknown(4)
    lc.to_config.decomposers.clear()
    with pytest.raises(GraphError, match="Register that Decomposer"):
        lc.from_yaml(text, trusted=[kinds.Unknown])


class Locked(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lock = threading.Lock()
        self.inner = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.1))

    def forward(self, x):
        with self.lock:
            return self.inner(x)


def test_load_module_with_handler_gets_stored_state():
    lc.to_config.register_class(Locked)(lambda module: fdl.Config(Locked, width=8))
    model = Regressor(Locked(8))
    model.backbone.inner[1].p = 0.4
    fit = make_trainer(lc.Snapshot())
    fit.fit(model, make_loader())
    rebuilt = lc.load(fit.checkpoint_callback.best_model_path).eval()
    assert rebuilt.backbone.inner[1].p == 0.4
    assert torch.equal(rebuilt(torch.ones(4)), model.eval()(torch.ones(4)))


def test_load_fiddle_config_attribute_stays_config():
    lc.to_config.register_class(Locked)(
        lambda module: fdl.Config(Locked, width=fdl.Config(operator.mul, 2, 4))
    )
    model = Regressor(Locked(8))
    model.plans = plans = [
        fdl.Config(nn.Sequential, fdl.Config(nn.Linear, 2, out_features=3)),
        fdl.Partial(torch.optim.SGD, lr=0.1),
    ]
    fit = make_trainer(lc.Snapshot())
    fit.fit(model, make_loader())
    assert lc.load(fit.checkpoint_callback.best_model_path).plans == plans
    assert fdl.build(serialization.load_json(serialization.dump_json(lc.to_config(model)))).plans == plans


def test_instantiate_both_spellings_build():
    layer = nn.Tanh()
    config = {
        "_target_": "torch.nn.Sequential",
        "_args_": [
            {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 3}},
            layer,
        ],
    }
    model = lc.instantiate(config)
    assert model[0].weight.shape == (3, 2)
    assert model[1] is layer
    hydra = OmegaConf.create(
        {"lr": 0.1, "optimizer": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": "${lr}"}}
    )
    assert lc.instantiate(hydra.optimizer)(model.parameters()).defaults["lr"] == 0.1


def test_instantiate_not_recursive_keeps_mappings():
    inner = {"_target_": "os.getcwd"}
    assert (
        lc.instantiate({"_target_": "tests.graph.kinds.Settings", "_recursive_": False, "rate": inner}).rate
        == inner
    )


@pytest.mark.slow
def test_to_yaml_module_imports_no_optional_library():
    code = "import sys, torch, lightning_cfg as lc; lc.to_yaml(torch.nn.Linear(1, 1)); print(*sys.modules)"
    assert {"fiddle", "omegaconf", "peft", "transformers"}.isdisjoint(run_python("-c", code).stdout.split())


def test_to_yaml_generation_config_uses_from_dict():
    from transformers import GenerationConfig

    config = GenerationConfig(do_sample=True, top_k=3)
    written = yaml.safe_load(lc.to_yaml(config))
    assert written["_target_"].endswith("GenerationConfig.from_dict")
    assert written["config_dict"]["top_k"] == 3
    assert lc.instantiate(written) == config
    config.max_new_tokens = -1  # Its constructor would refuse this.
    assert lc.from_yaml(lc.to_yaml(config)).max_new_tokens == -1


def test_from_yaml_tokenizer_keeps_added_tokens():
    from transformers import BertTokenizer

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "password",
        *(f"w{number}" for number in range(400)),
    ]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.add_tokens(["<new>"])
    lc.to_yaml(tokenizer, "tokenizer.yaml")
    rebuilt = lc.from_yaml("tokenizer.yaml")
    assert type(rebuilt) is BertTokenizer
    assert rebuilt("password w7 <new> what").input_ids == tokenizer("password w7 <new> what").input_ids


def test_to_yaml_gpt2_groups_repeated_blocks():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        text = lc.to_yaml(GPT2LMHeadModel(GPT2Config()))
    assert text.count("\n") <= 110
    assert text.count("GPT2Attention") == 1
    assert [block.attn.layer_idx for block in lc.from_yaml(text).transformer.h] == list(range(12))


def test_to_yaml_nested_repeated_blocks_round_trip():
    blocks = nn.ModuleList(nn.ModuleList(nn.Dropout(i / 10 + j / 100) for j in range(3)) for i in range(4))
    text = lc.to_yaml(blocks)
    assert text.count("Dropout") == 1
    assert repr(lc.from_yaml(text)) == repr(blocks)
