import copy
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError, ParameterError, SelectorError
from tests.params.models import (
    Batches,
    Manual,
    Net,
    Probe,
    clone_state_dict,
    fit_model,
    get_trainable_names,
    make_adamw,
    make_staged_freeze,
)
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

HEAD_NAMES = ["head.weight", "head.bias"]
LAST_LAYER_NAMES = ["backbone.3.weight", "backbone.3.bias", *HEAD_NAMES]
ALL_NAMES = get_trainable_names(Net())


def make_trainable_probe():
    return Probe(lambda _, model: get_trainable_names(model))


def test_freeze_step_and_epoch_stages_start_on_schedule():
    probe = make_trainable_probe()
    fit_model(Net(), make_staged_freeze(), probe)
    assert probe.seen == [HEAD_NAMES] * 3 + [LAST_LAYER_NAMES] * 5 + [ALL_NAMES] * 4


def test_freeze_gradient_accumulation_counts_optimizer_steps():
    probe = make_trainable_probe()
    fit_model(Net(), make_staged_freeze(), probe, accumulate_grad_batches=2, max_epochs=2)
    assert probe.seen == [HEAD_NAMES] * 6 + [LAST_LAYER_NAMES] * 2


def run_reference_loop(make_optimizer, make_scheduler=None):
    """The run of ``make_staged_freeze`` in a plain loop. The scaled layer has an optimizer of its own."""
    model = Net()
    last = list(model.backbone[3].parameters())
    rest = make_optimizer([*model.backbone[:3].parameters(), *model.head.parameters()])
    scaled = make_optimizer(last)
    scheduler = make_scheduler and make_scheduler(rest)
    for step, batch in enumerate(Batches().batches * 3):
        model.backbone.requires_grad_(step >= 8)
        model.backbone[3].requires_grad_(step >= 3)
        model.zero_grad()
        model.training_step(batch, 0).backward()
        scaled.param_groups[0].update(rest.param_groups[0], params=last, lr=rest.param_groups[0]["lr"] * 0.25)
        rest.step()
        scaled.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return clone_state_dict(model)


def make_scheduler_pair(optimizer):
    return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, [lambda step: 1 / (1 + step)]),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 20),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, make_scheduler_pair(o), [5]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(make_scheduler_pair(o)),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=2),
}


def make_optimizer_factory(name):
    def configure(model):
        optimizer = make_adamw(model)
        config = {"scheduler": SCHEDULERS[name](optimizer), "interval": "step", "monitor": "flat"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    return configure


class LoggingModel(Net):
    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0)
        assert len(self.trainer.optimizers[0].param_groups) == 1
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        assert len(optimizer.param_groups) == 1


def test_schedulers_table_covers_every_torch_scheduler():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_freeze_any_scheduler_equals_reference_loop(name):
    model = LoggingModel(make_optimizer_factory(name))
    fit_model(model, make_staged_freeze())
    expected = run_reference_loop(
        lambda params: torch.optim.AdamW(params, lr=0.05, weight_decay=0.1), SCHEDULERS[name]
    )
    assert_equal_tensors(clone_state_dict(model), expected)


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adagrad": lambda params: torch.optim.Adagrad(params, lr=0.05, initial_accumulator_value=0.1),
    "fused": lambda params: torch.optim.AdamW(params, lr=torch.tensor(0.05), fused=True),
    "foreach": lambda params: torch.optim.RMSprop(params, foreach=True),
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_freeze_any_optimizer_equals_reference_loop_without_frozen_state(name):
    def list_stateful_names(trainer, model):
        kept = trainer.optimizers[0].state
        return [name for name, p in model.named_parameters() if p.grad is not None or p in kept]

    model, probe = Net(lambda model: OPTIMIZERS[name](model.parameters())), Probe(list_stateful_names)
    fit_model(model, make_staged_freeze(), probe)
    assert_equal_tensors(clone_state_dict(model), run_reference_loop(OPTIMIZERS[name]))
    assert (probe.seen[2], probe.seen[7]) == (HEAD_NAMES, LAST_LAYER_NAMES)


