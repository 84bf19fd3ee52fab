import enum
from pathlib import PurePosixPath

from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg.utils.plain_data import to_plain_data

Mode = enum.Enum("Mode", "FAST")
SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=3)


@given(st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(SCALARS, items), max_leaves=8))
def test_to_plain_data_plain_value_is_unchanged(value):
    assert to_plain_data(value) == value


def test_to_plain_data_objects_are_converted():
    value = frozendict({(1, 2): (PurePosixPath("a/b"), Mode.FAST, 1j)})
    assert to_plain_data(value, repr) == {"(1, 2)": ["a/b", "FAST", "1j"]}


def test_to_plain_data_preprocess_limits_depth():
    assert to_plain_data([[[1]], 2], preprocess=lambda item, depth: item if depth < 2 else "...") == [
        ["..."],
        2,
    ]
