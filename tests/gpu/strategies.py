"""Run as a script: all the callbacks under one strategy, on one GPU."""

import sys
import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

import lightning_cfg as lc
from lightning_cfg.errors import ParameterError
from tests.distributed.freezing_scenarios import Sharded, Split, assert_close
from tests.params.models import Net, clone_state_dict, fit_model
from tests.support import assert_equal_tensors

UNFREEZE_STAGES = [{"step": 3, "match": "backbone[-1]", "lr_scale": 0.25}, {"epoch": 2}]


def fit_to_checkpoint(
    directory, strategy, model=Net, epochs=3, unfreeze=UNFREEZE_STAGES, devices=1, **options
):
    """Return the path of the last checkpoint."""
    config = {"checkpoint": {"dir": directory}, "freeze": {"match": "backbone", "unfreeze": unfreeze}}
    settings = {"accelerator": "cuda", "devices": devices, "strategy": strategy, "max_epochs": epochs}
    callbacks = [*lc.default_callbacks(config), lc.Hardware("highest")]
    fit_model(model(), *callbacks, data=Split(), **settings, **options)
    return f"{directory}/last.ckpt"


def load_weights(path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Loaded")  # It says how the two models differ.
        return clone_state_dict(lc.load(path, into=Net()))


def check_resume(make_strategy, **options):
    uninterrupted = load_weights(fit_to_checkpoint("uninterrupted", make_strategy(), **options))
    fit_to_checkpoint("interrupted", make_strategy(), epochs=2, **options)
    assert_equal_tensors(
        load_weights(fit_to_checkpoint("interrupted", make_strategy(), ckpt_path="last", **options)),
        uninterrupted,
    )
    return uninterrupted


def make_shared_gpu_strategy(**options):
    """Use gloo, because NCCL requires one GPU per rank."""
    return DDPStrategy(parallel_devices=[torch.device("cuda:0")] * 2, process_group_backend="gloo", **options)


def main(name):
    warnings.simplefilter("error", lc.LightningCfgWarning)
    unfreeze = UNFREEZE_STAGES
    if name == "nccl":
        uninterrupted = check_resume(DDPStrategy)
    elif name == "two_ranks":
        uninterrupted = check_resume(make_shared_gpu_strategy, devices=2)
    elif name == "spawn":
        uninterrupted = check_resume(lambda: make_shared_gpu_strategy(start_method="spawn"), devices=2)
    elif name == "fsdp2":
        uninterrupted = check_resume(lambda: ModelParallelStrategy(1, 1), model=Sharded)
    else:
        with pytest.raises(ParameterError, match="FSDPStrategy"):
            fit_to_checkpoint("refused", FSDPStrategy())
        unfreeze = []
        with pytest.warns(lc.LightningCfgWarning, match="FSDP 1"):
            uninterrupted = check_resume(FSDPStrategy, unfreeze=unfreeze)
    reference = Net()
    fit_model(reference, lc.Freeze("backbone", unfreeze), devices=1)
    assert_close(uninterrupted, clone_state_dict(reference))
    print("passed")


if __name__ == "__main__":
    main(sys.argv[1])
