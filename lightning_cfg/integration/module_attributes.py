"""The private attributes of a LightningModule. It imports nothing, so every layer may import it."""

LIGHTNING_MODULE_NAMES = tuple(
    f"{package}.core.module.LightningModule" for package in ("lightning.pytorch", "pytorch_lightning")
)
#: The attributes that link a module to its Trainer. A rebuilt module has the values of a new module.
TRAINER_ATTRIBUTES = (
    "_compiler_ctx",
    "_current_fx_name",
    "_device",
    "_device_mesh",
    "_fabric",
    "_fabric_optimizers",
    "_metric_attributes",
    "_param_requires_grad_state",
    "_trainer",
)
#: The hyperparameters. `LightningModule.hparams` creates this attribute on first use.
HPARAMS_ATTRIBUTE = "_hparams"
#: The deep copy that `save_hyperparameters` makes.
INITIAL_HPARAMS_ATTRIBUTE = "_hparams_initial"
#: The name of the constructor parameter that was saved as a whole, by `save_hyperparameters(config)`.
HPARAMS_NAME_ATTRIBUTE = "_hparams_name"
