"""Listed changes, the state after a refusal, and the guard together with Lightning's other features."""

import copy
import json
import pickle

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lightning_cfg import PoolCheckpoint, ResumeGuard, Snapshot, default_callbacks, read_snapshot
from lightning_cfg.checkpoint.compare import group_repeated_blocks
from lightning_cfg.errors import ConfigError, LightningCfgWarning, ResumeError
from lightning_cfg.resume.change_policy import STRUCTURE, ChangeReview
from lightning_cfg.resume.messages import format_refusal
from tests.resume.optimizers import STEP_SCHEDULER, make_adamw_factory
from tests.resume.support import (
    LAST_CHECKPOINT,
    GroupRecorder,
    StochasticModel,
    get_recorded_changes,
    get_refusal_message,
    parse_suggested_accept,
    read_files,
    resume_fit,
    run_fit,
)
from tests.support import Regressor, make_loader, make_trainer


class Data(L.LightningDataModule):
    """Nothing but the loader says what the batch size is."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def train_dataloader(self):
        return make_loader(batch_size=self.rows)


def fit_with_defaults(config, model=None, data=None, epochs=1, extra=()):
    callbacks = default_callbacks({"checkpoint": {"dir": "run", "save_on_exception": True}, **config})
    trainer = make_trainer(*callbacks, *extra, max_epochs=epochs)
    trainer.fit(model or StochasticModel(), data or make_loader(), ckpt_path="last" if epochs > 1 else None)
    return trainer


def test_resume_effective_changes_are_recorded(capsys):
    run_fit(StochasticModel())
    model = StochasticModel(dropout=0.1)
    trainer = resume_fit(
        model, train=make_loader(batch_size=8), precision="64-true", logger=CSVLogger("logs")
    )
    assert (model.backbone[2].p, trainer.global_step) == (0.1, 6)
    changes = {path: (change["old"], change["new"]) for path, change in get_recorded_changes().items()}
    assert changes["model.backbone.2.p"] == (0.3, 0.1)
    assert changes["data.batch_size"] == (4, 8)
    assert changes["trainer.max_epochs"] == (1, 2)
    assert changes["trainer.precision"] == ("32-true", "64-true")
    assert changes["trainer.logger"] == ([], ["CSVLogger"])
    printed = capsys.readouterr().out
    assert "last.ckpt · step 4 · random state restored" in printed
    assert "data.batch_size: 4 -> 8" in printed


def test_resume_unchanged_run_records_nothing():
    run_fit(StochasticModel(), ModelCheckpoint("run", filename="{epoch}", save_top_k=-1), epochs=2)
    run_fit(StochasticModel(), epochs=2, resume="run/epoch=0.ckpt")
    assert get_recorded_changes() == {}


def test_strict_training_changes_are_refused():
    run_fit(StochasticModel())
    options = {
        "train": make_loader(batch_size=8),
        "precision": "64-true",
        "gradient_clip_val": 1.0,
        "strict": True,
    }
    message = get_refusal_message(StochasticModel(dropout=0.1), **options)
    assert set(parse_suggested_accept(message)) == {
        "model.backbone.2.p",
        "data.batch_size",
        "trainer.precision",
        "trainer.gradient_clip_val",
    }
    resume_fit(StochasticModel(dropout=0.1), accept=parse_suggested_accept(message), **options)


def test_strict_requeued_job_is_allowed(monkeypatch):
    def run_job(job, epochs):
        model = StochasticModel()
        model.job_id, model.scratch = job, f"/scratch/{job}"
        config = {"job_id": job, "data": {"root": f"d{job}", "num_workers": job}, "resume": {"strict": True}}
        fit_with_defaults({**config, "wandb": {"group": str(job)}}, model, epochs=epochs)

    run_job(1, 1)
    monkeypatch.setattr(torch, "__version__", "99.0")
    run_job(2, 2)
    assert {
        "config.job_id",
        "config.data.root",
        "model.scratch",
        "versions.torch",
    } <= get_recorded_changes().keys()


def test_strict_user_config_keys_are_refused():
    def make_config(value):
        return {"experiment": {"drop_path": value, "log_scale": value, "backbone": {"name": str(value)}}}

    fit_with_defaults(make_config(0.5))
    with pytest.raises(ResumeError, match=r"config\.experiment\.drop_path: 0\.5 -> 0\.1") as raised:
        fit_with_defaults({**make_config(0.1), "resume": {"strict": True}}, epochs=2)
    assert len(parse_suggested_accept(str(raised.value))) == 3


@pytest.mark.parametrize("make_callback", [Snapshot, lambda config: PoolCheckpoint(config, dirpath="run")])
def test_resume_changed_pool_is_refused(make_callback):
    run_fit(StochasticModel(), make_callback({"pretrain_languages": ["de", "fr"]}))
    resume_fit(StochasticModel(), make_callback({"pretrain_languages": ["fr", "de"]}))
    other = {"pretrain_languages": ["de", "it"]}
    assert 'pool: "multi_de-fr" -> "multi_de-it"' in get_refusal_message(
        StochasticModel(), make_callback(other), epochs=3
    )
    resume_fit(StochasticModel(), make_callback(other), accept=["pool"], epochs=3)
    resume_fit(StochasticModel(), make_callback(other), epochs=4)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (lambda: StochasticModel(outputs=2), 4),
        (lambda: StochasticModel(make_adamw_factory(0.5)), 4),
        (StochasticModel, 8),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ckpt_path=None")
def test_refusal_any_cause_leaves_directory_unchanged(model, rows):
    config = {"resume": {"strict": True}}
    fit_with_defaults(config, data=Data(4)).save_checkpoint("run/on_exception.ckpt")
    before = read_files()
    with pytest.raises(ResumeError):
        fit_with_defaults(config, model(), Data(rows), epochs=2, extra=[OnExceptionCheckpoint("run")])
    assert read_files() == before
    assert fit_with_defaults(config, data=Data(4), epochs=2).global_step == 8


def test_refusal_same_trainer_resumes_afterwards():
    saving = ModelCheckpoint("run", save_last=True, save_on_exception=True, enable_version_counter=False)
    trainer = run_fit(StochasticModel(), saving)
    before = read_files()
    trainer.fit_loop.max_epochs = 2
    with pytest.raises(ResumeError):
        trainer.fit(StochasticModel(outputs=2), make_loader(), make_loader(4), ckpt_path=LAST_CHECKPOINT)
    assert read_files() == before
    trainer.fit(StochasticModel(), make_loader(), make_loader(4), ckpt_path=LAST_CHECKPOINT)
    assert (read_snapshot(LAST_CHECKPOINT).global_step, saving.save_on_exception) == (8, True)


def test_resume_late_batch_size_change_is_listed(capsys):
    fit_with_defaults({}, data=Data(4))
    fit_with_defaults({}, data=Data(8), epochs=2)
    assert "data.batch_size: 4 -> 8" in capsys.readouterr().out
    assert get_recorded_changes()["data.batch_size"]["new"] == 8


def test_resume_stock_checkpoint_is_unchecked(capsys):
    run_fit(StochasticModel(), guard=False)
    rates = GroupRecorder()
    resume_fit(StochasticModel(make_adamw_factory(0.5)), rates, strict=True)
    assert set(rates.get_values()) == {0.01}
    assert "unchecked" in capsys.readouterr().out


def test_resume_without_guard_opens_guarded_checkpoint():
    run_fit(StochasticModel())
    entry = torch.load(LAST_CHECKPOINT, weights_only=True)["lightning_cfg"]
    assert json.loads(json.dumps(entry)) == entry
    assert run_fit(StochasticModel(), guard=False, resume=LAST_CHECKPOINT, epochs=2).global_step == 8


def test_guard_weights_only_or_evaluation_is_inactive():
    run_fit(StochasticModel()).save_checkpoint("weights.ckpt", weights_only=True)
    assert read_snapshot("weights.ckpt").section("resume") == {}
    assert make_trainer(ResumeGuard(strict=True)).validate(
        StochasticModel(dropout=0), make_loader(), ckpt_path=LAST_CHECKPOINT, verbose=False
    )


def test_guard_after_tuner_records_tuned_lr():
    class Tunable(Regressor):
        batch_size, validation_step = 2, None

        def train_dataloader(self):
            return make_loader(batch_size=self.batch_size)

    model, trainer = Tunable(), make_trainer(ResumeGuard(strict=True), PoolCheckpoint(dirpath="run"))
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    assert Tuner(trainer).lr_find(model, num_training=20, early_stop_threshold=None).results["lr"]
    trainer.fit(model)
    start = read_snapshot(LAST_CHECKPOINT).section("resume")["start"]
    assert start["optimizers"][0]["groups"][0]["lr"] == model.lr


def test_resume_learning_rate_finder_keeps_found_lr():
    def make_finder():
        return LearningRateFinder(num_training_steps=20, early_stop_threshold=None)

    found, rates = run_fit(Regressor(), make_finder()).lightning_module.lr, GroupRecorder()
    resume_fit(Regressor(), make_finder(), rates)
    assert {step: group["lr"] for step, group in rates.groups.items()} == dict.fromkeys(range(4, 8), found)


def test_accept_optimizer_setting_accepts_source_attribute():
    run_fit(Regressor(lr=0.1))
    rates = GroupRecorder()
    resume_fit(Regressor(lr=0.2), rates, strict=True, accept=["optimizer.lr"])
    assert (list(rates.groups), set(rates.get_values())) == ([4, 5, 6, 7], {0.2})
    assert get_recorded_changes()["model.lr"]["accepted"]


def test_resume_weight_averaging_scheduler_continues():
    def make_averaging():
        return StochasticWeightAveraging(0.001, swa_epoch_start=1, device="cpu")

    saving = ModelCheckpoint("run", filename="{epoch}", save_top_k=-1)
    run_fit(StochasticModel(scheduler=STEP_SCHEDULER), make_averaging(), saving, epochs=3)
    assert (
        run_fit(
            StochasticModel(scheduler=STEP_SCHEDULER), make_averaging(), epochs=3, resume="run/epoch=1.ckpt"
        ).global_step
        == 12
    )


def test_record_secrets_or_training_text_are_not_stored(capsys):
    def fit_with_secret(secret, epochs):
        model = StochasticModel()
        model.api_key, model.note = secret, f"signed with {secret}"
        model.seen = ["a sentence from the training data"]
        callbacks = [Snapshot({"wandb": {"api_key": secret}, "tag": secret})]
        run_fit(
            model,
            *callbacks,
            epochs=epochs,
            resume=LAST_CHECKPOINT if epochs > 1 else None,
            guard={"strict": True},
        )

    fit_with_secret("first-s3cret-value", 1)
    fit_with_secret("other-s3cret-value", 2)
    stored = json.dumps(read_snapshot(LAST_CHECKPOINT).section("resume"))
    assert "s3cret" not in stored + capsys.readouterr().out
    assert "a sentence" not in stored


@pytest.mark.parametrize("key", ["start", "drift", "ranks", "parameters", "history"])
def test_resume_malformed_record_raises(key):
    run_fit(StochasticModel())
    checkpoint = torch.load(LAST_CHECKPOINT)
    checkpoint["lightning_cfg"]["resume"][key] = 7
    torch.save(checkpoint, LAST_CHECKPOINT)
    assert "cannot use its record" in get_refusal_message(StochasticModel())


def test_guard_recording_failure_warns_once():
    class Unreadable(torch.optim.lr_scheduler.ConstantLR):
        reads = 0

        def state_dict(self):
            self.reads += 1
            assert self.reads > 1
            return super().state_dict()

    with pytest.warns(LightningCfgWarning, match="could not record") as caught:
        run_fit(StochasticModel(scheduler=Unreadable), epochs=2)
    assert sum(warning.category is LightningCfgWarning for warning in caught) == 1
    assert (
        resume_fit(StochasticModel(scheduler=torch.optim.lr_scheduler.ConstantLR), epochs=3).global_step == 12
    )


def test_guard_after_resume_pickles():
    run_fit(StochasticModel())
    trainer = resume_fit(StochasticModel(), accept="lr")
    assert pickle.loads(pickle.dumps(trainer.callbacks[0])).accept == ["lr"]
    assert copy.deepcopy(trainer.lightning_module).head.weight.equal(trainer.lightning_module.head.weight)


@pytest.mark.parametrize(
    "section", [{"acept": []}, {"accept": True}, {"accept": [""]}, {"accept": ["a b"]}, {"strict": "yes"}]
)
def test_from_config_invalid_section_raises(section):
    with pytest.raises(ConfigError, match=r"acept|accept|'a b'|strict"):
        default_callbacks({"resume": section})


def test_guard_second_instance_raises():
    with pytest.raises(ConfigError, match="more than one ResumeGuard"):
        run_fit(StochasticModel(), ResumeGuard())


@given(st.sets(st.tuples(*[st.sampled_from(["a", "b.c", "0", "1", "2", "x[y", "*"])] * 3), min_size=1))
def test_suggested_accept_any_changes_allows_them(paths):
    changes = group_repeated_blocks(STRUCTURE, [(("model", *path), 1, 2) for path in sorted(paths)])
    accept = parse_suggested_accept(
        format_refusal(ChangeReview.from_changes(changes, [], False).refused, "last.ckpt", [])
    )
    assert len(accept) <= 6
    assert ChangeReview.from_changes(changes, accept, False).refused == []


@pytest.mark.parametrize(
    ("old", "new", "expected_line"),
    [
        ({"language": "de"}, {"language": "fr"}, 'language: "de" -> "fr"'),
        (
            {"pool_names": {"member": "domain"}, "domain": "news"},
            {"pool_names": {"member": "domain"}, "domain": "law"},
            'language: "news" -> "law"',
        ),
        (
            {"pretrain_languages": ["a-b", "c"]},
            {"pretrain_languages": ["a", "b-c"]},
            'pool: ["a-b", "c"] -> ["a", "b-c"]',
        ),
    ],
)
@pytest.mark.parametrize("has_members", [True, False], ids=["format 2", "format 1"])
def test_resume_other_corpus_in_same_directory_is_refused(old, new, expected_line, has_members):
    run_fit(StochasticModel(), Snapshot(old))
    if not has_members:
        checkpoint = torch.load(LAST_CHECKPOINT)
        for key in ("pool_members", "language"):
            del checkpoint["lightning_cfg"]["resume"]["start"][key]
        torch.save(checkpoint, LAST_CHECKPOINT)
    message = get_refusal_message(StochasticModel(), Snapshot(new))
    assert expected_line in message
    assert (
        resume_fit(StochasticModel(), Snapshot(new), accept=parse_suggested_accept(message)).global_step == 8
    )


def test_resume_other_language_of_same_pool_continues():
    pool = {"pretrain_languages": ["de", "fr"]}
    run_fit(StochasticModel(), Snapshot({**pool, "language": "de"}))
    assert resume_fit(StochasticModel(), Snapshot({**pool, "language": "fr"})).global_step == 8


def test_resume_changed_dataset_length_is_listed_or_refused():
    run_fit(StochasticModel())
    assert "data.dataset_length: 16 -> 24" in get_refusal_message(
        StochasticModel(), train=make_loader(24), strict=True
    )
    resume_fit(StochasticModel(), train=make_loader(24))
    assert get_recorded_changes()["data.dataset_length"] == {"old": 16, "new": 24, "accepted": False}
