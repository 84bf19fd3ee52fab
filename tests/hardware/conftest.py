from types import SimpleNamespace

import pynvml
import pytest
import torch

from lightning_cfg.hardware.matmul_precision import MatmulSettings


@pytest.fixture(autouse=True)
def reset_matmul_precision():
    """Start from torch's defaults, and restore them afterwards."""
    settings = MatmulSettings("highest", ("none", "none"))
    settings.restore()
    yield
    torch.backends.fp32_precision = "none"
    settings.restore()


@pytest.fixture
def simulate_gpus(monkeypatch):
    """Simulate GPUs, each `(name, free bytes or None, major capability)`, and fail on CUDA initialization."""

    def install_mocks(*gpus, visible=None, is_visible_to_torch=True):
        def get_memory_info(index):
            if gpus[index][1] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return SimpleNamespace(free=gpus[index][1])

        functions = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
            "nvmlDeviceGetName": lambda index: gpus[index][0],
            "nvmlDeviceGetMemoryInfo": get_memory_info,
            "nvmlDeviceGetCudaComputeCapability": lambda index: (gpus[index][2], 0),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)
        for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCAL_RANK"):
            monkeypatch.delenv(variable, raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        gpu_count = len(gpus if visible is None else list(filter(None, visible.split(","))))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count if is_visible_to_torch else 0)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialized"))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install_mocks
