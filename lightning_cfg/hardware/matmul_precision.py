"""Read and set the float32 matmul precision through torch's two APIs.

The global API (``set_float32_matmul_precision``) has one value. The per-backend API has an ``fp32_precision``
for each backend. The global setter writes both, and the global getter raises if the two disagree.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import torch

from lightning_cfg.errors import ConfigError

MatmulPrecision = Literal["auto", "highest", "high", "medium"]

_BACKENDS: Any = torch.backends  # Torch's stubs omit `fp32_precision`.
_MATMUL_BACKENDS = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul)
_UNSET = "none"


@dataclass(frozen=True)
class MatmulSettings:
    """The settings that ``torch.set_float32_matmul_precision`` overwrites."""

    global_precision: str
    backend_precisions: tuple[str, ...]

    @classmethod
    def capture(cls) -> Self:
        """Return the current settings, even if the two APIs disagree."""
        backend_precisions = _get_backend_precisions()
        for backend in _MATMUL_BACKENDS:
            backend.fp32_precision = "ieee"  # The global getter accepts this with any global value.
        settings = cls(torch.get_float32_matmul_precision(), backend_precisions)
        settings.restore()
        return settings

    def restore(self) -> None:
        """Apply these settings to the process."""
        torch.set_float32_matmul_precision(self.global_precision)
        for backend, precision in zip(_MATMUL_BACKENDS, self.backend_precisions, strict=True):
            # A value that was inherited from `torch.backends.fp32_precision` must stay inherited.
            backend.fp32_precision = _UNSET
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def check_matmul_precision(precision: MatmulPrecision | None) -> None:
    """Raise ``ConfigError`` for an invalid value, which torch would ignore with a warning."""
    if precision is not None and precision not in get_args(MatmulPrecision):
        choices = ", ".join(map(repr, get_args(MatmulPrecision)))
        raise ConfigError(
            f"matmul_precision={precision!r} is invalid. Use one of {choices}, or None to keep the setting."
        )


def set_matmul_precision(precision: MatmulPrecision | None) -> None:
    """Set the precision. ``"auto"`` sets ``"high"`` only if nothing is set yet, and None changes nothing."""
    check_matmul_precision(precision)
    if precision == "auto":
        # Every setter of either API, even for "highest", replaces the initial value of a backend.
        precision = "high" if set(_get_backend_precisions()) == {_UNSET} else None
    if precision is not None:
        torch.set_float32_matmul_precision(precision)


def get_matmul_precision(device_type: str) -> str:
    """Return the effective precision on ``device_type``: a value of the global API, or ``"bfx9"``."""
    cuda_precision, cpu_precision = _get_backend_precisions()
    if device_type != "cuda":
        return {"bf16": "medium", "tf32": "high"}.get(cpu_precision, "highest")
    if cuda_precision == "tf32":
        return "medium" if cpu_precision == "bf16" else "high"
    return "bfx9" if cuda_precision == "bfx9" else "highest"


def is_cudnn_tf32_enabled() -> bool:
    """Return whether convolutions use TF32, which is a separate setting."""
    return bool(_BACKENDS.cudnn.conv.fp32_precision == "tf32")


def reconcile_matmul_settings() -> None:
    """Make the global getter succeed. On a recent GPU, Lightning calls it before any callback hook.

    Each backend keeps its precision, with one exception: the getter accepts ``bfx9`` on CUDA only
    together with full precision on the CPU.
    """
    try:
        torch.get_float32_matmul_precision()
    except RuntimeError:
        cuda_precision, cpu_precision = _get_backend_precisions()
        if cuda_precision == "bfx9":
            MatmulSettings("highest", (cuda_precision, "ieee")).restore()
        else:
            global_precision = "medium" if cpu_precision == "bf16" else "high"
            MatmulSettings(global_precision, (cuda_precision, cpu_precision)).restore()


def _get_backend_precisions() -> tuple[str, ...]:
    return tuple(backend.fp32_precision for backend in _MATMUL_BACKENDS)
