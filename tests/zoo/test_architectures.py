"""Every architecture reloads bit for bit in a new process, offline and without `trusted=`."""

import fiddle
import pytest
import torch
from fiddle.experimental import serialization

import lightning_cfg as lc
from tests.zoo.architectures import ZOO
from tests.zoo.round_trip import run_round_trips

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def round_trips(tmp_path_factory):
    return run_round_trips(ZOO, tmp_path_factory.mktemp("architectures"), import_recorded_modules=False)


@pytest.mark.parametrize("name", ZOO)
def test_load_architecture_is_exact_without_trust(round_trips, name):
    round_trips.assert_exact(name)
    assert round_trips.get_trusted(name) == []


@pytest.mark.parametrize("name", ZOO)
def test_snapshot_yaml_and_fiddle_files_build_same_graph(round_trips, name):
    snapshot = round_trips.get_directory(name) / "snapshots" / "0"
    from_yaml = lc.from_yaml(snapshot / "model.yaml")
    from_fiddle = fiddle.build(serialization.load_json((snapshot / "model.fiddle.json").read_text()))
    assert lc.to_yaml(from_yaml, data={}) == (snapshot / "model.yaml").read_text()
    assert lc.to_yaml(from_fiddle, data={}) == (snapshot / "model.yaml").read_text()
    assert all(torch.nn.parameter.is_lazy(p) or p.is_meta for p in from_fiddle.parameters())
