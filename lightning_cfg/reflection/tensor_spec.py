"""The stored description of a tensor. Imports no torch."""

import re
from typing import NamedTuple, Self

from lightning_cfg.errors import GraphError

#: The child of a tensor node that holds the hooks on its gradient.
GRADIENT_HOOKS = "_backward_hooks"

_SPEC_PATTERN = re.compile(
    r"(\w+)\[(\?|(?:\d{1,18}(?:, ?\d{1,18})*)?)\](?: (trainable|frozen|requires_grad))?"
)


class TensorSpec(NamedTuple):
    """The head of a tensor node, written as ``float32[3,4] trainable``."""

    dtype: str
    #: None for a lazy parameter or buffer.
    shape: tuple[int, ...] | None
    #: ``trainable`` or ``frozen`` for a parameter; ``requires_grad`` or empty for any other tensor.
    mode: str

    def __str__(self) -> str:
        sizes = "?" if self.shape is None else ",".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}] {self.mode}".rstrip()

    @property
    def is_parameter(self) -> bool:
        return self.mode in ("trainable", "frozen")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the text that ``str(spec)`` returns."""
        match = _SPEC_PATTERN.fullmatch(text)
        if match is None:
            raise GraphError(
                f"Invalid tensor description {text!r}: expected the form 'float32[3,4] trainable'."
            )
        dtype, sizes, mode = match.groups("")
        return cls(dtype, None if sizes == "?" else tuple(map(int, filter(None, sizes.split(",")))), mode)
