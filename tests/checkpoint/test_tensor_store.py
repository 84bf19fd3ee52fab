import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.checkpoint.reader.byte_source import CheckpointIOError, OpenFile
from lightning_cfg.checkpoint.reader.materialization import read_checkpoint
from lightning_cfg.checkpoint.tensor_store import TensorStore, write_full_checkpoint
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError
from lightning_cfg.utils.filesystem import open_atomic
from tests.checkpoint.reader.fuzzing import make_archive, read_members
from tests.checkpoint.support import flip_bit
from tests.loading.support import INPUT, fit_and_save
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer

pytest_plugins = ["tests.s3"]

BASE = torch.arange(250_000.0)


def make_checkpoint(step, base=BASE):
    return {"global_step": step, "state_dict": {"base": base, "adapter": torch.full((2000,), float(step))}}


def save_incremental(store, path, checkpoint):
    with open_atomic(path) as stream:
        store.save(checkpoint, stream)
    return checkpoint


def list_entries(directory="run"):
    return sorted(Path(directory, "tensor_store").glob("*"), key=os.path.getsize)


def make_large_model():
    torch.manual_seed(0)
    return Regressor(nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 8)))


def test_save_eight_checkpoints_store_constant_tensor_once():
    store = TensorStore("run")
    checkpoints = [save_incremental(store, f"run/{step}.ckpt", make_checkpoint(step)) for step in range(8)]
    assert sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file()) < 1.1 * BASE.nbytes
    assert len(list_entries()) == 2  # The base, and the adapter of the first save.
    for step, expected in enumerate(checkpoints):
        assert_equal_tensors(read_checkpoint(f"run/{step}.ckpt"), expected)


def test_save_tensor_modified_in_place_is_detected_by_content():
    store, base = TensorStore("run"), BASE.clone()
    save_incremental(store, "run/0.ckpt", make_checkpoint(0, base))
    base.data[[0, 1]] = base.data[[1, 0]]
    for step in (1, 2):
        expected = save_incremental(store, f"run/{step}.ckpt", make_checkpoint(step, base))
        assert_equal_tensors(read_checkpoint(f"run/{step}.ckpt"), expected)
    assert os.path.getsize("run/2.ckpt") < BASE.nbytes < os.path.getsize("run/1.ckpt")
    assert_equal_tensors(read_checkpoint("run/0.ckpt"), make_checkpoint(0))


def test_save_twice_at_one_step_adds_no_entry():
    store = TensorStore("run")
    for name, step in (("first", 0), ("best", 1), ("last", 1)):
        save_incremental(store, f"run/{name}.ckpt", make_checkpoint(step))
    assert len(list_entries()) == 2


@pytest.mark.parametrize("mmap", [False, True])
def test_read_views_stay_shared_and_equal_copies_stay_separate(mmap):
    save_incremental(TensorStore("run"), "run/a.ckpt", {"base": BASE, "view": BASE[5:], "copy": BASE.clone()})
    values = read_checkpoint("run/a.ckpt", mmap=mmap)
    values["base"].zero_()
    assert not values["view"].any() and torch.equal(values["copy"], BASE)
    assert len(list_entries()) == 1


@pytest.mark.parametrize("options", [{}, {"weights_only": False}, {"map_location": "meta"}, {"mmap": True}])
def test_torch_load_incremental_checkpoint_raises(options):
    save_incremental(TensorStore("run"), "run/a.ckpt", make_checkpoint(0))
    with pytest.raises((pickle.UnpicklingError, CheckpointError), match=r"incremental.checkpoint"):
        torch.load("run/a.ckpt", **options)


@pytest.mark.parametrize(
    "corrupt", [os.remove, lambda path: flip_bit(path, 7), lambda path: os.truncate(path, 9)]
)
@pytest.mark.parametrize(
    "read", [read_checkpoint, lc.verify_checkpoint, lambda path: write_full_checkpoint(path, "b")]
)
def test_read_missing_or_altered_entry_names_tensor_until_next_save(corrupt, read):
    store = TensorStore("run")
    save_incremental(store, "run/0.ckpt", make_checkpoint(0))
    corrupt(entry := list_entries()[-1])
    with pytest.raises(CorruptCheckpointError, match=rf"state_dict\.base .*tensor_store/{entry.name}"):
        read("run/0.ckpt")
    assert not Path("b").exists()
    save_incremental(store, "run/1.ckpt", make_checkpoint(1))
    assert_equal_tensors(read_checkpoint("run/0.ckpt"), make_checkpoint(0))


def test_read_reference_to_other_path_is_rejected():
    save_incremental(TensorStore("run"), "run/a.ckpt", {"base": BASE})
    members = read_members(Path("run/a.ckpt").read_bytes())
    manifest = json.loads(members["tensor_store.json"])
    list_entries()[0].rename("run/other")
    manifest["data/0"]["sha256"] = "../other"
    members["tensor_store.json"] = json.dumps(manifest)
    Path("run/a.ckpt").write_bytes(make_archive(members["data.pkl"], members))
    with pytest.raises(CorruptCheckpointError, match="reference of data/0 is invalid"):
        read_checkpoint("run/a.ckpt")


