import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

from lightning_cfg.checkpoint.reader import stored_weights
from lightning_cfg.reporting.weight_diff import diff_weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64, torch.bool])
@pytest.mark.parametrize(
    "layout", [torch.clone, torch.t, lambda t: t[2:], lambda t: t[:, ::2], torch.Tensor.to_sparse]
)
def test_diff_weights_any_layout_matches_whole_tensor_result(monkeypatch, dtype, layout):
    monkeypatch.setattr(stored_weights, "CHUNK_ELEMENT_COUNT", 7)
    old, new = (layout((3 * torch.randn(6, 5)).round().to(dtype)) for _ in range(2))
    torch.save({"w": old, "same": old.clone()}, "a.pt")
    save_file({"w": new.to_dense().contiguous(), "same": old.to_dense().contiguous()}, "b.safetensors")
    (moved,), unchanged, _ = diff_weights("a.pt", "b.safetensors")
    old, new = (side.to_dense().to(torch.complex128) for side in (old, new))
    assert moved[1:] == pytest.approx(
        (float((new - old).norm() / old.norm()), float((new - old).abs().max()))
    )
    assert unchanged == ["same"]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float8_e4m3fn, torch.float64, torch.int8, torch.uint16]
)
def test_diff_weights_any_dtype_measures_change(dtype):
    for name, values in {"a.pt": [3.0, 4.0], "b.pt": [3.0, 2.0]}.items():
        torch.save({"w": torch.tensor(values).to(dtype)}, name)
    assert diff_weights("a.pt", "b.pt").moved == [("w", pytest.approx(0.4), 2)]


def test_diff_weights_change_in_later_chunk_uses_whole_norm(monkeypatch):
    monkeypatch.setattr(stored_weights, "CHUNK_ELEMENT_COUNT", 2)
    torch.save({"w": torch.tensor([3.0, 0, 0, 0, 4])}, "a.pt")
    torch.save({"w": torch.tensor([3.0, 0, 0, 0, 5])}, "b.pt")
    assert diff_weights("a.pt", "b.pt").moved == [("w", pytest.approx(0.2), 1)]


def test_diff_weights_large_integers_compares_exactly():
    torch.save({"seed": torch.tensor(2**62), "wraps": torch.tensor(-128, dtype=torch.int8)}, "a.pt")
    torch.save({"seed": torch.tensor(2**62 + 1), "wraps": torch.tensor(127, dtype=torch.int8)}, "b.pt")
    assert [moved.largest for moved in diff_weights("a.pt", "b.pt").moved] == [1, 255]


def test_diff_weights_large_tensor_bounds_memory(monkeypatch):
    monkeypatch.setattr(stored_weights, "CHUNK_ELEMENT_COUNT", 10_000)
    for name in (1, 2):
        torch.save({"w": torch.full((2_000_000,), float(name))}, f"{name}.pt")
    tracemalloc.start()
    try:
        assert diff_weights("1.pt", "2.pt").moved[0].relative == pytest.approx(1)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_diff_weights_float4_decodes_both_nibbles():
    for name, pair in {"a.pt": 0x65, "b.pt": 0xC5}.items():  # (3, 4) and (3, -2)
        torch.save({"w": torch.tensor([pair], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, name)
    assert diff_weights("a.pt", "b.pt").moved == [("w", pytest.approx(1.2), 6)]