def test_lr_scale_checkpoint_keeps_original_groups():
    def make_grouped_sgd(model):
        vectors, matrices = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
        return torch.optim.SGD([{"params": vectors, "name": "vectors"}, {"params": matrices, "lr": 0.5}], 0.1)

    class SetsRate(Net):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[1]["lr"] = 0.2
            self.expected = (self.backbone[3].weight - 0.1 * self.backbone[3].weight.grad).detach()

    model = SetsRate(make_grouped_sgd)
    freeze = lc.Freeze("backbone", [{"step": 0, "match": "backbone.3", "lr_scale": 0.5}])
    fit_model(model, freeze, max_steps=1).save_checkpoint("a.ckpt")
    torch.testing.assert_close(model.backbone[3].weight, model.expected)
    fit_model(SetsRate(make_grouped_sgd), max_steps=1).save_checkpoint("b.ckpt")
    ours, stock = (torch.load(name)["optimizer_states"][0]["param_groups"] for name in ("a.ckpt", "b.ckpt"))
    assert ours == stock
    fit_model(SetsRate(make_grouped_sgd), ckpt_path="a.ckpt", max_steps=2)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_freeze_resume_from_any_step_equals_uninterrupted_run(accumulate):
    def run(*callbacks, **options):
        model = LoggingModel(make_optimizer_factory("OneCycleLR"), nn.BatchNorm1d)
        fit_model(model, make_staged_freeze(), *callbacks, accumulate_grad_batches=accumulate, **options)
        return clone_state_dict(model)

    expected = run(
        ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
    )
    saved = list(Path("saved").iterdir())
    assert len(saved) == 12 // accumulate + 3
    for path in saved:
        assert_equal_tensors(run(ckpt_path=path), expected)


def test_freeze_resume_with_already_frozen_model_equals_uninterrupted_run():
    expected, first = Net(norm=nn.BatchNorm1d), Net(norm=nn.BatchNorm1d)
    fit_model(expected, make_staged_freeze())
    fit_model(first, make_staged_freeze(), max_epochs=1).save_checkpoint("a.ckpt")
    rebuilt = pickle.loads(pickle.dumps(first))
    fit_model(rebuilt, make_staged_freeze(), ckpt_path="a.ckpt")
    assert_equal_tensors(clone_state_dict(rebuilt), clone_state_dict(expected))


