import os
import sys

import lightning as L
import pytest
import torch

from lightning_cfg import pick_device, pick_hardware
from lightning_cfg.errors import ConfigError, HardwareError
from tests.support import Regressor, make_loader, make_trainer, run_python

A100_GPUS = [("A100", free, 8) for free in (10, 40, 20, 30)]
MIXED_GPUS = [("V100", 10, 7), ("H100", 5, 9)]
TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
SLURM = {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "train"}
LSF = {"LSB_JOBID": "1", "LSB_DJOB_RANKFILE": "a", "JSM_NAMESPACE_LOCAL_RANK": "0"}
LSF |= {"JSM_NAMESPACE_SIZE": "4", "JSM_NAMESPACE_LOCAL_SIZE": "2"}


def get_trainer_args(*args, **options):
    return pick_hardware(*args, **options).trainer_args


def test_pick_device_default_prefers_cuda_then_mps_then_cpu(simulate_gpus, monkeypatch):
    simulate_gpus()
    assert pick_device() == torch.device("cpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device() == torch.device("mps")
    assert get_trainer_args(mixed_precision=True) == {
        "accelerator": "mps",
        "devices": 1,
        "precision": "16-mixed",
    }
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [str(pick_device(preferred)) for preferred in (None, "cuda:1", "cpu")] == ["cuda", "cuda:1", "cpu"]


@pytest.mark.parametrize("pick", [pick_device, pick_hardware])
@pytest.mark.parametrize("device", ["cuda", "mps", "cpu:3", "xpu", "graphics"])
def test_pick_unavailable_device_raises(simulate_gpus, pick, device):
    simulate_gpus()
    with pytest.raises(HardwareError, match=device):
        pick(device)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        (None, {}, "high"),
        ("highest", {}, "highest"),
        ("medium", {}, "medium"),
        ("medium", {"matmul_precision": "high"}, "high"),
        ("high", {"matmul_precision": "highest"}, "highest"),
        (None, {"matmul_precision": None}, "highest"),
    ],
)
def test_pick_device_matmul_precision_is_set(before, options, after):
    if before:
        torch.set_float32_matmul_precision(before)
    pick_device("cpu", **options)
    assert torch.get_float32_matmul_precision() == after


def test_pick_device_invalid_precision_raises():
    with pytest.raises(ConfigError, match=r"'tf32'.*'high'"):
        pick_device(matmul_precision="tf32")


def test_pick_hardware_real_machine_trains():
    choice = pick_hardware(devices=1, mixed_precision=True)
    trainer = make_trainer(**choice.trainer_args)
    trainer.fit(Regressor(), make_loader())
    assert trainer.global_step == 4
    assert choice.reason.startswith(trainer.strategy.root_device.type)


def test_pick_hardware_visible_gpus_all_selected_except_in_notebook(simulate_gpus, monkeypatch):
    simulate_gpus(*A100_GPUS, visible="3,1")
    assert get_trainer_args() == {"accelerator": "cuda", "devices": 2}
    assert "CUDA_VISIBLE_DEVICES=3,1" in pick_hardware().reason
    assert get_trainer_args("cuda:1")["devices"] == [1]
    assert get_trainer_args("cpu") == {"accelerator": "cpu", "devices": 1}
    for options in (
        {"preferred": "cuda:2"},
        {"devices": 3},
        {"devices": 0},
        {"preferred": "cuda:0", "devices": 2},
    ):
        with pytest.raises(HardwareError, match=r"cuda:2|3 devices|got 0|2 devices"):
            pick_hardware(**options)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert get_trainer_args()["devices"] == 1
    simulate_gpus(*A100_GPUS, visible="")
    assert get_trainer_args()["accelerator"] == "cpu"


@pytest.mark.parametrize(
    ("visible", "devices", "expected"),
    [(None, None, [1]), (None, 2, [1, 3]), ("2,0,3", 1, [2]), ("GPU-3a,GPU-0a,GPU-1abc", 2, [0, 2])],
)
def test_pick_hardware_most_free_uses_torch_indices(simulate_gpus, visible, devices, expected):
    simulate_gpus(*A100_GPUS, visible=visible)
    assert get_trainer_args(devices=devices, most_free=True)["devices"] == expected


def test_pick_hardware_rerun_by_rank_keeps_first_selection(simulate_gpus, monkeypatch):
    simulate_gpus(*A100_GPUS)
    assert get_trainer_args(devices=2, most_free=True)["devices"] == [1, 3]
    simulate_gpus(*reversed(A100_GPUS))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_trainer_args(devices=2, most_free=True)["devices"] == [1, 3]
    monkeypatch.delenv("LOCAL_RANK")
    assert get_trainer_args(devices=2, most_free=True)["devices"] == [0, 2]


def test_pick_hardware_most_free_unknown_memory_raises(simulate_gpus, monkeypatch):
    simulate_gpus(("GH200", None, 9), ("GH200", None, 9))
    with pytest.raises(HardwareError, match="most_free=True requires NVML"):
        pick_hardware(most_free=True)
    simulate_gpus(*MIXED_GPUS)
    with pytest.raises(HardwareError, match="CUDA_DEVICE_ORDER"):
        pick_hardware(most_free=True)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert get_trainer_args(most_free=True)["devices"] == [0]


@pytest.mark.parametrize(
    ("gpus", "visible", "expected"),
    [
        (A100_GPUS, None, "bf16-mixed"),
        (A100_GPUS, "MIG-1", "bf16-mixed"),
        (MIXED_GPUS, None, "16-mixed"),
        (MIXED_GPUS, "GPU-1", "bf16-mixed"),
        ([], "0", "16-mixed"),
        ([], None, "32-true"),
    ],
)
def test_pick_hardware_mixed_precision_fits_oldest_gpu(simulate_gpus, gpus, visible, expected):
    simulate_gpus(*gpus, visible=visible)
    assert get_trainer_args(mixed_precision=True)["precision"] == expected


@pytest.mark.parametrize("launcher", [TORCHRUN, SLURM, LSF, {**SLURM, "SLURM_NTASKS": "2", **TORCHRUN}])
def test_pick_hardware_under_launcher_uses_its_counts(simulate_gpus, launcher):
    simulate_gpus(*A100_GPUS)
    os.environ.update(launcher)
    assert get_trainer_args(most_free=True) == {"accelerator": "cuda", "devices": 2, "num_nodes": 2}
    with pytest.raises(HardwareError, match="started 2 process"):
        pick_hardware(devices=4)
    simulate_gpus(*A100_GPUS, visible="0")
    with pytest.raises(HardwareError, match="2 devices are required, but 'cuda' has 1"):
        pick_hardware()


def test_pick_hardware_under_slurm_passes_lightning_validation():
    os.environ.update(SLURM, SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    trainer = L.Trainer(**get_trainer_args("cpu"), logger=False)
    trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    assert trainer.world_size == 4


def test_pick_hardware_interactive_slurm_job_ignores_launcher(simulate_gpus):
    simulate_gpus(*A100_GPUS)
    os.environ.update(SLURM, SLURM_JOB_NAME="bash")
    assert get_trainer_args() == {"accelerator": "cuda", "devices": 4}


@pytest.mark.gpu
def test_pick_hardware_real_gpu_leaves_cuda_uninitialized():
    script = (
        "import torch, lightning_cfg as lc; choice = lc.pick_hardware(most_free=True, mixed_precision=True); "
        "print(choice.trainer_args['accelerator'], torch.cuda.is_initialized())"
    )
    assert run_python("-c", script).stdout.split() == ["cuda", "False"]
