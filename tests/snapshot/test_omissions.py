"""What a checkpoint stores and omits of the values that a model accumulates during training."""

import copy
import types
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError
from tests.snapshot.support import X, fit_with_snapshot
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Loaded .* without")


class Prototypes(Regressor):
    """Learns a center during training. Each subclass reads it in another way."""

    def __init__(self):
        super().__init__()
        self.centers = {}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.centers["mean"] = batch[0].mean(0)


class ReadInForward(Prototypes):
    def forward(self, x):
        return super().forward(x - self.centers.get("mean", 0))


class ReadInPrivateHelper(Prototypes):
    def forward(self, x):
        return super().forward(self._subtract_center(x))

    def _subtract_center(self, x):
        return x - self.centers["mean"] if self.centers else x


def subtract_center(model, x):
    return x - sum(model.centers.values())


class ReadInGlobalFunction(Prototypes):
    def forward(self, x):
        return super().forward(subtract_center(self, x))


class ReadInPublicMethod(Prototypes):
    def classify(self, x):
        return x - self.centers["mean"]


class ReadInTestStep(Prototypes):
    def test_step(self, batch, batch_idx):
        self.log("center_count", len(self.centers))


class ReadByComputedName(Prototypes):
    def __init__(self):
        super().__init__()
        self.train_bank = self.centers

    def forward(self, x, stage="train"):
        return super().forward(x - getattr(self, f"{stage}_bank").get("mean", 0))


class ReadInClosure(Prototypes):
    def __init__(self):
        super().__init__()
        table = self.centers
        self.subtract = lambda x: x - table.get("mean", 0)

    def forward(self, x):
        return super().forward(self.subtract(x))


class ReadInSaveHook(Prototypes):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["centers"] = self.centers


@pytest.mark.parametrize("model_class", Prototypes.__subclasses__())
def test_load_container_that_inference_reads_is_stored(model_class):
    model = model_class()
    fit_with_snapshot(model)
    loaded = lc.load("run")
    assert_equal_tensors(loaded.centers["mean"], model.centers["mean"])
    assert_equal_tensors(loaded(X), model(X))


class Outputs(Regressor):
    def __init__(self):
        super().__init__()
        self.outputs, self.by_stage, self.examples, self.class_means = [], {}, [], {}
        self.previous_batch = torch.zeros(4, 4)
        self.metric = torchmetrics.CatMetric()

    def shared_step(self, batch, stage):
        prediction = self(batch[0]).detach()
        self.outputs.append(prediction)
        self.by_stage.setdefault(stage, []).append(prediction)
        if len(self.examples) < 2:
            self.examples += ["a patient's record"]
        self.metric.update(batch[1])
        self.last_batch, self.previous_batch, self.last_inputs = batch, batch[0][:2], batch[0].clone()
        self.last_record = types.SimpleNamespace(inputs=batch[0])

    def training_step(self, batch, batch_idx):
        self.shared_step(batch, "train")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.shared_step(batch, "validation")

    def on_validation_epoch_end(self):
        self.class_means["all"] = self._compute_mean()

    def _compute_mean(self):
        return torch.cat(self.outputs).mean()


def test_checkpoint_step_outputs_and_batches_are_omitted():
    model = Outputs()
    fit_with_snapshot(model)
    assert b"patient" not in Path("run/last.ckpt").read_bytes()
    assert torch.load("run/last.ckpt")["lightning_cfg"]["data"].keys() == {"class_means.all"}
    loaded = lc.load("run")
    assert (loaded.outputs, loaded.by_stage, loaded.examples, loaded.metric.value) == ([], {}, [], [])
    assert {"last_batch", "last_inputs", "last_record", "previous_batch"}.isdisjoint(vars(loaded))
    assert_equal_tensors(loaded.class_means, model.class_means)
    make_trainer().fit(loaded, make_loader())
    assert len(loaded.outputs) == 4


class NearestNeighbor(Regressor):
    def __init__(self):
        super().__init__()
        self.memory = None

    def training_step(self, batch, batch_idx):
        self.memory = batch[0]
        return super().training_step(batch, batch_idx)

    def forward(self, x):
        return super().forward(x if self.memory is None else torch.cdist(x, self.memory))


