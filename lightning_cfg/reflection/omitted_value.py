"""The placeholder for an omitted value that the model's inference code reads."""

from typing import Any, NoReturn

from lightning_cfg.errors import GraphError
from lightning_cfg.reflection.codes import format_omission


class OmittedValue:
    """Raises an error that names the attribute on every use, so that the model cannot compute without it.

    Args:
        path: The attribute's path in the model.
        code: The omission code of the original value.
    """

    def __init__(self, path: str, code: str) -> None:
        self._arguments = (path, code)

    def __repr__(self) -> str:
        return f"OmittedValue{self._arguments!r}"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # `copy`, `pickle` and torch probe for optional protocols.
            raise AttributeError(name)
        self._raise_error()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        arguments = [*args, *(kwargs or {}).values()]
        items = [item for value in arguments for item in (value if type(value) in (list, tuple) else [value])]
        placeholder: OmittedValue = next(item for item in items if type(item) is cls)
        placeholder._raise_error()

    def _raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        path, code = self._arguments
        raise GraphError(
            f"The model reads {path}, which was {format_omission(code)} and is not stored in checkpoints. "
            "Assign it after loading, or keep a copy in a buffer if it is part of the model."
        )

    __array__ = __bool__ = __call__ = __contains__ = __getitem__ = __iter__ = __len__ = _raise_error
    __add__ = __matmul__ = __mul__ = __neg__ = __pow__ = __sub__ = __truediv__ = __float__ = _raise_error
    __radd__ = __rmatmul__ = __rmul__ = __rsub__ = __rtruediv__ = __setitem__ = _raise_error
