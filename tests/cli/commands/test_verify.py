import shutil
from pathlib import Path

import fsspec
import torch
from safetensors.torch import save_file

from tests.reporting.example_runs import corrupt_weight


def get_results(result):
    return {entry["checkpoint"]: entry["result"] for entry in result.json}


def test_verify_directory_checks_every_checkpoint_below(runs, program):
    result = program("verify", "runs", "stock", "runs/base/last.ckpt")
    expected = {f"intact {path}" for path in Path().rglob("*.ckpt")}
    assert (result.status, set(result.lines), len(result.lines)) == (0, expected, len(expected))


def test_verify_flipped_bit_names_file_and_tensor(runs, program):
    corrupt_weight("runs/base/last.ckpt", "head.weight")
    result = program("verify", "runs", "--json")
    (corrupt,) = (entry for entry in result.json if entry["result"] != "intact")
    assert (result.status, corrupt["checkpoint"], corrupt["result"]) == (1, "runs/base/last.ckpt", "corrupt")
    assert "head.weight" in corrupt["message"] or "echo.weight" in corrupt["message"]


def test_verify_truncated_backup_is_corrupt(runs, program):
    Path("runs/base/last.ckpt.resumed").write_bytes(Path("runs/base/last.ckpt").read_bytes()[:5000])
    assert get_results(program("verify", "runs/base", "--json"))["runs/base/last.ckpt.resumed"] == "corrupt"


def test_verify_missing_file_is_unreadable_not_corrupt(runs, program):
    result = program("verify", "missing.ckpt", "runs/base/last.ckpt", "--json")
    assert result.status == 2
    assert get_results(result) == {"missing.ckpt": "unreadable", "runs/base/last.ckpt": "intact"}


def test_verify_file_without_checksums_is_unchecked(program):
    save_file({"weight": torch.ones(2)}, "a.safetensors")
    result = program("verify", "a.safetensors", "--json")
    assert (result.status, get_results(result)) == (0, {"a.safetensors": "unchecked"})


def test_verify_directory_without_checkpoints_fails(runs, program):
    shutil.rmtree("stock/version_0/checkpoints")
    result = program("verify", "stock/version_0")
    assert result.status == 2 and "no .ckpt file in or below stock/version_0" in result.err


def test_verify_url_checks_run(runs, program):
    filesystem = fsspec.filesystem("memory")
    filesystem.put("runs/base", "/verify/base", recursive=True)
    results = get_results(program("verify", "memory://verify", "--json"))
    filesystem.rm("/verify", recursive=True)
    assert results["memory://verify/base/last.ckpt"] == "intact"
