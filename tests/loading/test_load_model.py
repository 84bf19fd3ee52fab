import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError, GraphError, TrustError
from tests.loading.support import INPUT, LAYERS_SOURCE, fit_and_save
from tests.reload.models import Hooked, Task
from tests.support import ROOT, Regressor, make_loader, make_trainer, run_python


def test_load_added_attribute_requires_trusted_constructor(write_module):
    expected = fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    added_code = "self.scale = width / 8; self.register_buffer('shift', torch.zeros(width), persistent=False)"
    write_module(
        "layers", LAYERS_SOURCE.replace("# more", added_code).replace("# output", "* self.scale + self.shift")
    )
    with pytest.raises(TrustError, match=r"At backbone, layers\.Backbone now sets scale, shift.*trusted"):
        lc.load("model.ckpt")
    state = torch.get_rng_state()
    with pytest.warns(lc.LightningCfgWarning, match="scale, shift came from its constructor"):
        assert torch.equal(lc.load("model.ckpt", trusted=["layers"])(INPUT), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_load_added_weights_raise(write_module):
    fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    layers = write_module("layers", LAYERS_SOURCE.replace("# more", "self.gate = nn.Linear(1, 1)"))
    with pytest.raises(GraphError, match="no weights for gate"):
        lc.load("model.ckpt", trusted=["layers"])
    with pytest.raises(CheckpointError, match=r"backbone\.gate has no weights"):
        lc.load("model.ckpt", into=Regressor(layers.Backbone(8)))


def test_load_edited_lambda_raises(write_module):
    expected = fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    write_module(
        "layers", LAYERS_SOURCE.replace("self.steps = [", "unused = lambda x: x * 9; self.steps = [")
    )
    assert torch.equal(lc.load("model.ckpt")(INPUT), expected)
    write_module("layers", LAYERS_SOURCE.replace("x * 3", "x * 4"))
    with pytest.raises(GraphError, match=r"backbone\.steps\.1.*has changed"):
        lc.load("model.ckpt")


def test_to_yaml_model_is_not_kept_alive():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    lc.to_yaml(layer)
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def test_load_frozen_model_can_be_unfrozen():
    model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
    fit_and_save(model, callbacks=[lc.Snapshot(), lc.Freeze("backbone")])
    loaded = lc.load("model.ckpt")
    norm = loaded.backbone[1]
    fit_and_save(loaded.train())
    assert (norm.num_batches_tracked, norm.weight.requires_grad) == (0, False)
    lc.unfreeze(loaded, "backbone")
    fit_and_save(loaded.train())
    assert (norm.num_batches_tracked, norm.weight.requires_grad) == (4, True)


def test_load_format_1_file_is_exact():
    path = ROOT / "tests/reload/format_1.ckpt"
    model = lc.load(path).eval()
    assert model.net[2].weight is model.net[0].weight and not model.net[0].bias.requires_grad
    assert model.hparams.folder == Path("data")
    record = lc.read_snapshot(path)
    assert record.get_raw_section("format") == 1
    assert model([INPUT]).item() == pytest.approx(record.config["output"], rel=1e-5)


class HeadOnlyCheckpointModel(Regressor):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k.startswith("head")}


def test_load_filtered_weights_require_into():
    backbone = nn.Linear(4, 8).requires_grad_(False)
    with pytest.warns(lc.LightningCfgWarning, match=r"keeps backbone\.weight, backbone\.bias out"):
        expected = fit_and_save(HeadOnlyCheckpointModel(backbone))
    with pytest.raises(CheckpointError, match=r"no values for backbone\.weight"):
        lc.load("model.ckpt")
    with pytest.warns(lc.LightningCfgWarning, match="own values stay"):
        assert torch.equal(lc.load("model.ckpt", into=HeadOnlyCheckpointModel(backbone))(INPUT), expected)


