"""What all the callbacks together add to a fit: at its start, at each save and at each step."""

import contextlib
import io
import itertools
import logging
import statistics
import tempfile
import time
import warnings

import lightning as L
import torch
import torchinfo
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn

import lightning_cfg as lc
from benchmarks.measure import measure_best_time, measure_process, print_comparison

STEPS = 200
SAVE_STEP = 150


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.act = nn.SiLU()


class Model(L.LightningModule):
    """A mixture of experts, of which a step uses only the head."""

    def __init__(self, layers, experts, width, *, alike=True):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleList(Expert(width + (not alike) * (layer + expert)) for expert in range(experts))
            for layer in range(layers)
        )
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        type(self).timestamps.append(time.perf_counter())
        return self.head(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def make_our_callbacks(directory):
    return lc.default_callbacks(
        {"checkpoint": {"dir": directory, "every_n_train_steps": SAVE_STEP}, "freeze": "layers"}
    )


def make_stock_callbacks(directory):
    """Return an equal number of empty callbacks, one of them a `ModelCheckpoint`."""
    return [
        *(L.Callback() for _ in make_our_callbacks(directory)[1:]),
        ModelCheckpoint(directory, save_last=True, every_n_train_steps=SAVE_STEP),
    ]


def measure_fit(model, callbacks, steps):
    """Return the seconds until the first step, for a later step, for one with a save, and for a save."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks(directory), **quiet)
        Model.timestamps = timestamps = []
        start = time.perf_counter()
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(steps, 4)))
        # The first decile: other load on the machine only slows a step, and by more than the overhead.
        step = statistics.quantiles(
            (after - before for before, after in itertools.pairwise(timestamps)), n=10
        )[0]
        return (
            timestamps[0] - start,
            step,
            timestamps[SAVE_STEP] - timestamps[SAVE_STEP - 1],
            measure_best_time(lambda: trainer.save_checkpoint(f"{directory}/more.ckpt"), 1),
        )


def compare_fits(shape, steps, repeat, **options):
    def measure_callbacks(callbacks):
        model = Model(*shape, **options)
        model.layers.requires_grad_(callbacks is make_our_callbacks)  # Ours are frozen by the callback.
        return measure_fit(model, callbacks, steps)

    runs = [
        (measure_callbacks(make_our_callbacks), measure_callbacks(make_stock_callbacks))
        for _ in range(repeat)
    ]
    size = f"{len(list(Model(*shape).modules())):,} modules" + (", all different" if options else "")
    for index, case in enumerate(("fit start", "a step", "a step with a periodic save", "a save")):
        ours, stock = (min(pair[side][index] for pair in runs) for side in (0, 1))
        print_comparison(f"{case}, {size}", ours, {"empty callbacks": stock})


def measure_meta_model(layers):
    with torch.device("meta"):
        model = Model(layers, 256, 4096)
    size = f"{len(list(model.modules())):,} modules on meta"
    floor = measure_best_time(lambda: list(model.parameters()), 2)
    peers = {
        "ModelSummary": measure_best_time(lambda: str(ModelSummary(model, max_depth=-1)), 1),
        "torchinfo": measure_best_time(lambda: str(torchinfo.summary(model, depth=10, verbose=0)), 1),
    }
    print_comparison(
        f"count_params, {size}", measure_best_time(lambda: lc.count_params(model), 3), peers, floor
    )
    print_comparison(
        f"freeze, {size}", measure_best_time(lambda: lc.freeze(model, "layers.*.*.gate"), 1), {}, floor
    )
    print_comparison(f"to_yaml, {size}", measure_best_time(lambda: lc.to_yaml(model), 3), {}, floor)


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    print_comparison(
        "import lightning_cfg",
        measure_process("-c", "import lightning_cfg"),
        {},
        measure_process("-c", "pass"),
    )
    callbacks = measure_process("-c", "import lightning_cfg; lightning_cfg.default_callbacks()")
    print_comparison(
        "import and make the callbacks", callbacks, {}, measure_process("-c", "import lightning")
    )
    compare_fits((4, 4, 8), STEPS, repeat=7)
    compare_fits((20, 90, 8), STEPS, repeat=3)
    compare_fits((20, 90, 8), STEPS, repeat=3, alike=False)
    for layers in (4, 40):
        measure_meta_model(layers)


if __name__ == "__main__":
    main()
