"""Large attributes: exact round trips, one encoding per fit, and one copy per run directory."""

import tracemalloc
from pathlib import Path

import fiddle as fdl
import numpy as np
import pytest
import torch
from fiddle.experimental import serialization
from torch import nn

import lightning_cfg as lc
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.snapshot.blob_cache import BlobCache
from lightning_cfg.snapshot.model_record import serialize_model
from tests.snapshot.support import fit_with_snapshot, read_snapshot_bytes
from tests.support import Regressor, make_loader, make_trainer

ITEM_COUNT = 20_000


def make_large_values():
    matrix = np.arange(300_000, dtype=np.float32).reshape(1000, 300)
    return {
        "matrix": matrix,
        "transposed": matrix.T,
        "strided": np.arange(400_000)[::2],
        "records": np.zeros(100_000, np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True)),
        "vocabulary": {f"word\ud800{index}": index for index in range(ITEM_COUNT)},
        "merges": {(str(index), index): (1.0, True, None) for index in range(ITEM_COUNT)},
        "numbers": tuple([1, 1.0, True, -0.0, float("inf"), 2**100] * ITEM_COUNT),
        "text": "\u00e9" * 1_100_000,
        "content": bytes(range(256)) * 5000,
    }


def assert_same_values(actual, expected):
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            is_equal = actual[name].dtype == value.dtype and np.array_equal(actual[name], value)
        else:
            is_equal = repr(actual[name]) == repr(value)
        assert is_equal, name


@pytest.mark.slow
def test_load_large_values_round_trip_in_every_file():
    model = Regressor()
    model.values = make_large_values()
    fit_with_snapshot(model)
    stored_values = torch.load("run/last.ckpt")["lightning_cfg"]["data"].values()
    assert {type(value) for value in stored_values} == {torch.Tensor}
    fiddle_config = serialization.load_json(Path("run/snapshots/0/model.fiddle.json").read_text())
    for loaded in (lc.load("run"), lc.from_yaml("run/snapshots/0/model.yaml"), fdl.build(fiddle_config)):
        assert_same_values(loaded.values, model.values)
    assert_same_values(lc.load("run", map_location="meta").values, model.values)


def test_snapshot_unchanged_array_is_written_once():
    model = Regressor()
    model.table = np.ones(1 << 18)
    fit_with_snapshot(model)
    fit_with_snapshot(model, ckpt_path="run/last.ckpt", max_epochs=2)
    assert len(read_snapshot_bytes()) < 1.1 * model.table.nbytes
    assert np.array_equal(lc.from_yaml("run/snapshots/1/model.yaml").table, model.table)


def test_snapshot_large_array_is_not_copied_by_recording():
    def fit_model(model, directory):
        make_trainer(*lc.default_callbacks({"checkpoint": {"dir": directory}})).fit(model, make_loader())

    fit_model(Regressor(), "imports")
    model = Regressor()
    model.table = np.ones(1 << 22)
    tracemalloc.start()
    try:
        fit_model(model, "run")
        assert tracemalloc.get_traced_memory()[1] < model.table.nbytes / 2
    finally:
        tracemalloc.stop()


def test_serialize_model_unchanged_value_reuses_encoding():
    module, cache = nn.Identity(), BlobCache()
    module.vocabulary = {str(index): index for index in range(ITEM_COUNT)}

    def encode_vocabulary():
        return serialize_model(module, Redactor(), blob_cache=cache).data["vocabulary",]

    first = encode_vocabulary()
    assert encode_vocabulary() is first
    module.vocabulary["1"] = 1.0
    assert b"[0,1.0,2," in encode_vocabulary().numpy().tobytes()


def test_checkpoint_secret_in_large_value_is_redacted():
    model, secret = Regressor(), "Zx81kQ0aLm27Pq93Rt45Uv"
    model.words, model.other_words = [secret] * ITEM_COUNT, ["word"] * ITEM_COUNT
    fit_with_snapshot(model, cfg={"api_key": secret}, max_epochs=2)
    assert secret.encode() not in Path("run/last.ckpt").read_bytes() + read_snapshot_bytes()
    with pytest.warns(lc.LightningCfgWarning, match=r"words \(a secret\)"):
        assert lc.load("run").other_words == model.other_words