def test_read_moved_nested_or_symlinked_checkpoint_finds_store():
    expected = save_incremental(TensorStore("run"), "run/val/loss=1.ckpt", make_checkpoint(0))
    shutil.move("run", "moved")
    os.symlink("moved/val/loss=1.ckpt", "link.ckpt")
    for path in ("moved/val/loss=1.ckpt", "link.ckpt"):
        assert_equal_tensors(read_checkpoint(path), expected)


def test_collect_garbage_deletes_only_unreferenced_entries():
    store = TensorStore("run")
    for step in range(2):
        save_incremental(store, f"run/{step}.ckpt", make_checkpoint(step))
    os.renames("run/0.ckpt", "run/kept/renamed.bin")
    Path("run/notes.txt").write_text("not a checkpoint")
    Path("run/tensor_store/.0123456789ab.partial").touch()
    store.collect_garbage()
    assert len(list_entries()) == 2
    os.remove("run/kept/renamed.bin")
    store.collect_garbage()
    assert [entry.stat().st_size for entry in list_entries()] == [BASE.nbytes]
    os.remove("run/1.ckpt")
    store.collect_garbage()
    assert not Path("run/tensor_store").exists()


def test_collect_garbage_io_error_deletes_nothing(monkeypatch):
    def fail_read(*arguments):
        raise OSError("stale file handle")

    store = TensorStore("run")
    save_incremental(store, "run/a.ckpt", make_checkpoint(0))
    monkeypatch.setattr(OpenFile, "_read_once", fail_read)
    with pytest.raises(CheckpointIOError, match="stale file handle"):
        store.collect_garbage()
    assert len(list_entries()) == 2


@pytest.mark.parametrize("scheme", ["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_archive_then_collect_garbage_leaves_self_contained_archive(scheme, request, tmp_path):
    root = request.getfixturevalue("bucket") if scheme == "s3" else f"memory:/{tmp_path}"
    directory = "run" if scheme == "local" else f"{root}/run"
    filesystem, store = fsspec.url_to_fs(directory)[0], TensorStore(directory)
    expected = save_incremental(store, f"{directory}/a.ckpt", make_checkpoint(0))
    store.archive(f"{directory}/archive/1")
    store.collect_garbage()
    assert_equal_tensors(read_checkpoint(f"{directory}/a.ckpt"), expected)
    filesystem.mv(f"{directory}/a.ckpt", f"{directory}/archive/1/a.ckpt")
    store.collect_garbage()
    assert not filesystem.find(f"{directory}/tensor_store")
    write_full_checkpoint(f"{directory}/archive/1/a.ckpt", f"{directory}/full.ckpt")
    with filesystem.open(f"{directory}/full.ckpt") as stream:
        assert_equal_tensors(torch.load(stream), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_write_full_checkpoint_is_read_by_torch_load(mmap):
    checkpoint = {**make_checkpoint(0), "view": BASE[3:], "empty": torch.ones(0), "path": Path("a")}
    save_incremental(TensorStore("run"), "run/last.ckpt", checkpoint)
    write_full_checkpoint("run", "full.ckpt")
    shutil.rmtree("run")
    values = torch.load("full.ckpt", weights_only=False, mmap=mmap)
    assert values.pop("path") == checkpoint.pop("path")
    assert_equal_tensors(values, checkpoint)
    assert values["state_dict"]["base"].data_ptr() % 64 == 0
    with zipfile.ZipFile("full.ckpt") as zip_file:
        assert zip_file.testzip() is None
    assert lc.verify_checkpoint("full.ckpt").has_checksums


@pytest.mark.parametrize("weights_only", [None, False])
def test_load_and_resume_incremental_checkpoint_equal_ordinary_one(weights_only):
    expected_output = fit_and_save(make_large_model())
    save_incremental(TensorStore("run"), "run/last.ckpt", torch.load("model.ckpt"))
    assert list_entries()
    assert torch.equal(lc.load("run")(INPUT), expected_output)
    assert lc.diff("model.ckpt", "run") == []
    models = {path: make_large_model() for path in ("model.ckpt", "run/last.ckpt")}
    for path, model in models.items():
        trainer = make_trainer(lc.Snapshot(), max_epochs=2, enable_checkpointing=False)
        trainer.fit(model, make_loader(), ckpt_path=path, weights_only=weights_only)
    assert_equal_tensors(*(model.state_dict() for model in models.values()))


def test_collect_garbage_follows_symlinks_once():
    store = TensorStore("run")
    for directory in ("run", "elsewhere"):
        os.mkdir(directory)
    for name, target in {"linked": "../elsewhere", "parent": "..", "cycle": ".", "broken": "absent"}.items():
        os.symlink(target, f"run/{name}")
    expected = save_incremental(store, "run/linked/a.ckpt", make_checkpoint(0))
    save_incremental(store, "run/b.ckpt", {"other": -BASE, "adapter": BASE + 1, "third": BASE + 2})
    os.remove("run/b.ckpt")
    store.collect_garbage()
    assert len(list_entries()) == 2
    assert_equal_tensors(read_checkpoint("run/linked/a.ckpt"), expected)
