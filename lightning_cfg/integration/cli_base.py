"""The base class of ``ConfigCLI``, which overrides and calls private methods of Lightning."""

from typing import override

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.trainer.states import TrainerFn


class BaseCLI(LightningCLI):
    """A ``LightningCLI`` in which a checkpoint's hyperparameters never replace the parsed arguments."""

    @override
    def _parse_ckpt_path(self) -> None:
        pass

    def find_checkpoint(self, ckpt_path: str) -> str | None:
        """Return the file that the Trainer will load in this subcommand for a name such as ``"last"``."""
        path = self.trainer._checkpoint_connector._parse_ckpt_path(
            TrainerFn(self.subcommand), ckpt_path, model_provided=True, model_connected=True
        )
        return str(path) if path else None
