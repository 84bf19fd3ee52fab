from itertools import batched, chain

from hypothesis import given
from hypothesis import strategies as st

from lightning_cfg.resume.consumed_samples import ConsumedSamples, split_samples


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 4))
def test_split_samples_any_count_gives_ranks_equal_batch_counts(sample_count, batch_size, world_size):
    ranks = [split_samples(range(sample_count), batch_size, rank, world_size) for rank in range(world_size)]
    batches = list(chain.from_iterable(ranks))
    assert len(set(map(len, ranks))) == 1
    assert all(0 < len(batch) <= batch_size + 1 for batch in batches)
    assert set(chain.from_iterable(batches)) == set(range(sample_count))
    assert sum(map(len, batches)) == (max(sample_count, world_size) if sample_count else 0)


@given(st.integers(2, 300), st.integers(0, 2))
def test_select_remaining_excludes_batches_after_saved_one(batch_count, unused_count):
    order = list(range(601, -1, -1))
    consumed, restored = ConsumedSamples(len(order)), ConsumedSamples(len(order))
    for indices in list(batched(order, 2, strict=True))[:batch_count]:
        consumed.add_batch(indices)
    assert restored.restore([consumed.encode(batch_count - unused_count)])
    assert restored.select_remaining([order]) == order[2 * (batch_count - unused_count) :]


def test_encode_indices_that_are_no_integers_returns_none():
    consumed = ConsumedSamples(4)
    consumed.add_batch(["first", "second"])
    assert consumed.encode(1) is None
