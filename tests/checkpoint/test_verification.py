import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.utils.serialization import config

import lightning_cfg as lc
from lightning_cfg.checkpoint.reader.byte_source import UnknownFormatError
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.reader.materialization import read_checkpoint
from lightning_cfg.checkpoint.reader.stored_weights import iter_value_chunks
from lightning_cfg.errors import CorruptCheckpointError
from tests.checkpoint.support import flip_bit, flip_tensor_bit
from tests.loading.support import fit_and_save
from tests.support import Regressor, assert_equal_tensors

READERS = {
    "verify_checkpoint": lambda path, model: lc.verify_checkpoint(path),
    "load": lambda path, model: lc.load(path),
    "load_into": lambda path, model: lc.load(path, into=model),
    "load_submodule": lambda path, model: lc.load(path, submodule="head"),
    "warm_start": lambda path, model: lc.warm_start(model, path),
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_flipped_bit_names_tensor_and_keeps_model(reader):
    fit_and_save(saved_model := Regressor())
    flip_tensor_bit("model.ckpt", saved_model.head.weight)
    model = Regressor()
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(CorruptCheckpointError, match=r"model\.ckpt: the tensor state_dict\.head\.weight is"):
        READERS[reader]("model.ckpt", model)
    assert_equal_tensors(model.state_dict(), expected)


def test_load_with_mmap_skips_verification():
    fit_and_save(model := Regressor())
    flip_tensor_bit("model.ckpt", model.head.weight)
    assert not torch.equal(lc.load("model.ckpt", mmap=True).head.weight, model.head.weight)


@pytest.mark.parametrize("offset", [10_000, 9_000_000, 19_000_000])
def test_read_checkpoint_flipped_bit_in_any_parallel_chunk_raises(offset):
    torch.save(
        {"small": torch.ones(2), "large": torch.ones(5_000_001), "other": torch.ones(100_000)}, "a.ckpt"
    )
    flip_bit("a.ckpt", offset)
    with pytest.raises(CorruptCheckpointError, match="the tensor large is corrupt"):
        read_checkpoint("a.ckpt")


@pytest.mark.parametrize("name", ["base", "view", "transposed"])
def test_iter_value_chunks_flipped_bit_in_storage_raises(name):
    base = torch.randn(4, 5)
    torch.save({"base": base, "view": base[1], "transposed": base.t()}, "a.ckpt")
    flip_tensor_bit("a.ckpt", base)
    with (
        open_checkpoint("a.ckpt") as file,
        pytest.raises(CorruptCheckpointError, match="base, view, transposed"),
    ):
        next(iter_value_chunks(file, name, file.contents[name]))


@pytest.mark.slow
def test_verify_checkpoint_any_flipped_bit_is_corruption_or_changes_no_value():
    expected = {"weight": torch.arange(4.0), "epoch": 3}
    torch.save(expected, "a.ckpt")
    file_size, corrupt_count = os.path.getsize("a.ckpt"), 0
    for offset in range(file_size):
        flip_bit("a.ckpt", offset)
        try:
            lc.verify_checkpoint("a.ckpt")
        except CorruptCheckpointError:
            corrupt_count += 1
        else:
            assert_equal_tensors(read_checkpoint("a.ckpt"), expected)
        flip_bit("a.ckpt", offset)
    assert corrupt_count > file_size / 3


def test_verify_checkpoint_any_truncation_is_corruption():
    torch.save({"weight": torch.ones(4)}, "a.ckpt")
    for size in reversed(range(os.path.getsize("a.ckpt"))):
        os.truncate("a.ckpt", size)
        with pytest.raises(CorruptCheckpointError, match=r"a\.ckpt"):
            lc.verify_checkpoint("a.ckpt")


def test_verify_checkpoint_zeros_are_corrupt_but_other_format_is_unknown():
    Path("a.ckpt").write_bytes(bytes(1000))
    with pytest.raises(CorruptCheckpointError, match="zeros"):
        lc.verify_checkpoint("a.ckpt")
    Path("a.ckpt").write_text('{"written by": "a custom CheckpointIO"}')
    with pytest.raises(UnknownFormatError, match="written"):
        lc.verify_checkpoint("a.ckpt")


def test_verify_checkpoint_run_directory_reports_progress():
    Path("run").mkdir()
    torch.save({"a": torch.ones(3), "b": torch.ones(2)}, "run/last.ckpt")
    calls = []
    assert lc.verify_checkpoint("run", progress=lambda *amounts: calls.append(amounts)) == (20, True)
    assert calls == [(12, 20), (20, 20)]


def test_verify_checkpoint_file_without_checksums_reports_that():
    state_dict = nn.Linear(2, 2).state_dict()
    save_file(state_dict, "a.safetensors")
    with config.patch({"save.compute_crc32": False}):
        torch.save(state_dict, "a.pt")
    assert lc.verify_checkpoint("a.safetensors") == lc.verify_checkpoint("a.pt") == (24, False)
    assert_equal_tensors(read_checkpoint("a.pt"), state_dict)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("reader", ["verify_checkpoint", "warm_start"])
def test_reader_flipped_bit_in_shard_names_tensor_and_file(reader):
    model = Regressor()
    dcp.save({"state_dict": model.state_dict()}, checkpoint_id="sharded", no_dist=True)
    assert lc.verify_checkpoint("sharded").has_checksums
    flip_tensor_bit("sharded/__0_0.distcp", model.head.weight)
    with pytest.raises(CorruptCheckpointError, match=r"state_dict\.head\.weight is corrupt in __0_0\.distcp"):
        READERS[reader]("sharded", Regressor())
