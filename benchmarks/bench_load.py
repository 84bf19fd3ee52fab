"""Time to first output from a checkpoint of GPT-2 (124M parameters), each in a fresh process."""

import json
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lightning_cfg as lc
from benchmarks.measure import measure_time_and_memory, print_comparison, run_in_fresh_process

TOKENS = torch.tensor([[1]])


class LanguageModel(L.LightningModule):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()
        self.net = GPT2LMHeadModel(GPT2Config(**settings))

    def forward(self, tokens):
        return self.net(tokens).logits

    def training_step(self, batch, batch_idx):
        return self(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def print_measurement(method, path):
    load = lc.load  # Imports are not timed, for either side.
    methods = {
        "ours": lambda: load(path),
        "mmap": lambda: load(path, mmap=True),
        "Lightning": lambda: LanguageModel.load_from_checkpoint(path),
    }

    def compute_first_output():
        with torch.no_grad():
            return methods[method]().eval()(TOKENS)

    print(
        json.dumps(
            measure_time_and_memory(Path(path).read_bytes if method == "bytes" else compute_first_output)
        )
    )


def measure_best(method, path):
    return min(run_in_fresh_process("benchmarks.bench_load", method, path) for _ in range(3))


def main():
    for size, settings in {"124M": {}, "7M": {"n_layer": 2, "n_embd": 128, "n_head": 4}}.items():
        with tempfile.TemporaryDirectory() as directory:
            trainer_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            trainer = L.Trainer(
                max_steps=1,
                callbacks=[lc.Snapshot()],
                enable_checkpointing=False,
                default_root_dir=directory,
                **trainer_options,
            )
            trainer.fit(LanguageModel(**settings), torch.utils.data.DataLoader(TOKENS))
            paths = {kind: f"{directory}/{kind}.ckpt" for kind in ("training", "weights-only")}
            for kind, path in paths.items():
                trainer.save_checkpoint(path, weights_only=kind != "training")
            floor = measure_best("bytes", paths["weights-only"])
            for kind, path in paths.items():
                loaded, mapped, baseline = (
                    measure_best(method, path) for method in ("ours", "mmap", "Lightning")
                )
                print_comparison(f"load, {size}, {kind}", loaded[0], {"Lightning": baseline[0]}, floor[0])
                print_comparison(f"load with mmap, {size}, {kind}", mapped[0], {"Lightning": baseline[0]})
                print_comparison(
                    f"added memory, {size}, {kind}",
                    loaded[1],
                    {"Lightning": baseline[1]},
                    floor[1],
                    unit="MB",
                )


if __name__ == "__main__":
    print_measurement(*sys.argv[1:]) if sys.argv[1:] else main()
