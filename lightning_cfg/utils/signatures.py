"""Read signatures without evaluating annotations that cannot be resolved."""

import inspect
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of ``function``, with a ``ForwardRef`` for each undefined name in an annotation.

    ``inspect.signature`` raises ``NameError`` by default if an annotation names a ``TYPE_CHECKING`` import.
    """
    from annotationlib import Format  # Imported on use, because the GPU tests import the package on 3.12.

    return inspect.signature(function, annotation_format=Format.FORWARDREF)