def test_load_local_class_in_trusted_is_used():
    class Local(Regressor):
        pass

    with pytest.warns(lc.LightningCfgWarning, match="defined inside a function"):
        expected = fit_and_save(Local())
    assert torch.equal(lc.load("model.ckpt", trusted=[Local])(INPUT), expected)


@pytest.mark.slow
def test_load_script_class_requires_import():
    Path("train.py").write_text(
        "import lightning_cfg as lc\nfrom tests.support import Regressor\n"
        "class Model(Regressor): pass\n"
        "if __name__ == '__main__':\n"
        "    from tests.loading.support import fit_and_save\n"
        "    fit_and_save(Model())\n"
        "    assert type(lc.load('model.ckpt')) is Model\n"
    )
    run_python("train.py")
    with pytest.raises(TrustError, match="Run `import train` first"):
        lc.load("model.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        assert type(lc.load("model.ckpt", trusted=["train"])) is sys.modules.pop("train").Model


def test_load_without_mmap_owns_memory():
    expected = fit_and_save(Regressor())
    owned, mapped = lc.load("model.ckpt"), lc.load("model.ckpt", mmap=True)
    assert torch.equal(mapped(INPUT), expected)
    with open("model.ckpt", "r+b") as file:
        file.write(bytes(Path("model.ckpt").stat().st_size))
    assert torch.equal(owned(INPUT), expected)


def test_load_map_location_moves_every_tensor():
    model = Regressor()
    model.loose = [torch.ones(1)]
    fit_and_save(model)
    moved = lc.load("model.ckpt", map_location="meta")
    assert moved.device.type == "meta" and moved.loose[0].is_meta and moved.head.weight.is_meta
    with pytest.raises(CheckpointError, match="not a device"):
        lc.load("model.ckpt", map_location="nowhere")


def test_instantiate_generator_of_missing_device_warns():
    call = {"_target_": "lightning_cfg.make.generator", "_args_": ["cuda:99", bytes(range(16))]}
    with pytest.warns(lc.LightningCfgWarning, match="no cuda:99"):
        first, second = lc.instantiate(call), lc.instantiate(call)
    assert torch.equal(torch.rand(3, generator=first), torch.rand(3, generator=second))


def test_load_map_location_keeps_views():
    model = Regressor()
    model.register_buffer("whole", torch.arange(8.0))
    model.register_buffer("tail", model.whole[4:])
    fit_and_save(model)
    moved = lc.load("model.ckpt", map_location="meta")
    assert moved.tail.untyped_storage() is moved.whole.untyped_storage()
    assert moved.tail.storage_offset() == 4


def test_from_yaml_restored_hooks_keep_unique_ids(monkeypatch):
    lc.to_yaml(Task(Hooked()), "hooked.yaml")
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    net = lc.from_yaml("hooked.yaml").net
    doubled = net(INPUT.clone())
    for _ in range(5):
        net.linear.register_forward_hook(lambda *arguments: None)
    assert torch.equal(net(INPUT.clone()), doubled)
    net.handle.remove()
    assert torch.equal(net(INPUT.clone()) * 2, doubled)


def test_load_then_fit_saves_equal_graph():
    fit_and_save(Regressor())
    expected = fit_and_save(lc.load("model.ckpt"), "again.ckpt")
    assert torch.equal(lc.load("again.ckpt")(INPUT), expected)
    assert lc.diff("model.ckpt", "again.ckpt") == []


def test_unfreeze_after_load_restores_only_frozen_settings():
    norm = nn.InstanceNorm1d(4, momentum=0.3, track_running_stats=True)
    model = Regressor(nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 8), norm))
    trainer = make_trainer(lc.Snapshot(), lc.Freeze("backbone"))
    trainer.fit(model, make_loader())
    loaded = lc.load(trainer.checkpoint_callback.best_model_path)
    assert lc.unfreeze(loaded).params == ("backbone.1.weight", "backbone.1.bias")
    assert loaded.backbone[2].momentum == 0.3
