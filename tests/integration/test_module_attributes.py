"""LightningModule still has the private attributes that the serializer names."""

import lightning as L

from lightning_cfg.integration import module_attributes
from lightning_cfg.reflection.stored_names import get_qualified_name


class Configured(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


def test_trainer_attributes_new_module_has_each():
    assert get_qualified_name(L.LightningModule) in module_attributes.LIGHTNING_MODULE_NAMES
    assert set(module_attributes.TRAINER_ATTRIBUTES) <= vars(L.LightningModule()).keys()


def test_hparams_attributes_saved_config_sets_each():
    state = vars(Configured({"lr": 0.1}))
    assert state[module_attributes.HPARAMS_ATTRIBUTE] == {"lr": 0.1}
    assert state[module_attributes.INITIAL_HPARAMS_ATTRIBUTE] == {"lr": 0.1}
    assert state[module_attributes.HPARAMS_NAME_ATTRIBUTE] == "config"
