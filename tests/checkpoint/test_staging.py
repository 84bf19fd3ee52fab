import gc
import io
import os
import weakref
from collections import OrderedDict

import pytest
import torch

from lightning_cfg.checkpoint.staging import StagingBuffer, pickle_checkpoint
from tests.support import assert_equal_tensors


def make_checkpoint(device="cpu"):
    weight = torch.rand(4, 6, device=device)
    state = OrderedDict(
        weight=weight, tied=weight, view=weight.t()[1:], empty=torch.empty(0), flag=torch.tensor(True)
    )
    state._metadata = {"": {"version": 1}}
    return {
        "state_dict": state,
        "half": torch.rand(3, device=device).bfloat16(),
        "float8": torch.rand(5).to(torch.float8_e4m3fn),
        "sparse": torch.eye(3).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "parameter": torch.nn.Parameter(torch.rand(2)),
        "history": [1, 2],
    }


def serialize(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_staged_checkpoint_after_mutation_writes_bytes_of_torch_save(device):
    checkpoint, buffer = make_checkpoint(device), StagingBuffer()
    expected = serialize(lambda stream: torch.save(checkpoint, stream))
    staged = buffer.stage_checkpoint(pickle_checkpoint(checkpoint))
    checkpoint["state_dict"]["weight"].zero_()
    checkpoint["history"].append(3)
    assert serialize(staged.write_to) == expected
    assert staged.storages["0"].is_pinned() == (device == "cuda")
    buffer.release_memory()


def test_unpickle_staged_checkpoint_keeps_values_and_views():
    checkpoint = make_checkpoint()
    unpickled = StagingBuffer().stage_checkpoint(pickle_checkpoint(checkpoint)).unpickle()
    state = unpickled["state_dict"]
    assert_equal_tensors(state, checkpoint["state_dict"])
    assert state["view"].untyped_storage().data_ptr() == state["weight"].data_ptr()
    assert state["weight"].data_ptr() != checkpoint["state_dict"]["weight"].data_ptr()
    assert serialize(lambda stream: torch.save(unpickled, stream))


def test_staging_buffer_reuses_memory_until_checkpoint_grows():
    buffer = StagingBuffer()
    first, second, larger = (
        buffer.stage_checkpoint(pickle_checkpoint(torch.ones(size))) for size in (100, 101, 1_000_000)
    )
    assert first.storages["0"].data_ptr() == second.storages["0"].data_ptr()
    assert_equal_tensors(larger.unpickle(), torch.ones(1_000_000))


def test_staging_without_garbage_collection_frees_source_and_buffer():
    gc.disable()
    try:
        tensor, buffer = torch.ones(100), StagingBuffer()
        staged = buffer.stage_checkpoint(pickle_checkpoint({"temporary": tensor}))
        serialize(staged.write_to)
        staged.unpickle()
        references = weakref.ref(tensor.untyped_storage()), weakref.ref(staged.storages["0"])
        del tensor, staged
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_staging_buffer_in_forked_child_stays_mapped():
    """Otherwise, freeing it in the child would unmap whatever has since taken its address."""
    staged = StagingBuffer().stage_checkpoint(pickle_checkpoint(torch.ones(1, dtype=torch.uint8)))
    if (pid := os.fork()) == 0:
        os._exit(staged.storages["0"][0])
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
