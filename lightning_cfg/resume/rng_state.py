"""Capture and restore the random number generators of one process."""

import ctypes
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

#: The state of each generator, by name. The values are comparable with ``==``.
type RandomState = dict[str, Any]

_DEVICE_TYPES = ("cuda", "mps")
_MT19937_STATE_BYTES = 625 * 4


def is_generator(value: object) -> bool:
    """Return whether ``value`` is a torch, NumPy or Python generator that has state."""
    return isinstance(
        value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random
    ) and not isinstance(value, random.SystemRandom)


class RandomSources:
    """The global generators of Python, NumPy, torch and one device, and any number of named generators."""

    def __init__(
        self, generators: Mapping[str, Any] | None = None, device: torch.device | None = None
    ) -> None:
        self._generators = {
            "python": random,
            "numpy": np.random,
            "torch": torch.default_generator,
            **(generators or {}),
        }
        self._device = device if device is not None and device.type in _DEVICE_TYPES else None
        self._numpy_cache: tuple[bytes, Any] = (b"", None)

    def capture_state(self) -> RandomState:
        """Return the state of every generator. Draws nothing, and initializes no other device."""
        state = {name: _get_state(generator) for name, generator in self._generators.items()}
        if device := self._device:
            state[device.type] = getattr(torch, device.type).get_rng_state(device).numpy().tobytes()
        return state

    def sample_state(self) -> RandomState:
        """Return the state of the host's generators in a third of the time of ``capture_state``.

        NumPy's cached Gaussian value may be stale, because consuming it does not advance the bit generator.
        """
        return {
            name: self._get_cached_numpy_state() if name == "numpy" else _get_state(generator)
            for name, generator in self._generators.items()
        }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Set the generators that ``state`` names. Any other generator keeps its state."""
        for name in self._generators.keys() & state.keys():
            try:
                _set_state(self._generators[name], state[name])
            except RuntimeError as error:
                raise ValueError(f"the state of the generator {name!r} is invalid: {error}") from error
        if (device := self._device) and device.type in state:
            getattr(torch, device.type).set_rng_state(_make_byte_tensor(state[device.type]), device)

    def _get_cached_numpy_state(self) -> Any:
        bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        if type(bit_generator) is not np.random.MT19937:
            return _get_state(np.random)
        content = ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_STATE_BYTES)
        if content != self._numpy_cache[0]:
            self._numpy_cache = content, _get_state(np.random)
        return self._numpy_cache[1]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _pack_arrays(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _pack_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_make_byte_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpack_arrays(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_unpack_arrays(state))
    else:
        generator.setstate(state)


def _pack_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _pack_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _unpack_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _unpack_arrays(value) for key, value in state.items()}
    return np.frombuffer(bytearray(state[1]), state[0]) if isinstance(state, tuple) else state


def _make_byte_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
