"""Loaders of every kind, a model with every kind of state, and runs that are interrupted at given batches."""

import random
import signal
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

import lightning_cfg as lc
from tests.resume.support import seed_generators
from tests.support import assert_equal_tensors, make_trainer

SAMPLE_COUNT = 14


def make_sample(index, generator=None):
    """Return the index followed by numbers from every global generator, and from ``generator``."""
    own_noise = generator.random() if generator else 0.0
    return torch.tensor([index, torch.rand(1).item(), random.random() + own_noise, np.random.normal()])


class AugmentedDataset(data.Dataset):
    def __init__(self, length=SAMPLE_COUNT):
        self.length = length
        self.generator = np.random.default_rng(1)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return make_sample(index, self.generator)


class ShuffledStream(data.IterableDataset):
    """Has no length, counts its epochs, and fills a shuffle buffer from the global torch generator."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        worker = data.get_worker_info()
        buffer = []
        for index in range(worker.id, SAMPLE_COUNT, worker.num_workers) if worker else range(SAMPLE_COUNT):
            buffer.append(index)
            if len(buffer) > 3:
                yield make_sample(buffer.pop(torch.randint(4, ()).item())) * self.epoch
        yield from map(make_sample, buffer)


class SizedStream(ShuffledStream):
    def __len__(self):
        return SAMPLE_COUNT


class BucketSampler(data.Sampler):
    """Reorders its own list in each epoch, and shuffles each bucket only when it reaches it."""

    def __init__(self):
        self.indices = list(range(SAMPLE_COUNT))

    def __len__(self):
        return SAMPLE_COUNT // 2

    def __iter__(self):
        random.shuffle(self.indices)
        for start in range(0, SAMPLE_COUNT, 6):
            bucket = self.indices[start : start + 6]
            bucket = [bucket[index] for index in torch.randperm(len(bucket))]
            yield from (bucket[index : index + 2] for index in range(0, len(bucket), 2))


def make_stateful_loader(dataset, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(dataset, batch_size=2, **options)


def make_map_loader(length=SAMPLE_COUNT, **options):
    return data.DataLoader(AugmentedDataset(length), **{"batch_size": 2, **options})


def make_combined_loader(mode, **options):
    loaders = [make_map_loader(shuffle=True, **options), make_map_loader(6, shuffle=True, **options)]
    return CombinedLoader(loaders, mode)


LOADERS = {
    "sequential": make_map_loader,
    "shuffled": partial(make_map_loader, shuffle=True),
    "generator": lambda **options: make_map_loader(
        shuffle=True, generator=torch.Generator().manual_seed(3), **options
    ),
    "weighted": lambda **options: make_map_loader(
        sampler=data.WeightedRandomSampler(range(1, SAMPLE_COUNT + 1), SAMPLE_COUNT), **options
    ),
    "distributed": lambda **options: make_map_loader(
        28, sampler=data.DistributedSampler(range(28), num_replicas=2, rank=1), **options
    ),
    "custom": lambda **options: data.DataLoader(AugmentedDataset(), batch_sampler=BucketSampler(), **options),
    "unbatched": lambda **options: make_map_loader(7, batch_size=None, shuffle=True, **options),
    "stream": lambda **options: data.DataLoader(ShuffledStream(), batch_size=2, **options),
    "sized_stream": lambda **options: data.DataLoader(SizedStream(), batch_size=2, **options),
    "cycled": partial(make_combined_loader, "max_size_cycle"),
    "padded": partial(make_combined_loader, "max_size"),
    "cycled_stream": lambda **options: [
        data.DataLoader(ShuffledStream(), batch_size=2, **options),
        make_map_loader(6, shuffle=True, **options),
    ],
    "torchdata": lambda **options: make_stateful_loader(AugmentedDataset(), shuffle=True, **options),
}
WORKERS = {
    "none": {},
    "forked": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}
SCHEDULERS = {
    "none": None,
    "step": (partial(lr_scheduler.StepLR, step_size=2, gamma=0.9), "step"),
    "epoch": (partial(lr_scheduler.ExponentialLR, gamma=0.5), "epoch"),
    "plateau": (partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0, threshold=10), "epoch"),
}


class StatefulModel(L.LightningModule):
    """Its weights depend on every kind of state that ``state_dict`` leaves out."""

    def __init__(self, scheduler="none", **metric_options):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 2))
        self.scheduler_name = scheduler
        self.train_error, self.val_error = (torchmetrics.MeanMetric(**metric_options) for _ in range(2))
        self.generator = torch.Generator().manual_seed(2)
        self.register_buffer("moving_loss", torch.zeros(()), persistent=False)
        self.temperature = 1.0
        self.step_losses = []
        self.events = ""

    def record_event(self, *values):
        """Append to text, since a checkpoint omits a list that may hold batch data."""
        self.events += f"{values}\n"

    def compute_loss(self, batch):
        tensors = [
            item.reshape(-1, 4)
            for item in (batch if isinstance(batch, list) else [batch])
            if item is not None
        ]
        inputs = torch.cat(tensors).float().to(self.dtype) / 10 + torch.rand(1, generator=self.generator)
        return (self.net(inputs) * self.temperature - self.moving_loss).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.step_losses.append(loss.detach())
        self.train_error(loss.detach())
        self.log("train_loss", loss, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("train_error", self.train_error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_error(self.compute_loss(batch))
        self.log("val_error", self.val_error)

    def on_train_epoch_start(self):
        self.temperature *= 0.9
        self.record_event("epoch_start", self.global_step)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.moving_loss.lerp_(outputs["loss"], 0.1)

    def on_validation_end(self):
        self.record_event("validation", self.global_step, self.trainer.callback_metrics["val_error"].item())

    def on_train_epoch_end(self):
        metrics = [self.trainer.callback_metrics[name].item() for name in ("train_loss", "train_error")]
        self.record_event("epoch_end", self.global_step, torch.stack(self.step_losses).sum().item(), *metrics)
        self.step_losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        if SCHEDULERS[self.scheduler_name] is None:
            return optimizer
        make_scheduler, interval = SCHEDULERS[self.scheduler_name]
        config = {"scheduler": make_scheduler(optimizer), "interval": interval, "monitor": "train_loss"}
        return {"optimizer": optimizer, "lr_scheduler": config}


class SimulatedCrash(Exception):
    pass


class Interrupter(L.Callback):
    """Interrupts a fit once the run has trained on ``batch_count`` batches."""

    def __init__(self, kind=None, batch_count=None, rank=0):
        self.kind, self.batch_count, self.rank = kind, batch_count, rank

    def on_train_batch_start(self, trainer, *_):
        if self.kind in ("crash", "exception") and trainer.fit_loop.total_batch_idx == self.batch_count:
            raise SimulatedCrash

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 != self.batch_count:
            return
        if self.kind == "should_stop":
            trainer.should_stop = True
        elif self.kind in ("sigterm", "sigkill") and trainer.global_rank == self.rank:
            signal.raise_signal(signal.Signals[self.kind.upper()])


class SampleRecorder(L.Callback):
    """Collects the dataset index of each sample that is trained on."""

    def __init__(self):
        self.samples = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.samples += batch.reshape(-1, 4)[:, 0].int().tolist()


def get_inexact_reasons(directory):
    """Return the message of each reason that the run's history has, by code."""
    changes = [
        change
        for entry in lc.read_snapshot(directory).section("resume")["history"]
        for change in entry["changes"]
    ]
    return {c["path"].removeprefix("inexact."): c["new"] for c in changes if c["path"].startswith("inexact.")}


