"""Every library's model reloads bit for bit in a new process, with the `trusted=` that the fit printed."""

import re

import pytest

from tests.support import ROOT
from tests.zoo.libraries import LIBRARY_MODELS
from tests.zoo.round_trip import run_round_trips

pytestmark = [pytest.mark.libraries, pytest.mark.slow]


@pytest.fixture(scope="module")
def round_trips(tmp_path_factory):
    return run_round_trips(LIBRARY_MODELS, tmp_path_factory.mktemp("libraries"), import_recorded_modules=True)


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_load_library_model_is_exact_with_recorded_trust(round_trips, name):
    round_trips.assert_exact(name)


def test_documented_table_lists_each_library_and_its_need_for_trust(round_trips):
    expected = {}
    for name in LIBRARY_MODELS:
        library = name.partition("/")[0]
        expected[library] = expected.get(library, False) or bool(round_trips.get_trusted(name))
    rows = re.findall(r"(?m)^\| `([\w-]+)` \|.*\| ([^|]+) \|$", (ROOT / "docs/libraries.md").read_text())
    assert {library: trusted != "none" for library, trusted in rows} == expected