def test_load_cached_batch_that_inference_reads_raises_on_use(capsys):
    model = NearestNeighbor()
    with pytest.warns(lc.LightningCfgWarning, match=r"reads memory \(a cached batch\)"):
        fit_with_snapshot(model)
    assert "updated at step 1" in capsys.readouterr().out
    loaded = copy.deepcopy(lc.load("run"))
    with pytest.raises(GraphError, match="reads memory, which was a cached batch"):
        loaded(X)
    loaded.memory = model.memory
    assert_equal_tensors(loaded(X), model(X))


class ReadsDataset(Regressor):
    def __init__(self):
        super().__init__()
        self.dataset = make_loader().dataset

    def forward(self, x):
        return super().forward(x) / len(self.dataset)


def test_summary_dataset_that_inference_reads_is_named_at_fit_start():
    with pytest.warns(lc.LightningCfgWarning, match=r"reads dataset \(a dataset\)"):
        trainer = fit_with_snapshot(ReadsDataset(), max_epochs=0)
    trainer.save_checkpoint("model.ckpt")
    with pytest.raises(GraphError, match="reads dataset, which was a dataset"):
        lc.load("model.ckpt")(X)


def test_load_tensor_that_the_loader_slices_is_stored():
    model, dataloader = Regressor(), make_loader()
    model.inputs, targets = dataloader.dataset.tensors
    fit_with_snapshot(
        model, data=torch.utils.data.DataLoader([(model.inputs[:4], targets[:4])], batch_size=None)
    )
    assert_equal_tensors(lc.load("run").inputs, model.inputs)


def test_load_omitted_callbacks_are_removed_from_their_list():
    model = Regressor()
    model.trainer_arguments = {"callbacks": [L.Callback(), L.Callback()], "pair": ("name", L.Callback())}
    fit_with_snapshot(model)
    assert lc.load("run").trainer_arguments == {"callbacks": [], "pair": ("name", None)}


class Irrep(tuple):
    def __len__(self):
        raise NotImplementedError


def test_load_container_subclass_with_failing_override_is_stored():
    model = Regressor()
    model.irreps = [Irrep((0, 1))]
    fit_with_snapshot(model)
    assert lc.load("run", trusted=[Irrep]).irreps == [(0, 1)]


class Normalizer:
    def __init__(self, statistics):
        self.statistics = statistics

    def normalize(self, x):
        return x * self.statistics["scale"][0]


class Normalized(Regressor):
    def forward(self, x):
        return super().forward(self.normalizer.normalize(x))


def test_load_fitted_frame_is_stored_without_training_frame():
    import pandas

    model = Normalized()
    model.normalizer = Normalizer(pandas.DataFrame({"scale": [0.5, 2.0], "name": ["a", "b"]}))
    model.normalizer.statistics["group"] = pandas.Categorical(["u", "v"])
    model.normalizer.statistics["date"] = pandas.to_datetime(["2020-01-01", "2021-01-01"], utc=True)
    model.frame = pandas.DataFrame({"text": ["a patient's record"]})
    fit_with_snapshot(model)
    assert b"patient" not in Path("run/last.ckpt").read_bytes()
    loaded = lc.load("run", trusted=lc.read_snapshot("run").section("reload")["trusted"])
    assert loaded.normalizer.statistics.equals(model.normalizer.statistics)
    assert_equal_tensors(loaded(X), model(X))


class SavesItsHead(Regressor):
    def state_dict(self, *args, **kwargs):
        return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "head" in key}


def test_summary_filtered_state_dict_needs_into_at_fit_start(capsys):
    with pytest.warns(lc.LightningCfgWarning, match=r"keeps backbone\.weight, backbone\.bias out"):
        fit_with_snapshot(SavesItsHead(nn.Linear(4, 8)))
    output = capsys.readouterr().out
    assert "only with into=" in output and "updated" not in output
    assert "backbone.weight" in lc.read_snapshot("run").section("reload")["obstacles"][0]
