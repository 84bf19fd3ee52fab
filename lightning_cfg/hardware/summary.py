"""Describe the hardware that a Trainer uses, without initializing CUDA."""

import platform
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from rich.console import RenderableType

from lightning_cfg.hardware.gpu_info import explain_missing_cuda, list_installed_gpus, list_visible_gpus
from lightning_cfg.hardware.matmul_precision import get_matmul_precision, is_cudnn_tf32_enabled
from lightning_cfg.utils.terminal import make_text


def get_effective_hardware(trainer: Trainer) -> dict[str, Any]:
    """Return this node's hardware and numeric settings as plain data."""
    accelerator = get_accelerator_type(trainer)
    return {
        "accelerator": accelerator,
        "devices": trainer.num_devices,
        "device_names": _get_device_names(trainer, accelerator),
        "nodes": trainer.num_nodes,
        "strategy": type(trainer.strategy).__name__,
        "precision": str(trainer.precision),
        "matmul_precision": get_matmul_precision(accelerator),
        "cudnn_tf32": is_cudnn_tf32_enabled(),
    }


def get_accelerator_type(trainer: Trainer) -> str:
    """Return ``"tpu"``, or the type of the Trainer's device."""
    # By name, because `lightning.pytorch` and `pytorch_lightning` each define the class.
    is_xla = any(cls.__name__ == "XLAAccelerator" for cls in type(trainer.accelerator).__mro__)
    return "tpu" if is_xla else trainer.strategy.root_device.type


def make_hardware_rows(trainer: Trainer) -> dict[str, RenderableType]:
    """Return the fit summary's rows for the accelerator and the precision."""
    hardware = get_effective_hardware(trainer)
    accelerator_text = make_text(_format_accelerator(hardware))
    if unused_gpus := _describe_unused_gpus(hardware):
        accelerator_text.append("\n").append(make_text(unused_gpus, "yellow"))
    matmul_precision = hardware["matmul_precision"]
    if matmul_precision in ("high", "medium") and hardware["accelerator"] == "cuda":
        matmul_precision += " (TF32)"
    return {
        "Accelerator": accelerator_text,
        "Precision": f"{hardware['precision']}, float32 matmul {matmul_precision}",
    }


def _get_device_names(trainer: Trainer, accelerator: str) -> list[str]:
    if accelerator != "cuda":
        return [platform.machine()] if accelerator in ("cpu", "mps") else []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return [torch.cuda.get_device_name(index) for index in trainer.device_ids]
    visible = list_visible_gpus()
    return [visible[index].name if visible else "unknown GPU" for index in trainer.device_ids]


def _format_accelerator(hardware: Mapping[str, Any]) -> str:
    if hardware["accelerator"] == "cuda":
        devices = " + ".join(f"{count} x {name}" for name, count in Counter(hardware["device_names"]).items())
    else:
        devices = "".join(hardware["device_names"])
    description = f"{hardware['accelerator']} ({devices})" if devices else hardware["accelerator"]
    if (process_count := hardware["devices"] * hardware["nodes"]) > 1:
        nodes = f" on {hardware['nodes']} nodes" if hardware["nodes"] > 1 else ""
        description += f", {process_count} processes{nodes}, {hardware['strategy']}"
    return str(description)


def _describe_unused_gpus(hardware: Mapping[str, Any]) -> str | None:
    visible_count = torch.cuda.device_count()
    unused_count = visible_count - (hardware["devices"] if hardware["accelerator"] == "cuda" else 0)
    if unused_count > 0:
        return f"{unused_count} of {visible_count} visible GPU(s) unused: see Trainer(accelerator=, devices=)"
    if hardware["accelerator"] != "cpu":
        return None
    if torch.backends.mps.is_available():
        return "The Apple GPU is unused: see Trainer(accelerator=)"
    installed = list_installed_gpus()
    return f"The {installed[0].name} is unused: {explain_missing_cuda()}" if installed else None
