import warnings

import pytest


@pytest.fixture(autouse=True)
def ignore_expected_warnings():
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "The dirpath has changed")
    warnings.filterwarnings("ignore", "You defined a `validation_step` but have no")
    warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
    warnings.filterwarnings(
        "ignore", r"(?s)load\(\) cannot rebuild this model .* is defined inside a function"
    )
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded, use of fork")
