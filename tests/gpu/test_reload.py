"""A model that trained on a GPU reloads on a GPU and on a machine without one."""

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

import lightning_cfg as lc
from tests.reload.models import observe_model
from tests.support import Regressor, make_loader, make_trainer, run_python
from tests.zoo.architectures import ZOO

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}
X = torch.ones(2, 4)
# They keep tensors in plain attributes, which torch does not move.
CPU_ONLY_MODELS = {"loose_tensors", "priors"}


@pytest.mark.filterwarnings("ignore:Loaded .* It was saved without metrics")
@pytest.mark.parametrize("name", [name for name in ZOO if name not in CPU_ONLY_MODELS])
def test_load_gpu_trained_model_is_exact(name):
    torch.manual_seed(0)
    model, batch = ZOO[name]()
    trainer = make_trainer(lc.Snapshot(), enable_checkpointing=False, max_steps=2, **CUDA)
    trainer.fit(model, torch.utils.data.DataLoader([batch] * 2, batch_size=None))
    trained = trainer.lightning_module.cuda()
    trainer.save_checkpoint("model.ckpt")
    batch = move_data_to_device(batch, "cuda")
    observed = observe_model(lc.load("model.ckpt", map_location="cuda"), batch)
    for key, value in observe_model(trained, batch).items():
        assert (
            torch.equal(observed[key], value) if isinstance(value, torch.Tensor) else observed[key] == value
        ), key
    assert {tensor.device.type for tensor in lc.load("model.ckpt").state_dict().values()} == {"cpu"}


class DeviceBoundModel(Regressor):
    def on_fit_start(self):
        self.offset = torch.randn(1, device=self.device)
        self.noise = torch.Generator(self.device).manual_seed(1)

    def forward(self, x):
        return super().forward(x) + self.offset


def test_load_without_gpu_matches_gpu_output():
    make_trainer(*lc.default_callbacks({"checkpoint": {"dir": "run"}}), **CUDA).fit(
        DeviceBoundModel(), make_loader()
    )
    expected = lc.load("run", map_location="cuda")(X.cuda())
    script = (
        "import torch, lightning_cfg as lc, tests.gpu.test_reload as test; "
        "torch.save(lc.load('run')(test.X), 'observed.pt')"
    )
    run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": ""})
    torch.testing.assert_close(torch.load("observed.pt"), expected.cpu(), rtol=0, atol=1e-2)


def test_load_to_gpu_preserves_views():
    model = Regressor()
    model.register_buffer("values", torch.arange(8.0))
    model.register_buffer("tail", model.values[4:])
    trainer = make_trainer(lc.Snapshot())
    trainer.fit(model, make_loader())
    loaded = lc.load(trainer.checkpoint_callback.best_model_path, map_location="cuda")
    loaded.values.zero_()
    assert loaded.tail.is_cuda and not loaded.tail.any()


def test_load_into_gpu_model_keeps_parameters():
    trainer = make_trainer(lc.Snapshot(), **CUDA)
    trainer.fit(trained := Regressor(), make_loader())
    target = Regressor().cuda()
    weight = target.head.weight
    lc.load(trainer.checkpoint_callback.best_model_path, into=target)
    assert target.head.weight is weight and target.device.type == "cuda"
    assert torch.equal(target(X.cuda()), trained.cuda()(X.cuda()))
