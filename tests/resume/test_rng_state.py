import random

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_cfg.resume.rng_state import RandomSources
from lightning_cfg.resume.state_codec import decode_state, encode_state
from tests.resume.support import seed_generators


def draw_numbers(generators):
    return (
        random.gauss(0, 1),
        np.random.normal(),
        torch.randn(1).item(),
        torch.rand(1, generator=generators["torch_generator"]).item(),
        *(generators[name].random() for name in ("pcg", "philox", "legacy", "mersenne")),
    )


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_restore_state_any_state_repeats_draws(seed, draw_count):
    seed_generators(seed)
    generators = {
        "torch_generator": torch.Generator().manual_seed(seed),
        "pcg": np.random.default_rng(seed),
        "philox": np.random.Generator(np.random.Philox(seed)),
        "legacy": np.random.RandomState(seed),
        "mersenne": random.Random(seed),
    }
    sources = RandomSources(generators)
    for _ in range(draw_count):
        draw_numbers(generators)
    state = encode_state(sources.capture_state())
    expected = [draw_numbers(generators) for _ in range(3)]
    sources.restore_state(decode_state(state))
    assert [draw_numbers(generators) for _ in range(3)] == expected


def test_sample_state_after_each_draw_equals_capture_state():
    sources = RandomSources()
    for _ in range(700):
        np.random.random()
        assert sources.sample_state() == sources.capture_state()
