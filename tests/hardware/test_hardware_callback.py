import json
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jsonargparse import ArgumentParser
from lightning.fabric.accelerators import cuda as lightning_cuda

from lightning_cfg import Hardware, pick_hardware
from lightning_cfg.errors import ConfigError, HardwareError
from lightning_cfg.hardware.matmul_precision import MatmulSettings
from lightning_cfg.hardware.summary import get_effective_hardware
from tests.support import Regressor, make_loader, make_trainer

backends = torch.backends


class PrecisionRecorder(Regressor):
    """Write the stage and the effective precision of each step to one file per rank."""

    def forward(self, x):
        with open(f"rank_{self.global_rank}.txt", "a") as file:
            print(self.trainer.state.fn.value, torch.get_float32_matmul_precision(), file=file)
        return super().forward(x)

    def predict_step(self, batch, batch_idx):
        self(batch[0])

    test_step = predict_step


def read_precisions(rank=0):
    return set(Path(f"rank_{rank}.txt").read_text().splitlines())


def read_settings():
    readings = [
        backend.fp32_precision for backend in (backends, backends.cuda.matmul, backends.mkldnn.matmul)
    ]
    for getter in (torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32):
        try:
            readings.append(getter())
        except RuntimeError:
            readings.append("raises")
    return readings


def read_summary(capsys):
    return " ".join(capsys.readouterr().out.replace("│", "").split())


@pytest.mark.parametrize(
    ("before", "options", "during"),
    [
        (None, {}, "high"),
        ("highest", {}, "highest"),
        ("medium", {}, "medium"),
        ("medium", {"matmul_precision": "highest"}, "highest"),
    ],
)
def test_hardware_every_stage_sets_then_restores_precision(before, options, during):
    if before:
        torch.set_float32_matmul_precision(before)
    trainer = make_trainer(Hardware(**options), Hardware(**options))
    stages = ("fit", "validate", "test", "predict")
    for stage in stages:
        getattr(trainer, stage)(PrecisionRecorder(), make_loader())
        assert torch.get_float32_matmul_precision() == (before or "highest")
    assert read_precisions() == {f"{stage} {during}" for stage in stages}


def test_hardware_failed_fit_restores_precision():
    with pytest.raises(RuntimeError, match="shapes"):
        make_trainer(Hardware()).fit(Regressor(torch.nn.Linear(3, 3)), make_loader())
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.slow
@pytest.mark.parametrize(("before", "during"), [(None, "high"), ("highest", "highest")])
def test_hardware_spawned_workers_get_precision(before, during):
    trainer = make_trainer(Hardware(), devices=2, strategy="ddp_spawn", enable_checkpointing=False)
    if before:
        torch.set_float32_matmul_precision(before)
    trainer.fit(PrecisionRecorder(), make_loader())
    assert read_precisions(0) == read_precisions(1) == {f"fit {during}"}
    assert torch.get_float32_matmul_precision() == (before or "highest")


def test_hardware_plain_pickle_carries_no_precision():
    defaults = MatmulSettings.capture()
    torch.set_float32_matmul_precision("medium")
    pickled = pickle.dumps(Hardware())
    defaults.restore()
    make_trainer(pickle.loads(pickled)).fit(PrecisionRecorder(), make_loader())
    assert read_precisions() == {"fit high"}


SETTER_STATEMENTS = [
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'bfx9'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cuda.matmul.allow_tf32 = False",
    *(f"torch.set_float32_matmul_precision({name!r})" for name in ("highest", "high", "medium")),
]


@given(st.lists(st.sampled_from(SETTER_STATEMENTS), max_size=4))
def test_hardware_any_torch_settings_are_restored(statements):
    defaults, trainer, callback = MatmulSettings.capture(), make_trainer(), Hardware("high")
    for statement in statements:
        exec(statement)
    before = read_settings()
    get_effective_hardware(trainer)
    automatic = Hardware()
    automatic.setup(trainer, None, "fit")
    assert (read_settings() == before) == bool(statements)
    automatic.teardown(trainer, None, "fit")
    callback.setup(trainer, None, "fit")
    assert "raises" not in read_settings()
    assert (
        get_effective_hardware(trainer)["matmul_precision"]
        == torch.get_float32_matmul_precision()
        != "highest"
    )
    callback.teardown(trainer, None, "fit")
    assert read_settings() == before
    backends.fp32_precision = "none"
    defaults.restore()


def test_hardware_inherited_backend_setting_stays_inherited():
    backends.fp32_precision = "tf32"
    make_trainer(Hardware("high")).fit(PrecisionRecorder(), make_loader())
    backends.fp32_precision = "ieee"
    assert (read_precisions(), backends.cuda.matmul.fp32_precision) == ({"fit high"}, "ieee")


