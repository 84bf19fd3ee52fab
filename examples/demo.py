"""Pretrain, fine-tune, survive a preemption, and reload in a new process: python -m examples.demo"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console

import lightning_cfg as lc
from examples.reload import compute_logits
from examples.train import CONFIG_DIRECTORY, silence_lightning, train_model

console = Console(markup=False, highlight=False)


def run_stage(title, config_name, overrides):
    console.rule(title, align="left")
    model, trainer = train_model(CONFIG_DIRECTORY / config_name, overrides=overrides)
    loss = float(trainer.callback_metrics["val_loss"])
    console.print(f"Validation loss after {trainer.current_epoch} epochs: {loss:.3f} nats per character\n")
    return model, trainer.checkpoint_callback.last_model_path


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments]).returncode


def check_preempted_run(expected_model, run_directory, overrides):
    command = ["examples.preempt", *overrides, f"checkpoint.dir={run_directory}"]
    exit_statuses = [run_module(*command), run_module(*command)]
    if exit_statuses != [143, 0]:
        sys.exit(f"Expected the exit statuses [143, 0], got {exit_statuses}.")
    weights = lc.load(run_directory).state_dict()
    if not all(
        torch.equal(weights[name], value.cpu()) for name, value in expected_model.state_dict().items()
    ):
        sys.exit("The weights differ from those of the uninterrupted run.")
    console.print("The weights equal those of the uninterrupted run, bit for bit.\n")


def main(overrides):
    silence_lightning()
    run_stage("1. Pretrain on five languages", "pretrain.yaml", overrides)
    title = "2. Fine-tune for one, backbone frozen and then unfrozen"
    model, checkpoint_path = run_stage(title, "finetune.yaml", overrides)

    with tempfile.TemporaryDirectory() as directory:
        console.rule("3. Fine-tune again, stop it with SIGTERM, and rerun the command", align="left")
        check_preempted_run(model, Path(directory, "preempted"), overrides)

        console.rule("4. Rebuild the model in a new process, from the checkpoint alone", align="left")
        logits_path = Path(directory, "logits.pt")
        torch.save(compute_logits(model), logits_path)
        return run_module("examples.reload", checkpoint_path, logits_path)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
