"""Today's graph, spelled as the first release stored it."""

import hashlib
import threading
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from lightning_cfg.graph.format_1 import to_format_1
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.nodes import Graph
from lightning_cfg.graph.serializer import serialize


class Model(nn.Module):
    def __init__(self, scale=2):
        super().__init__()
        self.steps = [lambda x: x + 1, lambda x: x - 1, lambda x: x + 1, lambda x: [y * scale for y in x[1:]]]
        self.values = [Path("data"), np.ones((600, 500)), threading.Lock(), self.make_function()]

    def make_function(self):
        return lambda x: x


# The hashes of the documents that the first release wrote for `Model`.
@pytest.mark.parametrize(
    ("python_version", "expected_hash"), [("3.11.9", "d9de7b75db32be35"), ("3.13.1", "27b97b5c3e0a6c64")]
)
def test_to_format_1_version_dependent_values_equal_stored_document(python_version, expected_hash):
    root = to_format_1(serialize(Model(), external=True, weights=True), python_version)
    assert hashlib.sha256(dump_document(Graph(root)).encode()).hexdigest()[:16] == expected_hash
