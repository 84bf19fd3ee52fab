"""Select the built-in handler for a class."""

import dataclasses
from typing import Any

from lightning_cfg.graph.handlers import arrays, functions, libraries, objects, type_expressions, values
from lightning_cfg.graph.handlers.runtime_objects import get_runtime_code
from lightning_cfg.reflection.handler_results import Omitted
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import get_mro_names

# These would lose the type of a subclass, so they apply only to the class itself.
_EXACT_HANDLERS: dict[str, Handler] = {**values.EXACT_HANDLERS, "numpy.ndarray": arrays.serialize_array}
_INHERITED_HANDLERS: dict[str, Handler] = {
    **values.INHERITED_HANDLERS,
    **arrays.HANDLERS,
    **functions.HANDLERS,
    **libraries.HANDLERS,
    **type_expressions.HANDLERS,
}


def select_builtin_handler(cls: Any, is_module_state: bool) -> Handler:
    """Return the handler for instances of ``cls``. ``is_module_state`` says whether a module holds them."""
    if code := get_runtime_code(cls):
        return lambda target: Omitted(code)
    mro_names = get_mro_names(cls)
    if mro_names[0] in _EXACT_HANDLERS:
        return _EXACT_HANDLERS[mro_names[0]]
    handlers = _INHERITED_HANDLERS | (libraries.MODULE_STATE_HANDLERS if is_module_state else {})
    if handler := next(filter(None, map(handlers.get, mro_names)), None):
        return handler
    if objects.is_plain_named_tuple(cls) and not type_expressions.is_generated_tuple_class(cls):
        return objects.serialize_named_tuple
    if issubclass(cls, dict):
        return objects.serialize_dict_subclass
    if dataclasses.is_dataclass(cls):
        return objects.serialize_dataclass
    return objects.serialize_by_protocol
