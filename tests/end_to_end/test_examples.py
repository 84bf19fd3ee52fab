"""The main job, end to end, as a user runs it."""

from pathlib import Path

import pytest
import torch

import lightning_cfg as lc
from examples.train import train_model
from tests.support import ROOT, run_python

CONFIGS = ROOT / "examples" / "configs"
SHORT_RUN = ["trainer.max_epochs=3", "trainer.limit_train_batches=3"]


@pytest.mark.slow
def test_demo_second_run_archives_first():
    for _ in range(2):
        output = run_python("-m", "examples.demo", *SHORT_RUN).stdout
        assert "equal the trained model's, bit for bit" in output
        assert "equal those of the uninterrupted run, bit for bit" in output
    for label in (
        "Parameters",
        "Accelerator",
        "matmul high",
        "runs/names/multi_da-de-nl-no-sv",
        "Warm start",
    ):
        assert label in output
    assert sorted(path.name for path in Path("runs/names").iterdir()) == ["multi_da-de-nl-no-sv", "no"]
    assert len(list(Path("runs/names/no/archive").glob("*/last.ckpt"))) == 1


def test_finetune_config_backbone_frozen_until_epoch_two():
    pretrained, _ = train_model(CONFIGS / "pretrain.yaml", overrides=SHORT_RUN)
    for epochs, is_updated in ((2, False), (3, True)):
        tuned, _ = train_model(
            CONFIGS / "finetune.yaml", overrides=[*SHORT_RUN, f"trainer.max_epochs={epochs}"]
        )
        assert torch.equal(tuned.backbone.norm.weight, pretrained.backbone.norm.weight) != is_updated
        assert not torch.equal(tuned.head.weight, pretrained.head.weight)


@pytest.mark.slow
def test_cli_same_config_matches_callbacks_list():
    flags = [f"--{override}" for override in SHORT_RUN]
    train_model(CONFIGS / "pretrain.yaml", overrides=SHORT_RUN)
    run_python("-m", "examples.cli", "fit", "--config", CONFIGS / "finetune.yaml", "--language", "sv", *flags)
    from_cli = lc.load("runs/names/sv/last.ckpt")
    from_python, _ = train_model(CONFIGS / "finetune.yaml", "sv", SHORT_RUN)
    torch.testing.assert_close(from_cli.state_dict(), from_python.state_dict(), rtol=0, atol=0)


@pytest.mark.hub
@pytest.mark.slow
def test_lora_example_new_process_reloads_exactly():
    lines = run_python("-m", "examples.lora", env={"OMP_NUM_THREADS": "2"}).stdout.splitlines()
    trained, reloaded = (line.split(":", 1) for line in lines[-2:])
    assert (trained[0], reloaded[0]) == ("Trained", "Reloaded")
    assert trained[1].strip() == reloaded[1].strip()
