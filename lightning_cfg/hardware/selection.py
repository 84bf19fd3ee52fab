"""Select a device for plain torch code, or the hardware arguments of a Trainer."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from lightning_cfg.errors import HardwareError
from lightning_cfg.hardware.gpu_info import explain_missing_cuda, list_installed_gpus, list_visible_gpus
from lightning_cfg.hardware.launcher import Launcher, detect_launcher
from lightning_cfg.hardware.matmul_precision import (
    MatmulPrecision,
    reconcile_matmul_settings,
    set_matmul_precision,
)
from lightning_cfg.utils.notebook import is_interactive_session

_PICKED_GPUS_VARIABLE = "LIGHTNING_CFG_PICKED_GPUS"
_MIN_BF16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class HardwareChoice:
    """The result of ``pick_hardware``.

    Attributes:
        trainer_args: Keyword arguments for the Trainer.
        reason: An explanation of the choice.
    """

    trainer_args: dict[str, Any]
    reason: str


def pick_device(
    preferred: str | torch.device | None = None, *, matmul_precision: MatmulPrecision | None = "auto"
) -> torch.device:
    """Select a device, and set the float32 matmul precision of the process.

    Args:
        preferred: A device such as ``"cuda:1"``. By default, the first available of CUDA, MPS and the CPU.
        matmul_precision: ``"auto"`` sets ``"high"`` (TF32), unless the program has already set a precision.
            ``"highest"``, ``"high"`` and ``"medium"`` are always set. None keeps the current setting.

    Returns:
        The device.

    Raises:
        HardwareError: If ``preferred`` is invalid or not available.
        ConfigError: If ``matmul_precision`` is invalid.

    Example:
        >>> pick_device("cpu", matmul_precision=None)
        device(type='cpu')
    """
    device = _resolve_device(preferred, torch.cuda.device_count() if torch.cuda.is_available() else 0)
    set_matmul_precision(matmul_precision)
    return device


def pick_hardware(
    preferred: str | torch.device | None = None,
    *,
    devices: int | None = None,
    most_free: bool = False,
    mixed_precision: bool = False,
) -> HardwareChoice:
    """Select the hardware arguments of a Trainer, without initializing CUDA.

    Args:
        preferred: ``"cuda"``, ``"cuda:1"``, ``"mps"`` or ``"cpu"``. By default, the first that is available.
        devices: The number of devices per node. By default, the launcher's process count, or else every
            visible GPU (one in a notebook, or with ``most_free``).
        most_free: Whether to select the GPUs with the most free memory instead of the lowest indices.
        mixed_precision: Whether to also select the best mixed precision that the devices support.

    Returns:
        The arguments for ``Trainer(**choice.trainer_args)``, and the reason for them.

    Raises:
        HardwareError: If the requested hardware is not available, or contradicts the launcher.

    Example:
        >>> pick_hardware("cpu").trainer_args
        {'accelerator': 'cpu', 'devices': 1}
    """
    gpu_count = torch.cuda.device_count()
    device = _resolve_device(preferred, gpu_count)
    if device.type not in ("cuda", "mps", "cpu"):
        raise HardwareError(
            f"pick_hardware supports cuda, mps and cpu, got preferred={str(device)!r}. "
            "Pass accelerator and devices to the Trainer explicitly."
        )
    reasons = [_explain_device(device, preferred, gpu_count)]
    launcher = detect_launcher()
    if launcher:
        reasons.append(
            f"{launcher.name} started {launcher.processes_per_node} process(es) "
            f"on each of {launcher.node_count} node(s)"
        )
    device_count = _resolve_device_count(device, devices, launcher, gpu_count, most_free)
    trainer_args: dict[str, Any] = {"accelerator": device.type, "devices": device_count}
    if launcher and launcher.node_count > 1:
        trainer_args["num_nodes"] = launcher.node_count

    indices = list(range(device_count))
    if device.type == "cuda":
        reconcile_matmul_settings()
        if device.index is not None:
            indices = trainer_args["devices"] = [device.index]
        elif most_free and launcher and device_count > 1:
            reasons.append(
                "most_free is ignored, because the launcher's processes could select different GPUs"
            )
        elif most_free and device_count < gpu_count:
            indices = trainer_args["devices"] = _select_by_free_memory(device_count)
            reasons.append(f"GPU {', '.join(map(str, indices))} had the most free memory")
        elif device_count < gpu_count:
            reasons.append(f"using the first {device_count}")
    if mixed_precision:
        trainer_args["precision"], reason = _select_mixed_precision(device.type, indices)
        reasons.append(reason)
    return HardwareChoice(trainer_args, "; ".join(reasons))


def _resolve_device(preferred: str | torch.device | None, gpu_count: int) -> torch.device:
    if preferred is None or preferred == "auto":
        return torch.device("cuda" if gpu_count else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(preferred)
        available_count = gpu_count if device.type == "cuda" else _count_devices(device.type)
    except (RuntimeError, TypeError):
        raise HardwareError(f"{preferred!r} is not a device. Use 'cuda', 'cuda:1', 'mps' or 'cpu'.") from None
    if (device.index or 0) >= available_count:
        has_no_cuda = device.type == "cuda" and not available_count
        cause = explain_missing_cuda() if has_no_cuda else f"torch finds {available_count} of that type"
        raise HardwareError(
            f"The device {str(device)!r} was requested, but {cause}. "
            "Request another device, or none to select the best available."
        )
    return device


def _count_devices(device_type: str) -> int:
    if device_type == "mps":
        return int(torch.backends.mps.is_available())
    return int(torch.get_device_module(device_type).device_count())


def _explain_device(device: torch.device, preferred: str | torch.device | None, gpu_count: int) -> str:
    if preferred is not None and preferred != "auto":
        return f"{device} was requested"
    if device.type != "cuda":
        mps_suffix = " and MPS is not available" if device.type == "cpu" else ""
        return f"{device.type}, because {explain_missing_cuda()}{mps_suffix}"
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    variable_suffix = f" through CUDA_VISIBLE_DEVICES={visible_devices}" if visible_devices else ""
    return f"cuda, with {gpu_count} GPU(s) visible{variable_suffix}"


def _resolve_device_count(
    device: torch.device,
    requested_count: int | None,
    launcher: Launcher | None,
    gpu_count: int,
    most_free: bool,
) -> int:
    if requested_count is not None and (type(requested_count) is not int or requested_count < 1):
        raise HardwareError(
            f"devices must be a positive integer, got {requested_count!r}. To select a GPU, pass 'cuda:1'."
        )
    if launcher and requested_count not in (None, launcher.processes_per_node):
        raise HardwareError(
            f"devices={requested_count}, but {launcher.name} started {launcher.processes_per_node} "
            "process(es) per node. Omit devices, or change the launcher's arguments."
        )
    available_count = gpu_count if device.type == "cuda" and device.index is None else 1
    default_count = 1 if most_free or is_interactive_session() else available_count
    device_count = launcher.processes_per_node if launcher else requested_count or default_count
    if device.type != "cpu" and device_count > available_count:
        remedy = (
            "Make all of a node's GPUs visible to each of its processes, or start fewer processes."
            if launcher
            else "Reduce devices."
        )
        raise HardwareError(
            f"{device_count} devices are required, but {str(device)!r} has {available_count}. {remedy}"
        )
    return device_count


def _select_by_free_memory(device_count: int) -> list[int]:
    # Lightning's DDP reruns the script for each rank, after rank zero may have allocated memory.
    inherited = os.environ.get(_PICKED_GPUS_VARIABLE, "").split(",")
    if "LOCAL_RANK" in os.environ and len(inherited) == device_count and all(map(str.isdecimal, inherited)):
        return [int(index) for index in inherited]
    free_bytes = [gpu.free_bytes for gpu in list_visible_gpus() if gpu.free_bytes is not None]
    if len(free_bytes) != torch.cuda.device_count():
        raise HardwareError(
            "most_free=True requires NVML to report the memory of each visible GPU, which excludes MIG and "
            "ROCm. If the GPU models differ, set CUDA_DEVICE_ORDER=PCI_BUS_ID so that the indices agree."
        )
    indices = sorted(sorted(range(len(free_bytes)), key=lambda index: -free_bytes[index])[:device_count])
    os.environ[_PICKED_GPUS_VARIABLE] = ",".join(map(str, indices))
    return indices


def _select_mixed_precision(device_type: str, indices: list[int]) -> tuple[str, str]:
    """Return the Trainer's ``precision`` argument and the reason for it."""
    if device_type == "cpu":
        return "32-true", "full precision, because mixed precision is slower on most CPUs"
    if device_type == "mps":
        return "16-mixed", "float16, which every MPS device supports"
    if torch.version.hip:
        return "bf16-mixed", "bfloat16, which ROCm supports"
    visible = list_visible_gpus()
    gpus = [visible[index] for index in indices] if visible else list_installed_gpus()
    if not gpus:
        return "16-mixed", "float16, because NVML does not report whether the GPUs support bfloat16"
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    if oldest.capability < _MIN_BF16_CAPABILITY:
        return "16-mixed", f"float16, because the {oldest.name} does not support bfloat16"
    return "bf16-mixed", f"bfloat16, which the {oldest.name} supports"
