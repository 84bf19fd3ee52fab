"""GPU tests. On Python 3.12, this module supplies the newer names that the package uses."""

import builtins
import functools
import inspect
import sys
import types

if not hasattr(builtins, "frozendict"):
    _signature = inspect.signature
    inspect.signature = lambda *args, annotation_format=None, **kwargs: _signature(*args, **kwargs)
    sys.modules["annotationlib"] = types.ModuleType("annotationlib")
    sys.modules["annotationlib"].Format = types.SimpleNamespace(VALUE=1, FORWARDREF=3, STRING=4)
    builtins.frozendict = type("frozendict", (dict,), {"__module__": "builtins"})
    builtins.sentinel = type("sentinel", (), {"__module__": "builtins"})
    functools.Placeholder = object()
