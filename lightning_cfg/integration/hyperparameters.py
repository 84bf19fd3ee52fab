"""Send this package's values to the loggers together with Lightning's hyperparameters."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_cfg.errors import emit_warning


def log_hyperparameters(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """Log ``values`` to every logger of ``trainer``. A logger that rejects them causes a warning."""
    for logger in trainer.loggers if values else ():
        try:
            # TensorBoard shows only the first hyperparameters of a run, so the model's are included.
            logger.log_hyperparams({**values, **get_logged_hyperparameters(trainer)})
        except Exception as error:  # Some loggers reject a value that changed across a resume.
            emit_warning(f"{type(logger).__name__} rejected the parameter counts and the config: {error!r}")


def get_logged_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Return the hyperparameters of the model and the data module, unless saved with ``logger=False``."""
    modules = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    logged = [module.hparams_initial for module in modules if module is not None and module._log_hyperparams]
    return {key: value for hparams in logged for key, value in hparams.items() if key != "_class_path"}
