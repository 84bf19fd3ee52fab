"""Unpickle without importing or calling anything that the pickle names."""

import io
import pickle
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import Counter, OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lightning_cfg.checkpoint.reader.byte_source import ByteRange, CorruptionError, UnsupportedContentError
from lightning_cfg.checkpoint.reader.pickle_scan import MAX_KEY_SIZE, sanitize_pickle
from lightning_cfg.checkpoint.reader.stored_values import StandIn, StoredStorage
from lightning_cfg.checkpoint.reader.tensor_rebuilders import TENSOR_REBUILDERS

MAX_PICKLE_BYTES = 1 << 30
MAX_NAMES = 20_000
MAX_NAME_LENGTH = 1000


def read_pickle(byte_range: ByteRange) -> bytes:
    """Read and verify a pickle of at most ``MAX_PICKLE_BYTES``."""
    if byte_range.size > MAX_PICKLE_BYTES:
        raise UnsupportedContentError(
            f"besides its tensors it holds {byte_range.size:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}. "
            "Store large arrays as tensors."
        )
    try:
        return byte_range.read()
    except CorruptionError as error:
        raise CorruptionError(f"the data outside its tensors is corrupt: {error}") from None


def unpickle(data: bytes, load_storage: Callable[[Any], StoredStorage] | None = None) -> Any:
    """Return the pickled value, with ``StoredTensor`` for tensors and ``StandIn`` for other objects."""
    try:
        unpickler = _RestrictedUnpickler(sanitize_pickle(data))
    except LookupError:
        raise ValueError("its pickle ends early, or has an invalid reference") from None
    if load_storage is not None:
        unpickler.persistent_load = load_storage  # type: ignore[method-assign]
    value = unpickler.load()
    for mapping in filter(vars, unpickler.mappings):
        if any(hasattr(type(mapping), name) for name in vars(mapping)):
            raise ValueError("it replaces a method of a dictionary")
    # The placeholders keep the unpickler alive, so release what the value does not need.
    unpickler.memo.clear()
    unpickler.mappings.clear()
    return value


class _GlobalPlaceholder(StandIn, type):
    """The placeholder for a global name. It is a class, because NEWOBJ accepts nothing else."""

    def __new__(cls, name: str, call: Callable[..., Any]) -> "_GlobalPlaceholder":
        def create_instance(_: type, /, *args: Any, **kwargs: Any) -> StandIn:
            return StandIn(name, args, kwargs, is_uninitialized=True)

        return type.__new__(cls, "StandIn", (), {"__new__": create_instance, "call": staticmethod(call)})

    def __init__(cls, name: str, call: Callable[..., Any]) -> None:
        StandIn.__init__(cls, name)

    __call__ = property(attrgetter("call"))  # Saves two Python calls for each tensor.


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, data: bytearray) -> None:
        # Without the buffer's `peek`, every opcode would cost a call to `read`.
        super().__init__(io.BufferedReader(io.BytesIO(data)))
        self.names: dict[str, _GlobalPlaceholder] = {}
        self.mappings: list[dict[Any, Any]] = []
        # A few bytes can copy a large memoized value, so the total size of the copies is limited.
        self.copy_budget = 8 * len(data)
        self.builders: dict[str, Callable[..., Any]] = {
            **TENSOR_REBUILDERS,
            "_codecs.encode": self._encode_bytes,
            "builtins.bytearray": lambda data=b"": bytearray(self._charge_copy(data, bytes)),
            "builtins.bytes": lambda: b"",
            "builtins.complex": lambda real, imaginary: complex(real, imaginary),
            "builtins.frozenset": lambda members=(): frozenset(self._check_keys(members)),
            "builtins.getattr": self._get_attribute,
            "builtins.set": lambda members=(): set(self._check_keys(members)),
            "collections.Counter": lambda counts: self._track_mapping(
                Counter(self._charge_copy(counts, dict))
            ),
            "collections.OrderedDict": lambda: self._track_mapping(OrderedDict()),
        }

    def find_class(self, module: str, name: str, /) -> _GlobalPlaceholder:
        # Under protocol 2, which torch.save uses, pickle writes old names such as `__builtin__.set`.
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        return self._get_global(f"{module}.{name}")

    def _get_global(self, name: str) -> _GlobalPlaceholder:
        if name not in self.names:
            if len(self.names) >= MAX_NAMES or len(name) > MAX_NAME_LENGTH:
                raise ValueError(f"it has over {MAX_NAMES} names, or one over {MAX_NAME_LENGTH} characters")
            call = self.builders.get(name) or (lambda *args: StandIn(name, self._charge_copy(args, tuple)))
            self.names[name] = _GlobalPlaceholder(name, call)
        return self.names[name]

    def _get_attribute(self, owner: Any, name: Any) -> StandIn:
        """Resolve ``getattr``, through which protocol 2 names a nested class."""
        if isinstance(owner, _GlobalPlaceholder) and isinstance(name, str):
            return self._get_global(f"{owner.name}.{name}")
        return StandIn("builtins.getattr", (owner, name))

    def _encode_bytes(self, text: Any, encoding: Any) -> bytes:
        if encoding != "latin1":  # Looking up a codec imports a module.
            raise ValueError("it holds bytes in an encoding that pickle does not write")
        return str.encode(self._charge_copy(text, str), "latin1")

    def _track_mapping(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        self.mappings.append(mapping)
        return mapping

    def _check_keys(self, members: Any) -> list[Any]:
        for member in members:
            pending = [member]
            for value in pending:
                if type(value) in (tuple, frozenset):
                    pending += value
                if len(pending) > MAX_KEY_SIZE:
                    raise ValueError(f"a key is a tuple of more than {MAX_KEY_SIZE} values")
        return list(self._charge_copy(members, list | tuple))

    def _charge_copy(self, value: Any, expected_type: Any) -> Any:
        if not isinstance(value, expected_type):
            raise ValueError(f"it builds a container from a value of type {type(value).__name__}")
        self.copy_budget -= len(value)
        if self.copy_budget < 0:
            raise ValueError("it expands to many times its size")
        return value
