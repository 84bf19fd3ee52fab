"""What Snapshot writes and says, with a real Trainer."""

import copy
import pickle
import subprocess
import sys
import threading
import types
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from fiddle.experimental import serialization
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError
from tests.reload.models import WithHyperparameters
from tests.snapshot.support import X, fit_with_snapshot, read_snapshot_bytes
from tests.support import Regressor, make_loader, make_trainer

KEY = "Zx81kQ0aLm27Pq93Rt45Uv"


def test_snapshot_fit_and_resume_write_numbered_directories():
    Path("cfg.yaml").write_text("language: no\nout: ck/${language}\n")
    L.seed_everything(5)
    fit_with_snapshot(Regressor(), cfg="cfg.yaml")
    first = {path.name: path.read_text() for path in Path("run/snapshots/0").iterdir()}
    assert sorted(first) == [
        "environment.yaml",
        "model.fiddle.json",
        "model.yaml",
        "origins.yaml",
        "recipe.fiddle.json",
        "recipe.yaml",
        "resolved.fiddle.json",
        "resolved.yaml",
    ]
    config = {"language": "no", "out": "ck/no", "corpus": "no"}
    record = lc.read_snapshot("run")
    assert record.config == lc.load_yaml("run/snapshots/0/resolved.yaml") == config
    assert serialization.load_json(first["resolved.fiddle.json"]) == config
    assert yaml.safe_load(first["origins.yaml"])["out"] == "cfg.yaml:2, from ck/${language}"
    assert record.environment == yaml.safe_load(first["environment.yaml"])
    assert (record.environment["seed"], record.environment["versions"]["torch"]) == (5, torch.__version__)

    fit_with_snapshot(Regressor(), ckpt_path="run/last.ckpt", max_epochs=2)
    assert {path.name: path.read_text() for path in Path("run/snapshots/0").iterdir()} == first
    assert Path("run/snapshots/1/model.yaml").exists()


def test_environment_git_checkout_records_commit_and_dirty_flag(monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    Path("committed.py").write_text("from tests.support import Regressor\nclass Model(Regressor): pass\n")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    monkeypatch.syspath_prepend(Path.cwd())
    from committed import Model

    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    for dirty in (False, True):
        saved = fit_with_snapshot(Model()).checkpoint_callback.last_model_path
        assert lc.read_snapshot(saved).environment["git"] == {"commit": commit, "dirty": dirty}
        Path("committed.py").write_text("# edited")


def test_snapshot_without_checkpoints_uses_log_directory():
    make_trainer(lc.Snapshot(), fast_dev_run=True).fit(Regressor(), make_loader())
    assert list(Path().iterdir()) == []
    make_trainer(lc.Snapshot(), enable_checkpointing=False, logger=CSVLogger("logs")).fit(
        Regressor(), make_loader()
    )
    assert Path("logs/lightning_logs/version_0/snapshots/0/model.yaml").exists()


def test_snapshot_training_has_no_side_effects():
    def train(*callbacks):
        torch.manual_seed(0)
        model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.Dropout()))
        trainer = make_trainer(*callbacks, max_epochs=2)
        trainer.fit(model, make_loader(shuffle=True))
        return model, torch.rand(1), trainer.checkpoint_callback.best_model_path

    (plain, next_plain, _), (recorded, next_recorded, path) = train(), train(lc.Snapshot())
    assert next_plain == next_recorded
    assert vars(plain).keys() == vars(recorded).keys()
    stock = Regressor.load_from_checkpoint(path, backbone=nn.Sequential(nn.Linear(4, 8)))
    for other_model in (plain, stock, copy.deepcopy(recorded), pickle.loads(pickle.dumps(recorded))):
        assert torch.equal(other_model.eval()(X), recorded.eval()(X))
    assert b"lightning_cfg." not in Path(path).read_bytes().replace(b"lightning_cfg.callbacks.snapshot", b"")


class Growing(Regressor):
    def on_train_epoch_start(self):
        self.head = nn.Sequential(self.head, nn.Tanh())


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoint_changed_model_stores_current_graph(weights_only):
    model = Growing()
    trainer = fit_with_snapshot(model, weights_only=weights_only)
    assert torch.equal(lc.load("run/last.ckpt")(X), model(X))
    model.labels = ["set", "afterwards"]
    trainer.save_checkpoint("later.ckpt", weights_only=weights_only)
    assert lc.load("later.ckpt").labels == ["set", "afterwards"]


def test_checkpoint_during_validation_keeps_training_modes():
    model = Regressor()
    model.backbone[1].eval()
    fit_with_snapshot(model, val_check_interval=2)
    assert [module.training for module in lc.load("run/last.ckpt").modules()] == [
        True,
        True,
        True,
        False,
        True,
    ]


def test_load_averaged_weights_equal_lightning():
    fit_with_snapshot(Regressor(), WeightAveraging())
    assert torch.equal(lc.load("run/last.ckpt")(X), Regressor.load_from_checkpoint("run/last.ckpt")(X))


def test_load_permanent_pruning_equals_model():
    model = Regressor()
    fit_with_snapshot(model, ModelPruning("l1_unstructured", amount=0.5, prune_on_train_epoch_end=True))
    assert torch.equal(lc.load("run/last.ckpt")(X), model(X))


def test_checkpoint_unsavable_tensor_still_loads():
    model = Regressor()
    model.packed = torch.eye(2).to_mkldnn()
    with pytest.warns(lc.LightningCfgWarning, match="packed: torch.Tensor is not stored"):
        fit_with_snapshot(model)
    assert torch.equal(Regressor.load_from_checkpoint("run/last.ckpt")(X), model(X))


