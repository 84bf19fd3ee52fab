"""Settings that a checkpoint would override stop the run, and apply once they are accepted."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.optim import lr_scheduler as lrs

from lightning_cfg import read_snapshot
from lightning_cfg.errors import ResumeError
from tests.resume.optimizers import STEP_SCHEDULER, make_adamw_factory
from tests.resume.support import (
    LAST_CHECKPOINT,
    GroupRecorder,
    StochasticModel,
    get_recorded_changes,
    get_refusal_message,
    get_weights,
    parse_suggested_accept,
    resume_fit,
    run_fit,
    seed_generators,
)


def warm_up(step, steps=6):
    return min(1, (step + 1) / steps)


def make_sequential_scheduler(optimizer, length=20):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=2), lrs.CosineAnnealingLR(optimizer, length, 1e-4)]
    return lrs.SequentialLR(optimizer, parts, [2])


def make_chained_scheduler(optimizer, gamma=0.9):
    return lrs.ChainedScheduler([lrs.ConstantLR(optimizer, 0.5, 6), lrs.ExponentialLR(optimizer, gamma)])


def make_two_group_optimizer(parameters, lr=0.01):
    parameters = list(parameters)
    return AdamW([{"params": parameters[:2], "lr": 0.001}, {"params": parameters[2:]}], lr=lr)


COSINE = partial(lrs.CosineAnnealingLR, T_max=20, eta_min=1e-4)
ONE_CYCLE = partial(lrs.OneCycleLR, max_lr=0.01, total_steps=20)
CYCLIC = partial(lrs.CyclicLR, base_lr=0.001, max_lr=0.01, step_size_up=3)
RESTARTS = partial(lrs.CosineAnnealingWarmRestarts, T_0=3, T_mult=2)
PLATEAU = partial(lrs.ReduceLROnPlateau, patience=0, factor=0.5)


def check_applied(old, new, expected_line):
    """From the resume on, every setting is that of a run which had the new ones from its start."""
    run_fit(StochasticModel(**old))
    message = get_refusal_message(StochasticModel(**new))
    assert expected_line in message
    accepted, again, from_the_start = GroupRecorder(), GroupRecorder(), GroupRecorder()
    resume_fit(StochasticModel(**new), accepted, accept=parse_suggested_accept(message))
    resume_fit(StochasticModel(**new), again, epochs=3)
    run_fit(StochasticModel(**new), from_the_start, epochs=3, directory="other")
    assert accepted.groups | again.groups == {step: from_the_start.groups[step] for step in range(4, 12)}
    assert (
        len(read_snapshot(LAST_CHECKPOINT).section("resume")["history"]) == 2
    )  # The second only adds an epoch.


@pytest.mark.parametrize(
    "scheduler",
    [
        None,
        STEP_SCHEDULER,
        COSINE,
        RESTARTS,
        make_sequential_scheduler,
        make_chained_scheduler,
        partial(lrs.LambdaLR, lr_lambda=warm_up),
    ],
)
def test_accept_new_learning_rate_applies(scheduler):
    old = {"scheduler": scheduler}
    check_applied(old, {**old, "optimizer": make_adamw_factory(0.003)}, "optimizer.lr: 0.01 -> 0.003")


@pytest.mark.parametrize(
    ("old", "new", "expected_line"),
    [
        (STEP_SCHEDULER, partial(STEP_SCHEDULER, gamma=0.1), "scheduler.gamma: 0.5 -> 0.1"),
        (COSINE, partial(COSINE, T_max=40), "scheduler.T_max: 20 -> 40"),
        (ONE_CYCLE, partial(ONE_CYCLE, max_lr=0.1), "optimizer.max_lr: 0.01 -> 0.1"),
        (ONE_CYCLE, partial(ONE_CYCLE, total_steps=40), "scheduler.total_steps: 20 -> 40"),
        (CYCLIC, partial(CYCLIC, max_lr=0.1), "scheduler.max_lrs: 0.01 -> 0.1"),
        (
            make_sequential_scheduler,
            partial(make_sequential_scheduler, length=9),
            "scheduler.1.T_max: 20 -> 9",
        ),
        (make_chained_scheduler, partial(make_chained_scheduler, gamma=0.5), "scheduler.1.gamma: 0.9 -> 0.5"),
        (partial(lrs.MultiStepLR, milestones=[2]), partial(lrs.MultiStepLR, milestones=[6]), "[2] -> [6]"),
        (STEP_SCHEDULER, COSINE, "scheduler: StepLR -> CosineAnnealingLR"),
        (None, COSINE, "scheduler: (absent) -> CosineAnnealingLR"),
        (ONE_CYCLE, None, "scheduler: OneCycleLR -> (absent)"),
    ],
)
def test_accept_new_schedule_applies(old, new, expected_line):
    check_applied({"scheduler": old}, {"scheduler": new}, expected_line)


@pytest.mark.parametrize(
    ("old", "new", "expected_line"),
    [
        (make_adamw_factory(), make_adamw_factory(weight_decay=0.2), "optimizer.weight_decay: 0.01 -> 0.2"),
        (
            make_adamw_factory(),
            make_adamw_factory(betas=(0.8, 0.9)),
            "optimizer.betas: [0.9, 0.999] -> [0.8, 0.9]",
        ),
        (make_adamw_factory(), make_adamw_factory(amsgrad=True), "optimizer.amsgrad: false -> true"),
        (RMSprop, partial(RMSprop, momentum=0.5, centered=True), "optimizer.momentum: 0 -> 0.5"),
        (SGD, partial(SGD, momentum=0.9), "optimizer.momentum: 0 -> 0.9"),
        (make_adamw_factory(), SGD, "optimizer: AdamW -> SGD"),
        (Adam, Adagrad, "optimizer: Adam -> Adagrad"),
        (
            make_two_group_optimizer,
            partial(make_two_group_optimizer, lr=0.1),
            "optimizer.lr: [0.001, 0.01] -> [0.001, 0.1]",
        ),
        (make_adamw_factory(), make_two_group_optimizer, "optimizer.params: 4 tensors -> 2 + 2 tensors"),
    ],
)
def test_accept_new_optimizer_setting_applies(old, new, expected_line):
    check_applied(
        {"optimizer": old, "scheduler": STEP_SCHEDULER},
        {"optimizer": new, "scheduler": STEP_SCHEDULER},
        expected_line,
    )


def test_accept_added_epoch_scheduler_applies():
    decay = partial(lrs.ExponentialLR, gamma=0.5)
    check_applied({}, {"scheduler": decay, "interval": "epoch"}, "ExponentialLR")


def test_accept_tensor_learning_rate_applies():
    run_fit(StochasticModel(make_adamw_factory(torch.tensor(0.5)), STEP_SCHEDULER))
    trainer = resume_fit(StochasticModel(make_adamw_factory(torch.tensor(0.25)), STEP_SCHEDULER), accept="lr")
    assert trainer.optimizers[0].param_groups[0]["lr"].equal(torch.tensor(0.25 / 16))


def test_accept_plateau_scheduler_keeps_decay(capsys):
    def make_model(lr, **options):
        return StochasticModel(make_adamw_factory(lr), partial(PLATEAU, **options), "epoch")

    run_fit(make_model(0.08), epochs=3)
    rates = GroupRecorder()
    resume_fit(make_model(0.8), rates, accept=["optimizer.lr"], epochs=5)
    assert rates.get_values()[::4] == pytest.approx([0.2, 0.1])
    assert "AdamW continues at lr" in capsys.readouterr().out

    assert "scheduler.patience: 0 -> 5" in get_refusal_message(make_model(0.8, patience=5), epochs=7)
    resume_fit(make_model(0.8, patience=5), rates, accept=["scheduler"], epochs=7)
    assert rates.get_values(start=20) == pytest.approx([0.1] * 8)
    resume_fit(make_model(0.8, patience=5), epochs=8)


def test_accept_learning_rate_keeps_optimizer_state():
    run_fit(StochasticModel())
    trainer = resume_fit(StochasticModel(make_adamw_factory(0.5)), accept=["optimizer.lr"])
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {8}
    assert get_recorded_changes()["optimizer.lr"] == {"old": 0.01, "new": 0.5, "accepted": True}
    assert trainer.callbacks[0].history[0]["step"] == 4


def test_accept_one_change_still_refuses_another():
    run_fit(StochasticModel())
    message = get_refusal_message(StochasticModel(make_adamw_factory(0.5, eps=0.1)), accept=["optimizer.lr"])
    assert "optimizer.lr:" not in message
    assert parse_suggested_accept(message) == ["optimizer.lr", "optimizer.eps"]


def test_accept_schedule_shorter_than_run_raises():
    run_fit(StochasticModel(scheduler=ONE_CYCLE))
    with pytest.raises(ResumeError, match="OneCycleLR cannot reach the checkpoint"):
        resume_fit(
            StochasticModel(scheduler=partial(ONE_CYCLE, total_steps=3, pct_start=0.5)), accept=["scheduler"]
        )


def test_resume_changed_kernel_applies():
    run_fit(StochasticModel())
    assert resume_fit(StochasticModel(make_adamw_factory(fused=True))).optimizers[0].param_groups[0]["fused"]
    assert not get_recorded_changes()["optimizer.fused"]["accepted"]


def test_resume_changed_lr_lambda_is_listed():
    def make_model(steps):
        return StochasticModel(scheduler=partial(lrs.LambdaLR, lr_lambda=partial(warm_up, steps=steps)))

    run_fit(make_model(6))
    resume_fit(make_model(100))
    assert get_recorded_changes()["scheduler.lr_lambda.steps"] == {"old": 6, "new": 100, "accepted": False}


def test_resume_reordered_parameters_keep_their_state():
    seed_generators(0)
    uninterrupted = get_weights(run_fit(StochasticModel(), epochs=2, directory="uninterrupted"))
    seed_generators(0)
    run_fit(StochasticModel())
    assert (
        get_weights(resume_fit(StochasticModel(lambda parameters: AdamW(list(parameters)[::-1], lr=0.01))))
        == uninterrupted
    )


def test_accept_second_optimizer_rate_applies():
    class Manual(StochasticModel):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            second = self.make_optimizer(self.head.parameters())
            return [SGD(self.backbone.parameters(), lr=0.1), second], [STEP_SCHEDULER(second)]

    run_fit(Manual())
    assert "optimizer.1.lr: 0.01 -> 0.16" in get_refusal_message(Manual(make_adamw_factory(0.16)))
    trainer = resume_fit(Manual(make_adamw_factory(0.16)), accept=["lr"])
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers] == [0.1, 0.01]
