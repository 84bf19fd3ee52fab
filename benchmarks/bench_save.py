"""Checkpoint saves through a real Trainer: the stall, the training time lost, and the extra memory.

python -m benchmarks.bench_save [MEGABYTES ...]    Files go to $TMPDIR. It uses a GPU if there is one.
"""

import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings

from benchmarks.measure import measure_best_time, print_comparison, run_in_fresh_process

SAVE_COUNT = 4
TENSOR_COUNT = 100
PEERS = ["ModelCheckpoint", "AsyncCheckpointIO", "async_save=False"]


def make_tensors(megabytes, device):
    import torch

    return [torch.rand(megabytes * 250_000 // TENSOR_COUNT, device=device) for _ in range(TENSOR_COUNT)]


def measure_fit(saver, megabytes, directory, device):
    """Return the first and the median later stall, the median time lost per save, and the peak extra MB.

    A third of the state is parameters, as with Adam. Each epoch computes for longer than a write takes, and
    every second epoch saves. The time lost is the stall plus the slowdown of the epoch that follows it.
    """
    import lightning as L
    import omegaconf  # noqa: F401  Lightning would import it during the first timed save.
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from lightning_cfg import PoolCheckpoint

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    stalls, epoch_times = [], []
    matrix = torch.rand(256, 256, device=device)

    def compute(iteration_count):
        start = time.perf_counter()
        for _ in range(iteration_count):
            (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - start

    compute(10)
    iteration_count = int(100 / compute(100) * max(0.3, megabytes / 400))

    class LargeModel(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            for index, tensor in enumerate(make_tensors(megabytes, device)):
                if index % 3:
                    self.register_buffer(f"block{index}", tensor)
                else:
                    self.register_parameter(f"block{index}", torch.nn.Parameter(tensor))

        def training_step(self, batch, batch_idx):
            epoch_times.append(compute(iteration_count))
            if self.current_epoch % 2 == 0:
                os.sync()  # Lightning leaves its writes to the kernel, which would slow the next measurement.
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight])

    is_peer = saver in ("ModelCheckpoint", "AsyncCheckpointIO")

    class TimedCheckpoint(ModelCheckpoint if is_peer else PoolCheckpoint):
        def on_train_epoch_end(self, trainer, pl_module):
            start = time.perf_counter()
            super().on_train_epoch_end(trainer, pl_module)
            stalls.append(time.perf_counter() - start)

    options = {"async_save": False} if saver == "async_save=False" else {}
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=2 * SAVE_COUNT + 1,
        callbacks=[TimedCheckpoint(dirpath=directory, every_n_epochs=2, save_last=False, **options)],
        plugins=AsyncCheckpointIO() if saver == "AsyncCheckpointIO" else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = LargeModel()
    memory = measure_best_time(lambda: trainer.fit(model, [torch.ones(1)]), repeat=1).megabytes
    stalls, undisturbed_time = stalls[1::2], statistics.median(epoch_times[1::2])
    losses = [
        stall + seconds - undisturbed_time for stall, seconds in zip(stalls, epoch_times[2::2], strict=True)
    ]
    return stalls[0], statistics.median(stalls[1:]), statistics.median(losses[1:]), max(memory, 1)


def measure_references(megabytes, directory, device):
    """Return the time of one copy into reused host memory, and the stall of DCP's cached `async_save`."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    warnings.simplefilter("ignore")
    tensors = make_tensors(megabytes, device)
    buffers = [torch.zeros(tensor.shape, pin_memory=device == "cuda") for tensor in tensors]
    copy_time = measure_best_time(lambda: list(map(torch.Tensor.copy_, buffers, tensors)), repeat=3)
    buffers.clear()
    stager, stalls = DefaultStager(StagingOptions(device == "cuda", False, False, False)), []
    state = {str(index): tensor for index, tensor in enumerate(tensors)}
    for _ in range(SAVE_COUNT):
        start = time.perf_counter()
        future = dcp.async_save(state, checkpoint_id=directory, async_stager=stager, no_dist=True)
        stalls.append(time.perf_counter() - start)
        future.result()
    return float(copy_time), statistics.median(stalls[1:])


def measure_in_this_process(megabytes):
    import torch

    device, results = "cuda" if torch.cuda.is_available() else "cpu", {}
    for saver in ["ours", *PEERS]:
        with tempfile.TemporaryDirectory() as directory:
            results[saver] = measure_fit(saver, megabytes, directory, device)
    with tempfile.TemporaryDirectory() as directory:
        results["references"] = measure_references(megabytes, directory, device)
    return results


def main(arguments):
    if arguments[:1] == ["--only"]:
        print(json.dumps(measure_in_this_process(int(arguments[1]))))
        return
    for megabytes in map(int, arguments or [100, 300]):
        results = run_in_fresh_process("benchmarks.bench_save", "--only", megabytes)
        copy_time, dcp_stall = results["references"]
        first, stall, loss, memory = ({name: results[name][index] for name in PEERS} for index in range(4))
        ours = results["ours"]
        print_comparison(
            f"stall, {megabytes:,} MB", ours[1], {**stall, "dcp.async_save": dcp_stall}, copy_time
        )
        print_comparison("  first save, which allocates the buffer", ours[0], first)
        print_comparison("  training time lost per save", ours[2], loss)
        print_comparison("  extra host memory", ours[3], memory, unit="MB")


if __name__ == "__main__":
    main(sys.argv[1:])
