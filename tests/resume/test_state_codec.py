import io
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

from lightning_cfg.resume import state_codec
from lightning_cfg.resume.state_codec import UnsupportedStateError, decode_state, encode_state

VALUES = [
    [None, True, 2**80, 0.1, "text", b"\x00\xff"],
    {"__type__": "tuple", "value": (1, frozenset({2}), {3})},
    {(1, 2): OrderedDict(b=1, a=Counter("aab"))},
    defaultdict(list, a=[deque([1, 2], maxlen=3)]),
    [np.float32(0.1), np.int64(3), np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), bool)],
    [
        torch.tensor(0.1, dtype=torch.bfloat16),
        torch.ones(0, 2),
        torch.arange(9000)[::2],
        torch.ones(1).expand(3),
    ],
]


@pytest.mark.parametrize("value", VALUES)
def test_decode_state_after_restricted_load_returns_equal_value(value):
    torch.save(encode_state(value), stream := io.BytesIO())
    stream.seek(0)
    assert repr(decode_state(torch.load(stream, weights_only=True))) == repr(value)


@pytest.mark.parametrize(
    ("value", "reason"),
    [([object()], "object"), (torch.nn.Parameter(torch.ones(1)), "Parameter"), ([0.5] * 200, "larger")],
)
def test_encode_state_unsupported_value_raises(value, reason, monkeypatch):
    monkeypatch.setattr(state_codec, "MAX_STATE_BYTES", 1000)
    with pytest.raises(UnsupportedStateError, match=reason):
        encode_state(value)


def test_encode_state_cyclic_list_raises():
    value = []
    value.append(value)
    with pytest.raises(UnsupportedStateError, match="nested"):
        encode_state(value)
