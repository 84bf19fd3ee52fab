"""The time to the first batch of a resume deep in an epoch, and the cost of tracking per step."""

import logging
import os
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_cfg as lc
from benchmarks.measure import print_comparison

RESUMED_BATCH = 100_000
BATCH_SIZE = 8
STEP_COUNT = 150


class NoisyRows(Dataset):
    """A sample costs a few microseconds, far less than decoding a file, which favors a replay."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((256,), index % 7.0) + torch.rand(256)


class NoisyStream(IterableDataset):
    def __iter__(self):
        return map(NoisyRows(0).__getitem__, range(STEP_COUNT * BATCH_SIZE))


class Model(L.LightningModule):
    def __init__(self, width=512):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(256, width), nn.Dropout(), nn.Linear(width, width), nn.Linear(width, 1)
        )
        self.step_times = []

    def training_step(self, batch, batch_idx):
        self.step_times.append(time.perf_counter())
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class FastForward(L.Callback):
    """Consumes batches as training would, without the steps."""

    def on_train_batch_end(self, trainer, *_):
        fit_loop = trainer.fit_loop
        for _ in range(RESUMED_BATCH - 1):
            next(fit_loop._data_fetcher)
        fit_loop.epoch_loop.batch_progress.increment_by(RESUMED_BATCH - 1)


def make_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, **quiet, **options}
    return L.Trainer(callbacks=list(callbacks), **options)


def measure_first_batch():
    loader = DataLoader(NoisyRows((RESUMED_BATCH + 10) * BATCH_SIZE), BATCH_SIZE, shuffle=True)
    trainer = make_trainer(lc.ResumeGuard(), FastForward(), max_steps=1)
    trainer.fit(Model(8), loader)
    trainer.save_checkpoint("deep.ckpt")

    start = time.perf_counter()
    make_trainer(lc.ResumeGuard(strict=True), max_steps=2).fit(
        model := Model(8), loader, ckpt_path="deep.ckpt"
    )
    resume_time = model.step_times[-1] - start

    start, batches = time.perf_counter(), iter(loader)
    for _ in range(RESUMED_BATCH + 1):
        next(batches)
    replay_time = time.perf_counter() - start
    print_comparison(
        f"first batch of a resume at batch {RESUMED_BATCH:,}", resume_time, {"replay": replay_time}
    )


def measure_step(name, loader):
    """Compare the median step times of alternating fits with and without the guard."""
    times = {True: [], False: []}
    for is_guarded in (True, False, False, True) * 3:
        make_trainer(*[lc.ResumeGuard()] * is_guarded).fit(model := Model(), loader)
        times[is_guarded].append(
            statistics.median(map(float.__sub__, model.step_times[1:], model.step_times))
        )
    ours, lightning = (1e6 * min(times[is_guarded]) for is_guarded in (True, False))
    print(f"step, {name:<46} ours {ours:,.0f} us | Lightning {lightning:,.0f} us | {ours / lightning:.3f}x")


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        measure_first_batch()
        rows = NoisyRows(STEP_COUNT * BATCH_SIZE)
        measure_step("shuffled", DataLoader(rows, BATCH_SIZE, shuffle=True))
        measure_step(
            "one worker", DataLoader(rows, BATCH_SIZE, num_workers=1, multiprocessing_context="fork")
        )
        measure_step("IterableDataset without a length", DataLoader(NoisyStream(), BATCH_SIZE))


if __name__ == "__main__":
    main()