@pytest.mark.parametrize("reconcile", [Hardware, pick_hardware])
def test_reconcile_backend_setting_passes_lightning_tensor_core_check(simulate_gpus, monkeypatch, reconcile):
    simulate_gpus(("A100", 1, 8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(lightning_cuda, "_is_ampere_or_later", lambda device: True)
    check = lightning_cuda._check_cuda_matmul_precision.__wrapped__
    backends.cuda.matmul.fp32_precision = "tf32"
    with pytest.raises(RuntimeError):
        check(torch.device("cuda"))
    reconcile()
    check(torch.device("cuda"))
    assert (backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision) == ("tf32", "none")


def test_effective_hardware_overridden_precision_is_reported(simulate_gpus, capsys):
    class Overriding(Regressor):
        def setup(self, stage):
            torch.set_float32_matmul_precision("medium")

        def on_fit_start(self):
            self.record = get_effective_hardware(self.trainer)

    simulate_gpus()
    make_trainer(Hardware(), precision="bf16-mixed").fit(model := Overriding(), make_loader())
    assert json.loads(json.dumps(model.record)) == model.record
    assert len(model.record.pop("device_names")) == 1
    assert model.record == {
        "accelerator": "cpu",
        "devices": 1,
        "nodes": 1,
        "strategy": "SingleDeviceStrategy",
        "precision": "bf16-mixed",
        "matmul_precision": "medium",
        "cudnn_tf32": True,
    }
    output = read_summary(capsys)
    assert (
        "Accelerator cpu" in output
        and "bf16-mixed, float32 matmul medium" in output
        and "unused" not in output
    )


def test_effective_hardware_gpu_names_leave_cuda_uninitialized(simulate_gpus, monkeypatch):
    simulate_gpus(*[("A100", 1, 8)] * 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    trainer = make_trainer(accelerator="cuda", devices=[1, 3])
    torch.set_float32_matmul_precision("high")
    assert get_effective_hardware(trainer)["device_names"] == ["A100", "A100"]
    rows = Hardware().get_summary_rows(trainer, None)
    assert str(rows["Accelerator"]).startswith(
        "cuda (2 x A100), 2 processes, DDPStrategy\n2 of 4 visible GPU"
    )
    assert rows["Precision"] == "32-true, float32 matmul high (TF32)"


@pytest.mark.parametrize(
    ("is_visible_to_torch", "message"), [(True, "1 of 1 visible GPU"), (False, "The A100 is unused")]
)
@pytest.mark.filterwarnings("ignore:GPU available")
def test_summary_unused_gpu_is_reported(simulate_gpus, is_visible_to_torch, message):
    simulate_gpus(("A100", 1, 8), is_visible_to_torch=is_visible_to_torch)
    assert message in str(Hardware().get_summary_rows(make_trainer(), None)["Accelerator"])


def test_hardware_unexpected_accelerator_raises():
    make_trainer(Hardware(expect="cpu")).fit(Regressor(), make_loader())
    trainer = make_trainer(Hardware(expect="gpu"))
    with pytest.raises(HardwareError, match=r"expect='gpu'.*but the Trainer runs on cpu"):
        trainer.fit(Regressor(), make_loader())
    assert (trainer.global_step, torch.get_float32_matmul_precision()) == (0, "highest")


@pytest.mark.parametrize("options", [{"expect": "a100"}, {"matmul_precision": "low"}])
def test_hardware_invalid_argument_raises(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Hardware(**options)


def test_from_config_section_sets_arguments():
    callback = Hardware.from_config({"matmul_precision": None, "expect": "cpu"})
    assert callback.get_constructor_arguments() == {"matmul_precision": None, "expect": "cpu"}


@pytest.mark.parametrize("section", [None, "a100", {"num_gpus": 4, "precision": "bf16", "experts": 8}])
def test_from_config_section_of_program_is_ignored(section):
    assert Hardware.from_config(section).get_constructor_arguments() == {
        "matmul_precision": "auto",
        "expect": None,
    }


@pytest.mark.parametrize(
    ("section", "message"),
    [({"expect": "a100"}, "expect='a100'"), ({"exepct": "gpu"}, "'exepct'. Did you mean 'expect'")],
)
def test_from_config_invalid_section_raises(section, message):
    with pytest.raises(ConfigError, match=message):
        Hardware.from_config(section)


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
def test_hardware_bfx9_is_kept_and_reported(simulate_gpus, monkeypatch, before):
    simulate_gpus(("B200", 1, 10))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    torch.set_float32_matmul_precision(before)
    backends.cuda.matmul.fp32_precision = "bfx9"
    callback, trainer = Hardware(), make_trainer(accelerator="cuda", devices=1)
    callback.setup(trainer, None, "fit")
    assert torch.get_float32_matmul_precision() == "highest"
    assert callback.get_summary_rows(trainer, None)["Precision"] == "32-true, float32 matmul bfx9"


def test_hardware_class_path_is_instantiated():
    parser = ArgumentParser()
    parser.add_argument("--callback", type=L.Callback)
    parsed = parser.parse_args(["--callback=lightning_cfg.Hardware", "--callback.matmul_precision=null"])
    assert parser.instantiate(parsed).callback.matmul_precision is None


@pytest.mark.gpu
def test_hardware_real_gpu_uses_tf32(capsys):
    make_trainer(Hardware(expect="cuda"), accelerator="cuda", devices=1).fit(
        PrecisionRecorder(), make_loader()
    )
    assert read_precisions() == {"fit high"}
    assert f"1 x {torch.cuda.get_device_name(0)}" in read_summary(capsys)
