"""The callback that sets the matmul precision in every worker and reports the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, Self, get_args, override

import torch
from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.errors import ConfigError, HardwareError
from lightning_cfg.hardware.gpu_info import explain_missing_cuda
from lightning_cfg.hardware.matmul_precision import (
    MatmulPrecision,
    MatmulSettings,
    check_matmul_precision,
    reconcile_matmul_settings,
    set_matmul_precision,
)
from lightning_cfg.hardware.summary import get_accelerator_type, make_hardware_rows
from lightning_cfg.integration.trainer_context import get_context
from lightning_cfg.utils.validation import check_misspelled_keys

ExpectedAccelerator = Literal["cuda", "mps", "gpu", "tpu", "cpu"]

_SECTION_KEYS = ("matmul_precision", "expect")


class Hardware(RunCallback):
    """Set the float32 matmul precision in every worker, and report the accelerator.

    The previous precision is restored when ``fit``, ``validate``, ``test`` or ``predict`` returns or raises.

    Args:
        matmul_precision: ``"auto"`` sets ``"high"`` (TF32), unless the program has already set a precision.
            ``"highest"``, ``"high"`` and ``"medium"`` are always set. None only passes the parent's setting
            to spawned workers.
        expect: The accelerator that the Trainer must use. ``"gpu"`` means CUDA or MPS.

    Raises:
        ConfigError: If an argument is invalid.
        HardwareError: During setup, if the Trainer does not use the expected accelerator.

    Example:
        >>> trainer = Trainer(callbacks=[Hardware(matmul_precision="medium", expect="cpu")])
    """

    def __init__(
        self, matmul_precision: MatmulPrecision | None = "auto", expect: ExpectedAccelerator | None = None
    ) -> None:
        check_matmul_precision(matmul_precision)
        if expect is not None and expect not in get_args(ExpectedAccelerator):
            choices = ", ".join(get_args(ExpectedAccelerator))
            raise ConfigError(f"Hardware(expect={expect!r}) is invalid. Use one of {choices}, or None.")
        self.matmul_precision = matmul_precision
        self.expect = expect
        self._parent_settings: MatmulSettings | None = None
        if torch.cuda.device_count():
            reconcile_matmul_settings()

    @classmethod
    def from_config(cls, section: Any) -> Self:
        """Create the callback from a config's ``hardware`` section.

        Args:
            section: A mapping with the optional keys ``matmul_precision`` and ``expect``. Other keys, and a
                value that is not a mapping, belong to the program and are ignored.

        Returns:
            The callback.

        Raises:
            ConfigError: If one of the two keys is misspelled or has an invalid value.

        Example:
            >>> Hardware.from_config({"matmul_precision": "highest"}).matmul_precision
            'highest'
        """
        if not isinstance(section, Mapping):
            return cls()
        check_misspelled_keys(section, _SECTION_KEYS, "The hardware section")
        return cls(**{key: section[key] for key in _SECTION_KEYS if key in section})

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker starts with torch's defaults, and no hook runs in its parent.
        parent_settings = MatmulSettings.capture() if get_spawning_popen() else None
        return {**super().__getstate__(), "_parent_settings": parent_settings}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._check_accelerator(get_accelerator_type(trainer))
        saved = get_context(trainer).get_state(_SavedSettings)
        if saved.settings is None:
            saved.settings = MatmulSettings.capture()
            if self._parent_settings:
                self._parent_settings.restore()
        set_matmul_precision(self.matmul_precision)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        get_context(trainer).get_state(_SavedSettings).restore()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        get_context(trainer).get_state(_SavedSettings).restore()

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return make_hardware_rows(trainer)

    def _check_accelerator(self, accelerator: str) -> None:
        if self.expect in (None, accelerator) or (self.expect == "gpu" and accelerator in ("cuda", "mps")):
            return
        is_cuda_missing = self.expect in ("cuda", "gpu") and not torch.cuda.device_count()
        cause = f", because {explain_missing_cuda()}" if is_cuda_missing else ""
        raise HardwareError(
            f"Hardware(expect={self.expect!r}), but the Trainer runs on {accelerator}{cause}. "
            "Change the Trainer's accelerator, or remove expect."
        )


@dataclass
class _SavedSettings:
    """The settings from before the current Trainer call, shared by its ``Hardware`` callbacks."""

    settings: MatmulSettings | None = None

    def restore(self) -> None:
        if self.settings is not None:
            self.settings.restore()
            self.settings = None
