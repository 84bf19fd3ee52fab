"""Query NVIDIA GPUs through NVML. A query through torch would initialize CUDA, which breaks forking."""

import os
from dataclasses import dataclass

import pynvml
import torch


@dataclass(frozen=True)
class GpuInfo:
    """One physical GPU. ``free_bytes`` is None under MIG, and for a GPU that shares the host's memory."""

    uuid: str
    name: str
    capability: tuple[int, int]
    free_bytes: int | None


def list_installed_gpus() -> list[GpuInfo]:
    """Return the machine's GPUs in PCI order, or an empty list if there is no working NVIDIA driver."""
    try:
        pynvml.nvmlInit()
        try:
            return [_query_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def list_visible_gpus() -> list[GpuInfo]:
    """Return the GPUs in the order of torch's device indices, or an empty list if that order is unknown."""
    installed = list_installed_gpus()
    gpu_count = torch.cuda.device_count()
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    # By default CUDA sorts by speed, so its indices equal NVML's only if all GPUs are of one model.
    is_pci_order = (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in installed}) == 1
    )
    visible = []
    for entry in map(str.strip, entries[:gpu_count]):
        if entry.isdigit():
            visible += installed[int(entry) : int(entry) + 1] if is_pci_order else []
        else:
            visible += [gpu for gpu in installed if gpu.uuid.startswith(entry)]
    return visible if len(visible) == gpu_count else []


def explain_missing_cuda() -> str:
    """Return the reason why torch has no CUDA device."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"torch {torch.__version__} was built without CUDA"
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible_devices!r} selects no GPU"
    return "torch finds no CUDA GPU"


def _query_gpu(index: int) -> GpuInfo:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    except pynvml.NVMLError:
        free_bytes = None
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return GpuInfo(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), capability, free_bytes)
