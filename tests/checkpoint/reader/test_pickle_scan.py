"""Skipping the opcodes of a tensor in one step accepts no harmful pickle."""

import io
import itertools
import pickle
import pickletools
import random
import re
import struct
from pathlib import Path

import pytest
import torch

from lightning_cfg.checkpoint.reader import pickle_scan
from lightning_cfg.checkpoint.reader.pickle_scan import _compile_tensor_matchers, sanitize_pickle
from tests.checkpoint.reader.fuzzing import get_open_result, make_archive, mutate_bytes, read_members


@pytest.fixture(scope="module")
def pickled():
    # The names push the memo past one byte, as in any real checkpoint.
    names = [f"name{number}" for number in range(260)]
    tensors = {str(rank): torch.zeros([2] * rank) for rank in range(7)}
    torch.save([names, torch.zeros(1), tensors, dict.fromkeys(tensors)], stream := io.BytesIO())
    return read_members(stream.getvalue())["data.pkl"]


def is_accepted(data):
    try:
        sanitize_pickle(data)
    except (LookupError, ValueError):
        return False
    return True


def find_tensor_matches(data):
    return [
        found
        for offset in range(len(data))
        for match in _compile_tensor_matchers(16)
        if (found := match(data, offset))
    ]


def test_tensor_matchers_any_rank_match(pickled):
    assert len(find_tensor_matches(pickled)) >= 2 * 6
    assert sanitize_pickle(pickled) == pickled


def test_sanitize_pickle_large_memo_index_in_tensor_is_rejected(pickled):
    start, end = find_tensor_matches(pickled)[-2].span()
    puts = [
        offset
        for code, _, offset in pickletools.genops(pickled)
        if code.name == "LONG_BINPUT" and start <= offset < end
    ]
    assert len(puts) == 8
    for offset, index in itertools.product(puts, [1 << 16, 1 << 30]):
        with pytest.raises(ValueError, match="memo of"):
            sanitize_pickle(pickled[: offset + 1] + struct.pack("<I", index) + pickled[offset + 5 :])


@pytest.mark.parametrize("position", [0, 1, 2])
def test_open_checkpoint_nested_tuple_in_tensor_is_rejected(pickled, position):
    """The scan counts these tuples as small, so nesting them would allow unbounded growth."""
    start, end = find_tensor_matches(pickled)[-1].span()
    opcodes = list(pickletools.genops(pickled))
    offset, length = [
        (offset, following - offset)
        for (code, _, offset), (_, _, following) in itertools.pairwise(opcodes)
        if code.name.endswith("BINGET") and start <= offset < end
    ][position]
    earlier = next(
        index
        for (code, _, _), (put, index, _) in itertools.pairwise(opcodes)
        if code.name == "TUPLE" and put.name == "LONG_BINPUT"
    )
    nested = pickled[:offset] + b"j" + struct.pack("<I", earlier) + pickled[offset + length :]
    storages = {f"data/{number}": bytes(4 << max(number - 1, 0)) for number in range(8)}
    Path("a.ckpt").write_bytes(make_archive(pickled, storages))
    assert "holds a list" in get_open_result("a.ckpt")
    Path("a.ckpt").write_bytes(make_archive(nested, storages))
    assert "malformed" in get_open_result("a.ckpt")


def test_sanitize_pickle_memoize_after_skipped_tensor_is_rejected(pickled):
    with pytest.raises(ValueError, match="unexpected opcode"):
        sanitize_pickle(pickled[:-1] + pickle.MEMOIZE + pickle.STOP)


def test_sanitize_pickle_with_matchers_accepts_no_more_than_without(pickled, monkeypatch):
    rng, start = random.Random(0), pickled.index(b"_rebuild_tensor")
    accepted = list(
        filter(is_accepted, (pickled[:start] + mutate_bytes(pickled[start:], rng) for _ in range(600)))
    )
    monkeypatch.setattr(pickle_scan, "_compile_tensor_matchers", lambda bits: [lambda data, offset: None] * 2)
    assert len(accepted) > 50
    for data in accepted:
        try:
            sanitize_pickle(data)
        except ValueError as error:  # The matchers round the memo limit up.
            assert int(re.search(r"memo of (\d+)", str(error))[1]) < 1 << 16
