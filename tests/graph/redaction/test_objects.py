import argparse
import collections
import dataclasses
import pickle
import threading
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from lightning_cfg.graph.redaction.objects import redact_object
from lightning_cfg.graph.redaction.redactor import Redactor

Login = collections.namedtuple("Login", "mode password")


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenLogin:
    mode: str
    password: str


class ValidatedLogin:
    def __init__(self):
        self.password = "test"

    def __setstate__(self, state):
        raise ValueError(state["password"])


FACTORIES = [dict, collections.OrderedDict, argparse.Namespace, FrozenLogin, Login]


@pytest.mark.parametrize("factory", [*FACTORIES, lambda **members: OmegaConf.create(members)])
def test_redact_object_container_keeps_type_and_original(factory):
    original = factory(mode="test", password="test")
    assert redact_object({"login": original}, Redactor())["login"] == factory(
        mode="test", password="<redacted>"
    )
    assert original == factory(mode="test", password="test")


def test_redact_object_omegaconf_section_redacts_pickled_parent():
    config = OmegaConf.create({"db": {"password": "sunshine"}, "model": {"lr": 0.1, "rate": "${model.lr}"}})
    redacted = redact_object(config.model, Redactor())
    assert b"sunshine" in pickle.dumps(config.model)
    assert b"sunshine" not in pickle.dumps(redacted)
    assert redacted.rate == 0.1


def test_redact_object_without_secret_returns_same_object():
    original = {"layer": torch.nn.Linear(1, 1), "path": Path("a"), "lock": threading.Lock(), "token": "mean"}
    assert redact_object(original, Redactor()) is original


def test_redact_object_with_cycle_keeps_sharing():
    layer = torch.nn.Linear(1, 1)
    layer.api_key, layer.owners = "sunshine", []
    original = argparse.Namespace(first=layer, second=layer, sizes=[1])
    layer.owners.append(original)
    redacted = redact_object(original, Redactor())
    assert (redacted.first.api_key, layer.api_key) == ("<redacted>", "sunshine")
    assert redacted.first is redacted.second and redacted.first.owners[0] is redacted
    assert redacted.sizes is original.sizes and redacted.first.weight is layer.weight


def test_redact_object_rejected_state_replaces_object():
    assert redact_object([ValidatedLogin(), 1], Redactor()) == ["<redacted>", 1]
