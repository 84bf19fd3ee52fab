"""Classes for graphs to name."""

import collections
import dataclasses
import enum
from typing import NamedTuple

from torch import nn

calls = []
MISSING = sentinel("MISSING")


def record_call(*args, **kwargs):
    """Stands for any function outside the trust rule."""
    calls.append((args, kwargs))


class Lazy:
    """Stands for an object that imports or connects when it is first touched."""

    def __getattr__(self, name):
        record_call(name)
        raise AttributeError(name)


lazy = Lazy()


class Colour(enum.Enum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: object


@dataclasses.dataclass
class Settings:
    rate: float
    extra: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


@dataclasses.dataclass
class Doubling:
    size: int

    def __post_init__(self):
        self.size *= 2


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(items)
        self.tag = tag


class Resolving(dict):
    def __getitem__(self, key):
        return record_call(key)


class Ordered(collections.OrderedDict):
    def __init__(self, required):
        super().__init__(b=required, a=2)


class Unknown:
    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return type(other) is type(self) and other.size == self.size


class Slotted:
    __slots__ = ("size",)

    def __init__(self, size):
        self.size = size

    __eq__ = Unknown.__eq__


class Restoring(nn.Module):
    def __setstate__(self, state):
        record_call()
        super().__setstate__(state)


class Constructing(nn.Module):
    def __init__(self):
        super().__init__()
        record_call()