def test_freeze_fit_attaches_nothing_to_model():
    def get_attributes(model):
        return [(type(m), set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    class Inspector(L.Callback):
        def on_fit_start(self, trainer, model):
            self.flags, self.attributes = get_trainable_names(model), get_attributes(model)

        def on_save_checkpoint(self, trainer, model, checkpoint):
            assert get_attributes(copy.deepcopy(model)) == self.attributes
            pickle.dumps((model, trainer.callbacks[1]))

    stock, first, resumed = Inspector(), Inspector(), Inspector()
    fit_model(Net(norm=nn.BatchNorm1d), stock, max_steps=1)
    fit_model(Net(norm=nn.BatchNorm1d), first, make_staged_freeze(), ModelCheckpoint(".", "a"), max_epochs=1)
    fit_model(Net(norm=nn.BatchNorm1d), resumed, make_staged_freeze(), ckpt_path="a.ckpt")
    assert (first.flags, resumed.flags) == (HEAD_NAMES, LAST_LAYER_NAMES)
    assert first.attributes == stock.attributes


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_validation_end"])
def test_freeze_model_calls_train_keeps_statistics(hook):
    model = type("TrainCaller", (Net,), {hook: lambda self, *_: self.train()})(norm=nn.BatchNorm1d)
    probe = Probe(lambda _, model: (int(model.backbone[1].num_batches_tracked), model.backbone[1].training))
    make_trainer(make_staged_freeze(), probe, max_epochs=3, num_sanity_val_steps=1).fit(
        model, Batches(), make_loader()
    )
    assert probe.seen == [(0, hook == "on_train_batch_start")] * 8 + [(n, True) for n in range(1, 5)]


@pytest.mark.parametrize(("order", "use_function"), [(1, False), (-1, False), (1, True)])
def test_freeze_weight_averaging_keeps_frozen_statistics(order, use_function):
    model = Net(norm=lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.BatchNorm1d(width)))
    model(torch.randn(8, 4))
    frozen, other = model.backbone[1]
    before = clone_state_dict(frozen)
    if use_function:
        lc.freeze(frozen)
    freeze = lc.Freeze("backbone.0" if use_function else "backbone.1.0")
    fit_model(model, *[freeze, StochasticWeightAveraging(0.01, swa_epoch_start=1)][::order])
    assert_equal_tensors(clone_state_dict(frozen), before)
    assert other.num_batches_tracked == 4


def test_freeze_without_freeze_stats_updates_statistics():
    model = Net(norm=nn.BatchNorm1d)
    fit_model(model, lc.Freeze("backbone", freeze_stats=False), max_epochs=1)
    assert (model.backbone[1].num_batches_tracked, get_trainable_names(model)) == (4, HEAD_NAMES)


@pytest.mark.parametrize("hook", ["setup", "configure_optimizers"])
@pytest.mark.parametrize(
    ("stage", "unfreezes"),
    [({}, False), ({"force": True}, True), ({"match": ["backbone", "backbone.0"]}, True)],
)
def test_stage_model_frozen_parameters_unfreeze_only_on_request(hook, stage, unfreezes):
    def freeze_first_layer(self, **options):
        self.backbone[0].requires_grad_(False)
        return torch.optim.SGD(self.parameters(), lr=0.1)

    model = type("SelfFreezing", (Net,), {hook: freeze_first_layer})()
    fit_model(model, lc.Freeze("backbone", [{"epoch": 1, **stage}]))
    assert get_trainable_names(model) == (ALL_NAMES if unfreezes else ALL_NAMES[2:])
    assert torch.equal(model.backbone[0].weight, Net().backbone[0].weight) != unfreezes


def test_stage_without_match_unfreezes_only_own_parameters():
    model = Net(norm=nn.BatchNorm1d)
    model.backbone[:2].requires_grad_(False)
    fit_model(model, lc.Freeze(["backbone.0", "backbone.3"], [{"epoch": 1}]))
    assert get_trainable_names(model) == LAST_LAYER_NAMES
    with pytest.raises(ConfigError, match="force: true"):
        fit_model(model, lc.Freeze("backbone[:2]", [{"epoch": 1}]))


def test_freeze_compiled_model_follows_schedule():
    plain, inner, whole = Net(), Net(), Net()
    inner.backbone = torch.compile(inner.backbone, backend="aot_eager")
    for model in (plain, inner, torch.compile(whole, backend="eager")):
        fit_model(model, make_staged_freeze(), lc.ParamAudit())
    torch.testing.assert_close(list(inner.parameters()), list(plain.parameters()))
    torch.testing.assert_close(list(whole.parameters()), list(plain.parameters()))


def test_freeze_layers_from_configure_model_follow_schedule():
    class LateLayersModel(Net):
        def __init__(self):
            super().__init__()
            del self.backbone

        def configure_model(self):
            self.backbone = Net().backbone

    late, early = LateLayersModel(), Net()
    fit_model(late, make_staged_freeze())
    fit_model(early, make_staged_freeze())
    assert_equal_tensors(clone_state_dict(late), clone_state_dict(early))


@pytest.mark.parametrize("is_unregistered", [False, True])
def test_freeze_layer_replaced_during_setup_is_frozen(is_unregistered):
    def replace_layer(model):
        (model.extra if is_unregistered else model.backbone)[0] = nn.Linear(4, 8)
        return make_adamw(model)

    model = Net(replace_layer)
    model.extra = [nn.Linear(4, 8)] if is_unregistered else nn.PReLU()
    fit_model(model, lc.Freeze(["backbone", "extra"]), max_steps=1)
    assert lc.count_params(model).trainable == 9


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 7, 8, 11])
def test_stage_any_step_starts_exactly(step):
    probe = make_trainable_probe()
    fit_model(Net(), lc.Freeze("backbone", [{"step": step}]), probe)
    assert probe.seen == [HEAD_NAMES] * step + [ALL_NAMES] * (12 - step)


