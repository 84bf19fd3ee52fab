"""A checkpoint with a malformed resume record either resumes or raises this package's own error."""

import copy
import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_cfg as lc
from tests.support import Regressor, make_loader, make_trainer


def run_fit(epochs, *callbacks, **options):
    trainer = make_trainer(
        lc.ResumeGuard(), *callbacks, max_epochs=epochs, enable_checkpointing=bool(callbacks)
    )
    trainer.fit(Regressor(), make_loader(8), make_loader(4), **options)
    return trainer


def iter_paths(value, path):
    yield path
    if isinstance(value, dict) or (isinstance(value, list) and len(value) < 5):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iter_paths(value[key], (*path, key))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_cfg.LightningCfgWarning")
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("step", [1, 2], ids=["mid_epoch", "last_batch"])
def test_resume_malformed_value_resumes_or_raises_own_error(step):
    run_fit(1, ModelCheckpoint(".", filename="{step}", every_n_train_steps=1, save_top_k=-1))
    intact, generator, error_count = torch.load(f"step={step}.ckpt"), random.Random(step), 0
    entry = intact["lightning_cfg"]
    loop_paths = list(iter_paths(entry["resume"]["loop"], ("resume", "loop")))
    paths = [path for path in loop_paths if len(path) < 4] + generator.sample(loop_paths, 5)
    paths += generator.sample(list(iter_paths(entry["resume"], ("resume",))), 10)
    state_paths = list(iter_paths(entry["resume_state"], ("resume_state",)))
    paths += [path for path in state_paths if len(path) < 5] + generator.sample(state_paths, 10)
    for *parent_path, key in paths:
        malformed = copy.deepcopy(intact)
        parent = malformed["lightning_cfg"]
        for segment in parent_path:
            parent = parent[segment]
        parent[key] = generator.choice([None, "x", -1, [], {}, [1]])
        torch.save(malformed, "malformed.ckpt")
        print(parent_path, key, parent[key])
        try:
            assert run_fit(2, ckpt_path="malformed.ckpt").global_step == 4
        except lc.LightningCfgError:
            error_count += 1
    assert error_count > 20
