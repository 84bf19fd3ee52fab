import copy
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError, ParameterError, SelectorError
from tests.params.models import Net, clone_state_dict, fit_model, make_adamw, make_parameter
from tests.support import assert_equal_tensors


class UnregisteredLayerModel(Net):
    """Uses a layer that it keeps in a plain list, from step ``start`` on."""

    def __init__(self, start=0):
        super().__init__()
        self.layers, self.start = [nn.Linear(4, 4)], start

    def forward(self, x):
        return super().forward(self.layers[0](x) if self.global_step >= self.start else x)


def test_audit_unregistered_layer_raises_before_first_update(capsys):
    model = UnregisteredLayerModel()
    with pytest.raises(ParameterError, match=r"layers\.0\.weight.*Make layers an nn\.ModuleList.*allow="):
        fit_model(model, lc.ParamAudit())
    assert_equal_tensors(clone_state_dict(model), clone_state_dict(Net()))
    assert "Unregistered  20: layers.0.weight, layers.0.bias" in capsys.readouterr().out


def test_audit_unregistered_layer_used_later_raises_at_epoch_end():
    model = UnregisteredLayerModel(start=6)
    with pytest.raises(ParameterError, match="not registered"):
        fit_model(model, lc.ParamAudit())
    assert model.global_step == 8


def test_audit_parameter_created_in_forward_raises():
    class LateParameterModel(Net):
        def forward(self, x):
            return super().forward(x) * vars(self).setdefault("scales", {"out": make_parameter()})["out"]

    with pytest.raises(ParameterError, match=r"Make scales an nn\.ParameterDict"):
        fit_model(LateParameterModel(), lc.ParamAudit())


def test_audit_allowed_and_unused_unregistered_parameters_pass():
    model, audit = UnregisteredLayerModel(), lc.ParamAudit(allow="layers")
    model.ema = [copy.deepcopy(model.head)]
    model.ema[0](torch.ones(8)).backward()  # An old gradient, as a teacher trained earlier has.
    fit_model(model, audit)
    assert audit.findings.unregistered == ("layers.0.weight", "layers.0.bias", "ema.0.weight", "ema.0.bias")
    assert pickle.loads(pickle.dumps(audit)).counts.unregistered == 29


def test_audit_invalid_arguments_raise():
    with pytest.raises(SelectorError, match="Did you mean 'layers'"):
        fit_model(UnregisteredLayerModel(), lc.ParamAudit(allow="layer"))
    with pytest.raises(ConfigError, match="max_rows"):
        lc.ParamAudit(max_rows=-1)


def test_audit_untrained_parameters_warn_once():
    model, audit = Net(lambda model: make_adamw(model.backbone)), lc.ParamAudit()
    model.backbone[0].unused = make_parameter()
    with pytest.warns(lc.LightningCfgWarning) as caught:
        fit_model(model, audit)
    assert audit.findings == ((), ("head.weight", "head.bias"), ("backbone.0.unused",))
    messages = [str(warning.message) for warning in caught if warning.category is lc.LightningCfgWarning]
    assert len(messages) == 2
    assert "no optimizer: head.weight" in messages[0]
    assert "no gradient in the first step: backbone.0.unused" in messages[1]
    fit_model(model, lc.ParamAudit(allow=["head", "*.unused"]))


def test_audit_accumulated_and_skipped_batches_report_nothing():
    class SkippingModel(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                return self.backbone(batch[0]).sum()
            return self.head(torch.ones(8)).sum() if batch_idx == 3 else None

    audit = lc.ParamAudit()
    fit_model(SkippingModel(), audit, accumulate_grad_batches=2)
    assert audit.findings == ((), (), ())


def test_audit_alternating_optimizers_are_checked_separately():
    class AlternatingModel(Net):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[batch_idx == 2]
            with self.toggled_optimizer(optimizer):
                super().training_step(batch, batch_idx).backward()
                optimizer.step()
                optimizer.zero_grad()

    model, audit = (
        AlternatingModel(lambda model: [make_adamw(model.backbone), make_adamw(model.head)]),
        lc.ParamAudit(),
    )
    model.automatic_optimization = False
    model.head.unused = make_parameter()
    with pytest.warns(lc.LightningCfgWarning, match="no gradient"):
        fit_model(model, audit)
    assert audit.findings == ((), (), ("head.unused",))


def test_audit_fit_keeps_rng_state_and_weights():
    def run_fit(*callbacks):
        model = Net(norm=lambda _: nn.Dropout())
        fit_model(model, *callbacks)
        return clone_state_dict(model), torch.get_rng_state()

    assert_equal_tensors(run_fit(lc.ParamAudit()), run_fit())


@pytest.mark.parametrize("order", [1, -1])
def test_summary_any_callback_order_shows_frozen_counts(order, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    trainer = fit_model(
        Net(), *[lc.ParamAudit(), lc.Freeze("backbone", [{"epoch": 1}])][::order], fast_dev_run=True
    )
    output = capsys.readouterr().out
    assert "137 total · 9 trainable · 128 frozen" in output
    assert ["│", "backbone", "Sequential", "128", "frozen", "│"] in map(str.split, output.splitlines())
    trainer.fit(Net(), trainer.train_dataloader)


def test_summary_wide_terminal_truncates_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = Net()
    model.backbone[1] = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    fit_model(model, lc.ParamAudit(), fast_dev_run=True)
    output = capsys.readouterr().out
    assert "0, 1  LayerNorm" in output
    assert "…" not in output


def test_audit_lazy_layers_are_listed(capsys):
    model, audit = Net(), lc.ParamAudit()
    model.head = nn.LazyLinear(1)
    fit_model(model, audit)
    assert "not counted: head.weight, head.bias" in capsys.readouterr().out
    assert (audit.counts.complete, audit.findings) == (False, ((), (), ()))


class HyperparameterModel(Net):
    def __init__(self, width=8, is_logged=True):
        super().__init__()
        self.save_hyperparameters("width", logger=is_logged)


@pytest.mark.parametrize("is_logged", [True, False])
def test_audit_real_loggers_receive_counts_and_config(is_logged):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    model, loggers = HyperparameterModel(is_logged=is_logged), [CSVLogger("csv"), TensorBoardLogger("board")]
    snapshot = lc.Snapshot({"width": 3, "data": {"rows": 5, "api_key": "abcdef"}})
    fit_model(model, lc.ParamAudit(), snapshot, logger=loggers, max_epochs=1, log_every_n_steps=1)
    for logger in loggers:
        logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
        assert (logged["params/total"], logged["params/frozen"], "width" in logged) == (137, 0, is_logged)
        assert (logged["config/width"], logged["config/data.api_key"]) == (3, "<redacted>")
        assert logged.get("width", 8) == 8
    events = EventAccumulator(loggers[1].log_dir).Reload()
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    table = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (table["params/total"].number_value, "width" in table) == (137, is_logged)
    assert table["config/data.rows"].number_value == 5
    assert dict(model.hparams) == {"width": 8}
