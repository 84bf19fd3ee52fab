import pytest
import torch
from omegaconf import OmegaConf

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError, GraphError


def test_read_snapshot_omegaconf_is_redacted_data():
    config = OmegaConf.create({"api_key": "hunter22", "sizes": [1, 2]})
    expected = {"api_key": "<redacted>", "sizes": [1, 2]}
    for saved, read in ((config, expected), ({"cfg": config}, {"cfg": expected})):
        torch.save({"hyper_parameters": saved}, "stock.ckpt")
        assert lc.read_snapshot("stock.ckpt").hyper_parameters == read


def test_readers_none_path_raises():
    for read in (lc.load, lc.read_snapshot, lc.from_yaml):
        with pytest.raises((CheckpointError, GraphError), match="got None"):
            read(None)


@pytest.mark.parametrize("version", [1, 2])
def test_read_snapshot_supported_format_is_read(version):
    torch.save({"lightning_cfg": {"format": version, "config": {"lr": 1}}}, "a.ckpt")
    record = lc.read_snapshot("a.ckpt")
    assert (record.format_version, record.config) == (version, {"lr": 1})


@pytest.mark.parametrize(("entry", "message"), [({"format": 3}, "format 3.*up to 2"), ([], "damaged")])
def test_read_snapshot_newer_or_invalid_format_raises(entry, message):
    torch.save({"lightning_cfg": entry}, "a.ckpt")
    with pytest.raises(CheckpointError, match=message):
        lc.read_snapshot("a.ckpt")