def run_training(
    directory,
    interruption=(),
    make_loader=LOADERS["shuffled"],
    make_model=StatefulModel,
    checkpoint=None,
    resume=None,
    make_callbacks=list,
    **options,
):
    """Run the same command as for every other attempt, and return the Trainer."""
    is_first_attempt = not Path(directory, "last.ckpt").exists()
    seed_generators(0)
    model, loader = make_model(), make_loader()
    if not is_first_attempt:
        seed_generators(99)
    config = {
        "checkpoint": {"dir": directory, **(checkpoint or {})},
        "resume": {"strict": True, **(resume or {})},
    }
    callbacks = [*lc.default_callbacks(config), *make_callbacks(), Interrupter(*interruption)]
    trainer = make_trainer(*callbacks, **{"max_epochs": 3, **options})
    try:
        trainer.fit(model, loader, make_map_loader(4), ckpt_path="last")
    except SimulatedCrash:
        pass
    except SystemExit as error:
        assert error.code == 143
        trainer.exit_status = error.code
    return trainer


def summarize_run(trainer):
    """Return what an interrupted and an uninterrupted run must agree on."""
    model = trainer.lightning_module
    optimizer_state = trainer.optimizers[0].state_dict()
    tensors = {"weights": model.state_dict(), "optimizer": optimizer_state["state"]}
    ranking = {
        Path(path).name: score.item() for path, score in trainer.checkpoint_callback.best_k_models.items()
    }
    values = {
        "events": getattr(model, "events", None),
        "groups": optimizer_state["param_groups"],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "counters": [trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx],
        "ranking": ranking,
    }
    return torch.utils._pytree.tree_map_only(torch.Tensor, _get_local_tensor, tensors), values


def _get_local_tensor(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def assert_equal_runs(actual_trainer, expected_trainer, compares_ranking=True):
    (actual_tensors, actual), (expected_tensors, expected) = map(
        summarize_run, (actual_trainer, expected_trainer)
    )
    if not compares_ranking:
        del actual["ranking"], expected["ranking"]
    assert actual == expected, (actual, expected)
    assert_equal_tensors(actual_tensors, expected_tensors)


def check_interrupted_run(interruptions, **settings):
    """Assert that a run with ``interruptions``, each a kind and a batch count, equals one without."""
    kinds = {kind for kind, _ in interruptions}
    if "exception" in kinds:
        settings["checkpoint"] = {**settings.get("checkpoint", {}), "save_on_exception": True}
    expected = run_training("uninterrupted", **settings)
    for kind, count in interruptions:
        limit = {"max_steps": count} if kind == "max_steps" else {}
        run_training("interrupted", (kind, count), **settings, **limit)
    # The checkpoint that ends a stopped fit is a real one, and stays in the ranking.
    assert_equal_runs(
        run_training("interrupted", **settings), expected, not kinds & {"should_stop", "max_steps"}
    )