def test_lr_scale_overlapping_stages_uses_last():
    def measure_learning_rates(trainer, model):
        now = [model.backbone[i].bias.detach().clone() for i in (0, 3)]
        rates = [
            ((old - new) / model.backbone[i].bias.grad)[0]
            for i, old, new in zip((0, 3), last, now, strict=True)
        ]
        last[:] = now
        return [round(float(rate), 3) for rate in rates]

    model, probe = (
        Net(lambda model: torch.optim.SGD(model.parameters(), lr=0.1)),
        Probe(measure_learning_rates),
    )
    last = [model.backbone[i].bias.detach().clone() for i in (0, 3)]
    stages = [{"step": 2, "match": "backbone.3", "lr_scale": 1}, {"step": 0, "lr_scale": 0.1}, {"step": 1}]
    fit_model(model, lc.Freeze("backbone", stages), probe, max_steps=3)
    assert probe.seen == [[0.01, 0.01], [0.01, 0.01], [0.01, 0.1]]


def test_freeze_manual_optimization_counts_all_optimizer_steps():
    manual, automatic = Manual(), Net()
    fit_model(
        manual, lc.Freeze("backbone", [{"step": 6, "match": "backbone[-1]", "lr_scale": 0.25}, {"epoch": 2}])
    )
    fit_model(automatic, make_staged_freeze())
    assert_equal_tensors(clone_state_dict(manual), clone_state_dict(automatic))


def make_scaler_options():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))}


@pytest.mark.parametrize("precision", [lambda: {"precision": "bf16-mixed"}, make_scaler_options])
def test_freeze_mixed_precision_equals_reference_run(precision):
    class HalfRate(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.backbone.requires_grad_(trainer.current_epoch >= 1)
            trainer.optimizers[0].param_groups[0]["lr"] = 0.025

    def make_two_group_adamw(model):
        groups = [{"params": part.parameters()} for part in (model.backbone, model.head)]
        return torch.optim.AdamW(groups, lr=0.05, weight_decay=0.1)

    ours, expected = Net(), Net(make_two_group_adamw)
    fit_model(ours, lc.Freeze("backbone", [{"epoch": 1, "lr_scale": 0.5}]), **precision())
    fit_model(expected, HalfRate(), **precision())
    assert_equal_tensors(clone_state_dict(ours), clone_state_dict(expected))


def test_freeze_gradient_scaler_accepts_fully_frozen_optimizer():
    class Alternating(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(Net.training_step(self, batch, batch_idx))
            self.optimizers()[batch_idx % 2].step()

    model = Alternating()
    fit_model(model, lc.Freeze("backbone", [{"epoch": 1}]), **make_scaler_options())
    assert not torch.equal(model.backbone[0].weight, Net().backbone[0].weight)


def test_freeze_later_fit_continues_schedule():
    model, probe = Net(norm=nn.BatchNorm1d), make_trainable_probe()
    fit_model(model, make_staged_freeze(), fast_dev_run=True)
    assert get_trainable_names(model) == HEAD_NAMES
    trainer = fit_model(model, make_staged_freeze(), probe, max_epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, Batches())
    assert probe.seen == [HEAD_NAMES] * 3 + [LAST_LAYER_NAMES] * 5 + [ALL_NAMES] * 4
    assert model.backbone[1].num_batches_tracked == 4
    assert not {"setup", "setup_optimizers"} & set(vars(trainer.strategy))
    fit_model(model, make_staged_freeze(), max_steps=1)
    lc.unfreeze(model)
    assert get_trainable_names(model) == ALL_NAMES


def test_freeze_after_lr_find_restarts_schedule():
    model, probe = Net(), make_trainable_probe()
    trainer = make_trainer(make_staged_freeze(), probe, max_epochs=3, enable_checkpointing=False)
    Tuner(trainer).lr_find(
        model, make_loader(), num_training=20, early_stop_threshold=None, update_attr=False
    )
    assert_equal_tensors(clone_state_dict(model), clone_state_dict(Net()))
    trainer.fit(model, make_loader())
    assert probe.seen[:4] == [HEAD_NAMES] * 3 + [LAST_LAYER_NAMES]
    assert probe.seen[-1] == ALL_NAMES


def test_freeze_evaluation_freezes_nothing():
    class Evaluated(Net):
        test_step = predict_step = lambda self, batch, batch_idx: None

    fit_model(Net(), make_staged_freeze()).save_checkpoint("a.ckpt")
    model, evaluator = Evaluated(), make_trainer(make_staged_freeze(), lc.ParamAudit())
    for run in (evaluator.validate, evaluator.test, evaluator.predict):
        run(model, make_loader(), ckpt_path="a.ckpt")
    assert get_trainable_names(model) == ALL_NAMES


class UnfreezingModel(Net):
    def on_train_start(self):
        self.requires_grad_(True)


@pytest.mark.parametrize(
    ("model", "callbacks", "error", "message"),
    [
        (Net(), [lc.Freeze("backbone", [{"epoch": 9, "match": "bakbone"}])], SelectorError, "Did you mean"),
        (Net(), [lc.Freeze("backbone", [{"epoch": 1, "match": "head"}])], ConfigError, "has no effect"),
        (
            Net(),
            [lc.Freeze("head"), type("Other", (lc.Freeze,), {})("backbone.0")],
            ConfigError,
            "more than one",
        ),
        (Net(), [lc.Freeze("*")], ParameterError, "nothing to train"),
        (
            Net(lambda model: make_adamw(model.head)),
            [make_staged_freeze()],
            ParameterError,
            "in no optimizer",
        ),
        (
            Net(lambda model: torch.optim.LBFGS(model.parameters())),
            [make_staged_freeze()],
            ParameterError,
            "LBFGS",
        ),
        (UnfreezingModel(), [make_staged_freeze()], ParameterError, "other code has made them trainable"),
    ],
)
def test_freeze_invalid_setup_raises_before_first_step(model, callbacks, error, message):
    with pytest.raises(error, match=message):
        fit_model(model, *callbacks)
    assert_equal_tensors(clone_state_dict(model), clone_state_dict(Net()))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"mach": "a"}, "unknown key 'mach'. Did you mean 'match'"),
        ({"unfreeze": []}, "has no match"),
        ({"match": "a", "freeze_stats": "no"}, "true or false"),
        ({"match": "a", "unfreeze": {"epoch": 1}}, "list of stages"),
        ({"match": "a", "unfreeze": [2]}, "must be a mapping"),
        ({"match": "a", "unfreeze": [{"epochs": 1}]}, r"unfreeze\[0\].*Did you mean 'epoch'"),
        ({"match": "a", "unfreeze": [{"epoch": 1, "step": 1}]}, "got both"),
        ({"match": "a", "unfreeze": [{"match": "a"}]}, "got neither"),
        *[
            ({"match": "a", "unfreeze": [{"step": value}]}, "step must be a non-negative integer")
            for value in (-1, 1.5, True, "2")
        ],
        *[
            (
                {"match": "a", "unfreeze": [{"step": 1, "lr_scale": value}]},
                "lr_scale must be a positive number",
            )
            for value in (0, -1, float("nan"), float("inf"), "0.1", True)
        ],
        (True, "type bool"),
    ],
)
def test_from_config_invalid_section_raises(section, message):
    with pytest.raises((ConfigError, SelectorError), match=message):
        lc.Freeze.from_config(section)


