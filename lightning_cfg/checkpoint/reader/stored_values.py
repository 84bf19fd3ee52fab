"""Placeholders for the tensors and objects of a file. They hold no tensor data and run no code."""

import math
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Protocol

from lightning_cfg.checkpoint.reader.byte_source import READ_CHUNK_BYTES, ByteRange, CorruptionError

MAX_DIMENSIONS = 64

_DTYPES_BY_BITS = {
    2: "quint2x4",
    4: "quint4x2",
    16: "float16 bfloat16 int16 uint16 bits16",
    32: "float32 int32 uint32 qint32 complex32 bcomplex32",
    64: "float64 int64 uint64 complex64",
    128: "complex128",
}
_BITS_BY_DTYPE = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes.split()}


def get_item_bits(dtype: str) -> int:
    """Return the number of bits of one element."""
    return _BITS_BY_DTYPE.get(dtype, 8)


def get_item_size(dtype: str) -> int:
    """Return the number of bytes of one element, rounded up like ``torch.dtype.itemsize``."""
    return max(get_item_bits(dtype) // 8, 1)


def parse_dimensions(value: Any) -> tuple[int, ...]:
    """Validate a shape, strides or offsets from a file, and return them as a tuple."""
    if type(value) is StandIn and value.name == "torch.Size" and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or len(value) > MAX_DIMENSIONS:
        raise ValueError("a tensor has an invalid shape")
    for number in value:
        if type(number) is not int or not 0 <= number < 1 << 63:
            raise ValueError("a tensor has a size, stride or offset that is out of range")
    return tuple(value)


class StorageContainer(Protocol):
    """A file that holds storages by name."""

    def locate_member(self, name: str) -> ByteRange:
        """Return the bytes of the storage ``name``. This can cost a read."""

    def describe_member(self, name: str) -> str:
        """Return the location of the storage ``name``, for an error message."""


class _Immutable:
    """Rejects pickle's BUILD opcode, with which a file could change a validated placeholder."""

    __slots__ = ()

    def __setstate__(self, state: object) -> NoReturn:
        raise ValueError("the pickle sets the state of a tensor placeholder")

    def __deepcopy__(self, memo: object) -> Any:
        return self


@dataclass(unsafe_hash=True, slots=True)
class StoredStorage(_Immutable):
    """The bytes that tensors view. Its methods raise ``CorruptStorageError``."""

    key: str
    dtype: str = field(compare=False)
    nbytes: int
    container: StorageContainer = field(repr=False)

    def locate_bytes(self) -> ByteRange:
        """Return the byte range of the storage."""
        try:
            return self.container.locate_member(self.key)
        except CorruptionError as error:
            raise CorruptStorageError(self, str(error)) from None

    def check_checksum(self, byte_range: ByteRange, actual_checksum: int) -> None:
        """Compare the CRC-32 of the bytes that were read from ``byte_range`` with the recorded one."""
        try:
            byte_range.check_checksum(actual_checksum)
        except CorruptionError as error:
            raise self._make_checksum_error(error) from None

    def iter_chunks(self, chunk_size: int = READ_CHUNK_BYTES) -> Iterator[bytearray]:
        """Yield the verified bytes in a reused buffer."""
        byte_range = self.locate_bytes()
        try:
            yield from byte_range.iter_chunks(chunk_size)
        except CorruptionError as error:
            raise self._make_checksum_error(error) from None

    def _make_checksum_error(self, error: CorruptionError) -> "CorruptStorageError":
        return CorruptStorageError(self, f"in {self.container.describe_member(self.key)}, {error}")


class CorruptStorageError(CorruptionError):
    """The bytes of ``storage`` are missing or altered. ``CheckpointFile`` adds the names of its tensors."""

    def __init__(self, storage: StoredStorage, message: str) -> None:
        super().__init__(message)
        self.storage = storage


@dataclass(unsafe_hash=True, slots=True, repr=False)
class StoredTensor(_Immutable):
    """A tensor in a file. Equal instances view the same bytes in the same way, as tied weights do.

    ``kind`` determines the content of ``parts``:

    - ``dense``: the names of lazy flags (``conj``, ``neg``)
    - ``meta``: nothing, and there is no storage
    - ``quantized``: the name of the scheme, and its parameters
    - ``sparse``: the name of the layout, whether it is coalesced, then the index and value tensors
    - ``sharded``: the chunks
    - ``subclass``: the name of the class, and the call that would rebuild the tensor
    """

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...] = ()
    offset: int = 0
    storage: StoredStorage | None = None
    requires_grad: bool = False
    kind: Literal["dense", "meta", "quantized", "sparse", "sharded", "subclass"] = "dense"
    parts: tuple[Any, ...] = ()
    is_parameter: bool = False
    attributes: Any = field(default=None, compare=False)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements in a dense layout."""
        return -(-self.numel * get_item_bits(self.dtype) // 8)

    def __repr__(self) -> str:
        return f"tensor({self.dtype}, {list(self.shape)})"


class StandIn:
    """A placeholder for an object that a file names. The object was neither imported nor constructed.

    Attributes:
        name: The dotted name of the class, function or constant.
        args: The positional arguments of the call, or None for a reference without a call.
        kwargs: The keyword arguments of the call.
        is_uninitialized: Whether the arguments are for ``__new__``, so that ``__init__`` would not run.
        state: The argument of ``__setstate__``.
        items: The entries of a mapping.
        elements: The elements of a list or a set.
    """

    def __init__(
        self,
        name: str,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        *,
        is_uninitialized: bool = False,
    ) -> None:
        self.name = name
        self.args = args
        self.kwargs = kwargs or {}
        self.is_uninitialized = is_uninitialized
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.elements: list[Any] = []

    def __repr__(self) -> str:
        return _BoundedRepr().repr(self)

    def __deepcopy__(self, memo: object) -> "StandIn":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"Cannot pickle the placeholder that was read instead of a {self.name}.")

    # The unpickler fills an object through the methods below.

    def __call__(self, *args: Any) -> Any:
        return StandIn("operator.call", (self, *args))

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        """Append to ``elements``."""
        self.elements.extend(elements)


class ValuePath:
    """The position of a value in a file, as a linked list, so that a deep file costs linear time."""

    __slots__ = ("key", "parent")

    def __init__(self, parent: "ValuePath | None" = None, key: object = None) -> None:
        self.parent = parent
        self.key = key

    def __str__(self) -> str:
        keys, path = [], self
        while path.parent is not None:
            keys.append(path.key if isinstance(path.key, str) else _BoundedRepr().repr(path.key))
            path = path.parent
        return ".".join(reversed(keys))[:300]


def iter_placeholders(root: Any) -> Iterator[tuple[ValuePath, StandIn | StoredStorage | StoredTensor]]:
    """Yield each placeholder object below ``root`` once, in file order, with its first path."""
    visited: set[int] = set()
    pending: list[tuple[ValuePath, Any]] = [(ValuePath(), root)]
    while pending:
        path, value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, _PLACEHOLDER_TYPES):
            yield path, value
        if type(value) is StoredTensor and not value.parts and value.attributes is None:  # The common case.
            pending.append((path, value.storage))
        elif type(value) is not StoredStorage:
            children = _iter_children(value, path)
            pending += reversed([child for child in children if isinstance(child[1], _TRAVERSED_TYPES)])


def _iter_children(value: Any, path: ValuePath) -> Iterator[tuple[ValuePath, Any]]:
    unnamed_children: Iterable[Any] = ()
    if isinstance(value, StoredTensor):
        unnamed_children = (value.storage, value.parts, value.attributes)
    elif isinstance(value, StandIn):
        unnamed_children = (value.args, value.kwargs, value.state, value.items, value.elements)
    elif isinstance(value, dict):
        yield from ((ValuePath(path, key), item) for key, item in value.items())
        unnamed_children = (*value, getattr(value, "__dict__", None))
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((ValuePath(path, index), item) for index, item in enumerate(value))
    yield from ((path, child) for child in unnamed_children)


_PLACEHOLDER_TYPES = (StandIn, StoredStorage, StoredTensor)
_TRAVERSED_TYPES = (dict, list, tuple, set, frozenset, *_PLACEHOLDER_TYPES)


class _BoundedRepr(reprlib.Repr):
    """A ``repr`` that is bounded in length and time, also for cyclic and shared values."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 5
        self.maxstring = self.maxother = 200
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = 16
        self._remaining_values = 200

    def repr1(self, x: Any, level: int) -> str:
        self._remaining_values -= 1
        if self._remaining_values < 0:
            return "..."
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        if isinstance(x, int) and x.bit_length() > 1000:
            return f"<an integer of {x.bit_length()} bits>"
        if not isinstance(x, StandIn):
            return super().repr1(x, level)
        if x.args is None:
            return x.name
        if level <= 0:
            return f"{x.name}(...)"
        parts = [*x.args[: self.maxtuple], *filter(None, (x.kwargs, x.items, x.elements, x.state))]
        return f"{x.name}({', '.join(self.repr1(part, level - 1) for part in parts)})"
