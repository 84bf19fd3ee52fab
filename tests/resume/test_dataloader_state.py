"""The position in the training data, and what happens where it cannot be restored exactly."""

import itertools
import random
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_cfg.errors import ResumeError
from tests.resume.interruptions import (
    LOADERS,
    SAMPLE_COUNT,
    WORKERS,
    AugmentedDataset,
    SampleRecorder,
    check_interrupted_run,
    get_inexact_reasons,
    make_map_loader,
    make_sample,
    run_training,
)


class UnseededStream(IterableDataset):
    def __iter__(self):
        return map(make_sample, random.SystemRandom().sample(range(10**6), SAMPLE_COUNT))


class UnseededSampler:
    def __len__(self):
        return SAMPLE_COUNT

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(SAMPLE_COUNT), SAMPLE_COUNT))


def run_attempts(*attempts):
    """Run one epoch in attempts, each an interruption and a loader factory, and return the samples."""
    recorder = SampleRecorder()
    for interruption, make_loader in attempts:
        options = {"make_callbacks": lambda: [recorder], "resume": {"strict": False}, "max_epochs": 1}
        run_training("run", interruption, make_loader, **options)
    return recorder.samples


def test_resume_map_style_dataset_loads_no_consumed_sample():
    loaded_indices = []

    class LoggingDataset(AugmentedDataset):
        def __getitem__(self, index):
            loaded_indices.append(index)
            return super().__getitem__(index)

    def make_loader():
        return DataLoader(LoggingDataset(), batch_size=2, shuffle=True)

    assert run_attempts((("sigterm", 4), make_loader), ((), make_loader)) == loaded_indices
    assert sorted(loaded_indices) == list(range(SAMPLE_COUNT))


@pytest.mark.slow
@pytest.mark.parametrize("loader_name", ["shuffled", "custom", "stream"])
def test_resume_persistent_workers_with_limited_epochs_is_exact(loader_name):
    make_loader = partial(LOADERS[loader_name], **WORKERS["persistent"])
    interruptions = [("sigterm", 1), ("sigterm", 3), ("sigterm", 4), ("crash", 7)]
    check_interrupted_run(interruptions, make_loader=make_loader, limit_train_batches=3)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_resume_workers_of_any_start_method_is_exact(start_method):
    workers = {"num_workers": 1, "multiprocessing_context": start_method, "persistent_workers": True}
    check_interrupted_run([("sigterm", 9)], make_loader=partial(LOADERS["shuffled"], **workers), max_epochs=2)


def test_resume_endless_generator_continues_across_epochs(capsys):
    def make_loader():
        return (make_sample(index) for index in itertools.count())

    check_interrupted_run([("sigterm", 2), ("crash", 5)], make_loader=make_loader, limit_train_batches=4)
    assert "Replaying 2 batches" in capsys.readouterr().err


def test_resume_loader_with_own_state_is_exact():
    class CountingLoader:
        def __init__(self):
            self.index = 0

        def __iter__(self):
            while self.index < 6:
                self.index += 1
                yield make_sample(self.index)
            self.index = 0

        def state_dict(self):
            return {"index": self.index}

        def load_state_dict(self, state):
            self.index = state["index"]

    check_interrupted_run([("sigterm", 2), ("sigterm", 6), ("exception", 9)], make_loader=CountingLoader)


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_resume_other_batch_size_trains_on_each_sample_once(batch_size, capsys):
    resized = partial(make_map_loader, 20, shuffle=True, batch_size=batch_size)
    first = partial(make_map_loader, 20, shuffle=True)
    samples = run_attempts((("sigterm", 2), first), (("sigterm", 3), resized), ((), resized))
    assert sorted(samples) == list(range(20))
    assert "batch_size: 2 ->" in capsys.readouterr().out.partition("Not exact")[2]
    assert get_inexact_reasons("run").keys() == {"data_order"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        (WORKERS["forked"], {}, "workers"),
        ({**WORKERS["forked"], "in_order": False}, {**WORKERS["forked"], "in_order": False}, "data_order"),
    ],
)
def test_resume_other_workers_trains_on_each_sample_once(first, second, code):
    make_first, make_second = (partial(LOADERS["shuffled"], **options) for options in (first, second))
    samples = run_attempts((("sigterm", 3), make_first))
    with pytest.raises(ResumeError, match=rf"inexact\.{code}"):
        run_training("run", (), make_second, max_epochs=1)
    assert sorted(samples + run_attempts(((), make_second))) == list(range(SAMPLE_COUNT))
    assert get_inexact_reasons("run").keys() == {code}


def test_resume_unreproducible_sampler_trains_on_each_sample_once():
    def make_loader():
        return make_map_loader(sampler=UnseededSampler())

    samples = run_attempts((("sigterm", 3), make_loader), ((), make_loader))
    assert sorted(samples) == list(range(SAMPLE_COUNT))


def test_resume_unreproducible_stream_is_refused_under_strict():
    make_loader = partial(DataLoader, UnseededStream(), batch_size=2)
    run_training("run", ("sigterm", 3), make_loader)
    with pytest.raises(ResumeError, match=r"inexact\.data_position"):
        run_training("run", (), make_loader)


def test_resume_stream_with_other_batch_size_skips_consumed_samples():
    class Counter(IterableDataset):
        def __iter__(self):
            return (torch.full((4,), float(index)) for index in range(SAMPLE_COUNT))

    attempts = [(("sigterm", 3), partial(DataLoader, Counter(), 2)), ((), partial(DataLoader, Counter(), 3))]
    assert run_attempts(*attempts) == list(range(SAMPLE_COUNT))