def test_from_config_valid_section_appears_in_summary(capsys):
    assert lc.Freeze.from_config("a").match == lc.Freeze.from_config(["a"]).match == ["a"]
    model = Net(norm=nn.BatchNorm1d)
    model.backbone[0].requires_grad_(False)
    section = {"match": "backbone", "unfreeze": [{"epoch": 2, "lr_scale": 0.1}]}
    fit_model(model, lc.Freeze.from_config(section), max_steps=1)
    output = capsys.readouterr().out
    assert "backbone · statistics of 1 norm layer" in output
    assert "epoch 2: backbone · lr x 0.1 · except 2 that the model froze" in output


@pytest.mark.parametrize("match", ["backbone", '["backbone", "not backbone.0.bias"]'])
def test_freeze_class_path_in_lightning_cli_is_applied(match, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    Path("run.yaml").write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 2
  logger: false
  callbacks:
    - class_path: lightning_cfg.ParamAudit
      init_args: {{allow: head, max_rows: 4}}
    - class_path: lightning_cfg.Freeze
      init_args:
        match: {match}
        unfreeze: [{{epoch: 1, match: "backbone[0].weight", lr_scale: 1e-1}}]
""")
    cli = LightningCLI(Regressor, args=["--config", "run.yaml"], run=False, seed_everything_default=0)
    cli.trainer.fit(cli.model, make_loader())
    assert cli.model.backbone[0].weight.requires_grad
    assert cli.model.backbone[0].bias.requires_grad == (match != "backbone")
