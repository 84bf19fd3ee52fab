"""`incremental: true` through a real Trainer."""

import shutil
import uuid
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError
from tests.saving.support import HookCallback, ScriptedRegressor, make_callback, run_fit
from tests.support import assert_equal_tensors

pytest_plugins = ["tests.s3"]

BASE_BYTES = 4_000_000


def make_model(base_bytes=BASE_BYTES):
    model = ScriptedRegressor()
    model.base = torch.nn.Parameter(torch.rand(base_bytes // 4), requires_grad=False)
    return model


def count_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def load_state(path):
    model = make_model()
    lc.warm_start(model, path)
    return model.state_dict()


@pytest.mark.parametrize("async_save", [True, False])
def test_incremental_eight_checkpoints_store_base_once(async_save):
    model = make_model()
    run_fit(make_callback(incremental=True, save_top_k=-1, async_save=async_save), model=model, epochs=8)
    assert len(list(Path("ck").glob("*.ckpt"))) == 9
    assert count_bytes("ck") < 1.2 * BASE_BYTES
    assert_equal_tensors(load_state("ck/last.ckpt"), model.state_dict())


@pytest.mark.parametrize("store", ["moved", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_incremental_resume_restores_base(request, store):
    directory = {"moved": "ck", "memory": f"memory://{uuid.uuid4().hex}"}.get(store)
    directory = directory or request.getfixturevalue("bucket") + "/ck"
    first, second = make_model(), make_model()
    run_fit(make_callback(directory, incremental=True), model=first)
    if store == "moved":
        directory = shutil.move("ck", "moved")
    run_fit(make_callback(directory, incremental=True), model=second, epochs=2, ckpt_path="last")
    assert_equal_tensors(second.base, first.base)
    assert_equal_tensors(load_state(f"{directory}/last.ckpt"), second.state_dict())


def test_incremental_changed_base_is_saved_and_old_entry_deleted():
    model = make_model()
    change_base = HookCallback("on_train_epoch_start", lambda _: model.base.data.add_(1))
    run_fit(make_callback(incremental=True, monitor=None), change_base, model=model, epochs=3)
    assert_equal_tensors(load_state("ck/last.ckpt"), model.state_dict())
    assert not list(Path("ck").glob("tensor_store/*"))


def test_incremental_archived_runs_stay_loadable():
    runs = []
    for _ in range(3):
        run_fit(
            callback := make_callback(incremental=True, if_exists="archive"), model=(model := make_model())
        )
        runs.append((callback.best_model_path, model))
    for path, model in runs:
        assert_equal_tensors(load_state(path), model.state_dict())
    assert count_bytes("ck/tensor_store") < 1.2 * BASE_BYTES


def test_incremental_with_custom_checkpoint_io_raises():
    class CustomIO(TorchCheckpointIO):
        pass

    with pytest.raises(ConfigError, match=r"incremental.*CustomIO"):
        run_fit(make_callback(incremental=True), plugins=CustomIO())


@pytest.mark.parametrize(("base_bytes", "is_expected"), [(60_000_000, True), (BASE_BYTES, False)])
def test_summary_large_frozen_base_suggests_incremental(capsys, base_bytes, is_expected):
    run_fit(make_callback(), model=make_model(base_bytes), epochs=0)
    assert ("checkpoint.incremental" in capsys.readouterr().out) == is_expected
