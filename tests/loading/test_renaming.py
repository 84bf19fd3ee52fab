import pytest
import torch

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError, GraphError, TrustError
from lightning_cfg.loading.renaming import Renaming
from tests.loading.support import INPUT, LAYERS_SOURCE, fit_and_save
from tests.support import Regressor


@pytest.mark.parametrize(
    ("class_name", "make_rename"),
    [
        ("Encoder", lambda module: {"layers.Backbone": module.Encoder}),
        ("Encoder", lambda module: {"layers.Backbone": "moved.Encoder"}),
        ("Backbone", lambda module: {"layers": module}),
        ("Backbone", lambda module: {"layers": "moved"}),
    ],
)
def test_load_rename_follows_class_with_its_lambdas(write_module, class_name, make_rename):
    expected = fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    module = write_module("moved", LAYERS_SOURCE.replace("Backbone", class_name))
    with pytest.raises(GraphError, match=r"rename=\{'layers\.Backbone': NewClass\}"):
        lc.load("model.ckpt")
    model = lc.load("model.ckpt", rename=make_rename(module))
    assert type(model.backbone) is getattr(module, class_name) and torch.equal(model(INPUT), expected)
    target = Regressor(getattr(module, class_name)(8))
    assert torch.equal(lc.load("model.ckpt", into=target, rename=make_rename(module))(INPUT), expected)


def test_load_rename_grants_no_trust(write_module):
    fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    module = write_module("moved", LAYERS_SOURCE.replace("# more", "self.scale = 2"))
    with pytest.raises(TrustError, match=r"moved\.Backbone now sets scale"):
        lc.load("model.ckpt", rename={"layers.Backbone": module.Backbone})


def test_load_rename_unmatched_key_warns():
    fit_and_save(Regressor())
    with pytest.warns(lc.LightningCfgWarning, match=r"rename= keys tests\.supp\."):
        lc.load("model.ckpt", rename={"tests.supp": "other"})


def test_rename_longest_prefix_or_script_name_matches():
    renaming = Renaming({"a": "x", "a.b": "y", "train.Model": "models.Model"})
    assert [renaming.rename(name) for name in ("a.b.C", "a.bc.C", "ab.C")] == ["y.C", "x.bc.C", "ab.C"]
    assert renaming.rename("__main__.Model.__init__", "train") == "models.Model.__init__"


@pytest.mark.parametrize(
    ("rename", "message"),
    [(["a"], r"mapping.*\['a'\]"), ({Regressor: "a"}, "key.*Regressor"), ({"a": 3}, "'a'.*got 3")],
)
def test_renaming_invalid_argument_raises(rename, message):
    with pytest.raises(ConfigError, match=message):
        Renaming(rename)
