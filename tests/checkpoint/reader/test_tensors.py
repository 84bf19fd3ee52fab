import gc
import weakref
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError
from tests.support import assert_equal_tensors

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
with_and_without_mmap = pytest.mark.parametrize("mmap", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


def read_tensors(path, mmap=False):
    with open_checkpoint(path) as file:
        reader = TensorReader(file, mmap=mmap)
        reader.prefetch(file.contents.values())
        return {name: reader.read(stored) for name, stored in file.contents.items()}


def save_and_read(tensors, mmap=False):
    torch.save(tensors, "a.pt")
    return read_tensors("a.pt", mmap)


def get_storage_bytes(tensor):
    return bytes(tensor.untyped_storage())


@with_and_without_mmap
def test_read_every_dtype_is_exact(mmap):
    tensors = {}
    for dtype in DTYPES:
        if not str(dtype).startswith("torch.q"):
            tensor = torch.arange(32, dtype=torch.uint8).view(dtype)
            try:
                torch.save(tensor, "probe.pt")
            except KeyError:
                continue
            tensors[str(dtype)] = tensor
    assert {"torch.bfloat16", "torch.float8_e4m3fn", "torch.bool", "torch.complex128"} <= set(tensors)
    for name, tensor in save_and_read(tensors, mmap).items():
        assert (str(tensor.dtype), tensor.shape, get_storage_bytes(tensor)) == (
            name,
            tensors[name].shape,
            bytes(range(32)),
        )


@with_and_without_mmap
def test_read_special_tensors_are_exact(mmap):
    eye = torch.eye(4)
    tensors = {
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3),
        "expanded": torch.ones(1).expand(5, 5),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negative": torch.tensor([1 + 2j]).conj().imag,
        "parameter": torch.nn.Parameter(eye.clone()),
        "frozen": torch.nn.Parameter(eye.clone(), requires_grad=False),
        "leaf": eye.clone().requires_grad_(),
        "buffer": torch.nn.Buffer(eye.clone()),
        "coo": eye.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "csr": eye.to_sparse_csr(),
        "bsc": eye.to_sparse_bsc((2, 2)),
        "quantized": torch.quantize_per_tensor(eye, 0.1, 3, torch.qint8),
        "per_channel": torch.quantize_per_channel(eye, torch.rand(4) + 0.1, torch.arange(4), 0, torch.quint8),
        "meta": torch.empty(2, 3, device="meta").t(),
        "large": torch.randn(5_000_001),
    }
    for name, tensor in save_and_read(tensors, mmap).items():
        expected = tensors[name]
        assert (type(tensor), tensor.requires_grad) == (type(expected), expected.requires_grad), name
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, check_stride=True, msg=name)


@given(st.data())
def test_read_views_keep_strides_and_storage(data):
    base = torch.arange(120.0).reshape(4, 5, 6)
    view = base.permute(data.draw(st.permutations(range(3))))
    view = view[
        tuple(slice(data.draw(st.integers(0, 3)), None, data.draw(st.integers(1, 3))) for _ in range(3))
    ]
    read = save_and_read({"base": base, "view": view})
    assert (read["view"].stride(), read["view"].storage_offset()) == (view.stride(), view.storage_offset())
    read["base"].neg_()
    assert torch.equal(read["view"], -view)


def test_stored_tensor_tied_weights_are_equal():
    weight = torch.ones(3)
    torch.save({"a": weight.detach(), "b": weight.detach(), "c": weight.clone()}, "a.pt")
    with open_checkpoint("a.pt") as file:
        a, b, c = file.contents.values()
    assert a == b != c
    assert len({a, b, c}) == 2
    assert (a.dtype, a.shape, a.numel, a.nbytes) == ("float32", (3,), 3, 12)


def test_read_without_mmap_owns_memory():
    tensor = save_and_read({"a": torch.ones(100_000)})["a"]
    Path("a.pt").write_bytes(b"")
    assert tensor.sum() == 100_000
    assert tensor.untyped_storage().resizable()


def test_read_with_mmap_is_private():
    tensor = save_and_read({"a": torch.ones(100_000)}, mmap=True)["a"]
    gc.collect()
    assert tensor.add_(1).sum() == 200_000
    assert torch.load("a.pt")["a"].sum() == 100_000
    assert not tensor.untyped_storage().resizable()


def test_read_uncached_keeps_no_reference():
    torch.save({"a": torch.ones(3)}, "a.pt")
    with open_checkpoint("a.pt") as file:
        reader = TensorReader(file)
        assert reader.read_uncached(file.contents["a"]).tolist() == [1, 1, 1]
        streamed = weakref.ref(reader.read_uncached(file.contents["a"]).untyped_storage())
        kept = weakref.ref(reader.read(file.contents["a"]).untyped_storage())
        assert (streamed() is None, kept() is None) == (True, False)


def test_read_under_default_device_returns_cpu_tensors():
    torch.save({"a": torch.ones(3), "b": torch.eye(2).to_sparse()}, "a.pt")
    with torch.device("meta"):
        assert {tensor.device.type for tensor in read_tensors("a.pt").values()} == {"cpu"}


@with_and_without_mmap
def test_read_safetensors_is_exact(mmap):
    dtypes = [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.uint16]
    tensors = {str(dtype): torch.arange(6).reshape(2, 3).to(dtype) for dtype in dtypes}
    tensors["packed"] = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(2, 0)}
    save_file(tensors, "a.safetensors", metadata={"format": "pt"})
    read = read_tensors("a.safetensors", mmap)
    assert read.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (read[name].dtype, read[name].shape, get_storage_bytes(read[name])) == (
            tensor.dtype,
            tensor.shape,
            get_storage_bytes(tensor),
        )


def test_read_remote_file_rejects_only_mmap():
    tensors = {"a": torch.randn(3_000_000), "b": torch.ones(2)}
    with fsspec.open("memory://reading/a.pt", "wb") as stream:
        torch.save(tensors, stream)
    assert_equal_tensors(read_tensors("memory://reading/a.pt"), tensors)
    with pytest.raises(CheckpointError, match="not on a local disk"):
        read_tensors("memory://reading/a.pt", mmap=True)


def test_read_tensor_subclass_is_rejected():
    torch.save({"a": torch.ones(2, 3).as_subclass(Tagged)}, "a.pt")
    with open_checkpoint("a.pt") as file:
        assert file.contents["a"].shape == (2, 3)
    with pytest.raises(CheckpointError, match=r"a\.pt.*Tagged, a tensor subclass"):
        read_tensors("a.pt")


def test_read_sparse_index_out_of_range_is_rejected():
    with pytest.raises(CheckpointError, match="malformed"):
        save_and_read({"a": torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)})


def test_read_shrinking_file_caches_no_partial_storage():
    torch.save({"a": torch.ones(5_000_000)}, "a.pt")
    with open_checkpoint("a.pt") as file, open("a.pt", "r+b") as stream:
        stream.truncate(10_000_000)
        reader = TensorReader(file)
        for _ in range(2):
            with pytest.raises(CheckpointError, match="became shorter"):
                reader.read(file.contents["a"])


def test_read_after_close_raises():
    torch.save({"a": torch.ones(3)}, "a.pt")
    with open_checkpoint("a.pt") as file:
        pass
    with pytest.raises(CheckpointError, match=r"closed.*with"):
        TensorReader(file).read(file.contents["a"])