class Watching(L.Callback):
    def on_train_start(self, trainer, pl_module):
        pl_module.head.register_forward_hook(self.note)
        pl_module.head.register_forward_pre_hook(lambda module, inputs: self.note())

    def note(self, *arguments):
        self.seen = True


def test_load_callback_hooks_are_omitted():
    model = Regressor()
    fit_with_snapshot(model, Watching())
    with pytest.warns(lc.LightningCfgWarning, match=r"_forward_hooks.*\(a hook of a callback\)"):
        assert torch.equal(lc.load("run/last.ckpt")(X), model(X))


def test_checkpoint_module_hyperparameter_stores_weights_once():
    def train(epochs, **options):
        with pytest.warns(UserWarning, match="instance of `nn.Module`"):
            model = WithHyperparameters(nn.Linear(4, 100_000))
        batches = torch.utils.data.DataLoader([[X]], batch_size=None)
        return fit_with_snapshot(model, data=batches, max_epochs=epochs, **options)

    train(1)
    assert Path("run/last.ckpt").stat().st_size < 2_200_000
    assert train(2, ckpt_path="run/last.ckpt").global_step == 2


def test_summary_opaque_attribute_names_blocker(capsys):
    model = Regressor()
    model.backbone.lock = threading.Lock()
    with pytest.warns(lc.LightningCfgWarning, match=r"backbone\.lock: _thread\.lock is not stored") as caught:
        fit_with_snapshot(model, max_epochs=2)
    assert sum(warning.category is lc.LightningCfgWarning for warning in caught) == 1
    assert "only with into=" in capsys.readouterr().out
    with pytest.raises(GraphError, match=r"(?s)backbone\.lock.*into="):
        lc.load("run/last.ckpt")


def activation(x):
    return x * 2


def test_reload_section_user_function_lists_trusted_entry():
    model = Regressor()
    model.activation = activation
    fit_with_snapshot(model)
    trusted = lc.read_snapshot("run").section("reload")["trusted"]
    assert trusted == ["tests.callbacks.test_snapshot.activation"]
    assert lc.load("run", trusted=trusted).activation is activation


def test_snapshot_write_failure_warns_and_keeps_checkpoint():
    Path("run").mkdir()
    Path("run/snapshots").write_text("in the way")
    model = Regressor()
    with pytest.warns(lc.LightningCfgWarning, match="training goes on"):
        fit_with_snapshot(model)
    assert torch.equal(lc.load("run/last.ckpt")(X), model(X))


class NotesDataset:
    def __init__(self):
        self.notes = ["a patient's record"]

    def __getitem__(self, index):
        return self.notes[index]


class Collecting(Regressor):
    def __init__(self):
        super().__init__()
        self.rows = make_loader()
        self.outputs, self.by_stage, self.adapters = [], {"train": [], "limit": 3}, {}
        self.cache = None
        self.notes, self.helper, self.head.inputs = NotesDataset(), types.SimpleNamespace(kept=[]), []

    def on_fit_start(self):
        self.labels = ["a", "b"]

    def on_train_epoch_start(self):
        self.seen, self.cache, self.thresholds = [], {}, [0.5]
        self.adapters["late"] = nn.Tanh()

    def training_step(self, batch, batch_idx):
        for collection in (
            self.outputs,
            self.by_stage["train"],
            self.seen,
            self.helper.kept,
            self.head.inputs,
        ):
            collection.append({"text": "a patient's record", "x": batch[0]})
        self.cache["last"] = batch[0]
        return super().training_step(batch, batch_idx)


def test_checkpoint_training_data_is_omitted():
    model = Collecting()
    trainer = fit_with_snapshot(model)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, make_loader())
    trainer.save_checkpoint("after.ckpt")
    for path in ("run/last.ckpt", "after.ckpt"):
        assert b"patient" not in Path(path).read_bytes() + read_snapshot_bytes()
        assert torch.load(path)["lightning_cfg"]["data"] == {}
        with pytest.warns(
            lc.LightningCfgWarning, match=r"without rows \(a data loader\), outputs \(a cached batch"
        ):
            loaded = lc.load(path)
        assert (loaded.outputs, loaded.by_stage, loaded.cache) == ([], {"train": [], "limit": 3}, None)
        assert not hasattr(loaded, "rows") and not hasattr(loaded, "seen")
        assert (loaded.labels, loaded.thresholds, list(loaded.adapters)) == (["a", "b"], [0.5], ["late"])
    assert len(model.outputs) == 8


class Calling(Regressor):
    def __init__(self, api_key, eos_token="</s>"):
        super().__init__()
        self.header, self.eos_token, self.api_key = f"Bearer {api_key}", eos_token, api_key
        self.prompt = "long " * 1000 + api_key


def test_snapshot_secrets_are_in_no_file(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2", "--db=pg://me:s3cr3t@host"])
    Path("cfg.yaml").write_text("vendor: ${oc.env:SERVICE_API_KEY}\nnote: it is hunter2\nmax_tokens: 5\n")
    fit_with_snapshot(Calling(KEY), cfg="cfg.yaml")
    written = Path("run/last.ckpt").read_bytes() + read_snapshot_bytes()
    assert not any(secret.encode() in written for secret in (KEY, "hunter2", "s3cr3t"))
    assert lc.read_snapshot("run").config == {
        "vendor": "<redacted>",
        "note": "it is <redacted>",
        "max_tokens": 5,
    }
    assert lc.load_yaml("run/snapshots/0/resolved.yaml")["vendor"] == KEY
    with pytest.warns(lc.LightningCfgWarning, match=r"header \(a secret\), api_key \(a secret\), prompt"):
        assert lc.load("run").eos_token == "</s>"
