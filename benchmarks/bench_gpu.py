"""GPT-2 (124M) on a CUDA device: a step, a save and a load, beside stock Lightning."""

import contextlib
import io
import itertools
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_cfg as lc
from benchmarks.bench_load import LanguageModel
from benchmarks.measure import (
    Timing,
    measure_best_time,
    measure_time_and_memory,
    print_comparison,
    run_in_fresh_process,
)

STEPS = 60


class StepTimer(L.Callback):
    def on_train_start(self, *_):
        self.timestamps = []

    def on_train_batch_end(self, *_):
        torch.cuda.synchronize()
        self.timestamps.append(time.perf_counter())


class SaveTimer(L.Callback):
    """Saves while the model is still on the device."""

    def __init__(self, path):
        self.path = path

    def on_train_end(self, trainer, _):
        self.timing = measure_best_time(lambda: trainer.save_checkpoint(self.path), 3)
        os.sync()


def measure_fit(model, directory, ours):
    """Return the seconds per step and per `save_checkpoint`."""
    callbacks = lc.default_callbacks({"checkpoint": {"dir": directory}})
    if not ours:
        callbacks = [*(L.Callback() for _ in callbacks[1:]), ModelCheckpoint(directory)]
    timer, saver = StepTimer(), SaveTimer(f"{directory}/model.ckpt")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(devices=1, max_epochs=1, callbacks=[*callbacks, timer, saver], **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, [torch.randint(50_000, (8, 256))] * STEPS)
    return statistics.median(b - a for a, b in itertools.pairwise(timer.timestamps)), saver.timing


def print_load_time(method, path):
    load = lc.load if method == "ours" else LanguageModel.load_from_checkpoint
    warm = torch.ones(8, 8, device="cuda")
    (warm @ warm).sum().item()  # Starting CUDA is not timed, for either side.

    def load_to_device():
        load(path, map_location="cuda").eval()
        torch.cuda.synchronize()

    print(json.dumps([*measure_time_and_memory(load_to_device), torch.cuda.max_memory_allocated() / 2**20]))


def main():
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.set_float32_matmul_precision("high")  # For both sides, or `Hardware` alone would win the step.
    model = LanguageModel()
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            [measure_fit(model, f"{directory}/{n}{ours}", ours) for ours in (True, False)] for n in range(2)
        ]
        for index, case in enumerate(("a step, 8 x 256 tokens", "a save, 1.5 GB (only ours synced)")):
            ours, stock = (min(pair[side][index] for pair in runs) for side in (0, 1))
            print_comparison(case, ours, {"stock": stock})
        ours, stock = (
            min(
                run_in_fresh_process("benchmarks.bench_gpu", method, f"{directory}/0True/model.ckpt")
                for _ in range(2)
            )
            for method in ("ours", "stock")
        )
        print_comparison("load onto the device", Timing(*ours[:2]), {"stock": Timing(*stock[:2])})
        print_comparison("  peak device memory", ours[2], {"stock": stock[2]}, unit="MB")


if __name__ == "__main__":
    print_load_time(*sys.argv[1:]) if sys.argv[1:] else main()
