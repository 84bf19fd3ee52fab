"""The registry of user-defined handlers and decomposers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from lightning_cfg.reflection.handler_results import Composed

type Handler = Callable[..., Any]


class Decomposer(ABC):
    """Converts instances of one exact type to recordable data and back.

    Example::

        @register_decomposer
        class IntervalDecomposer(Decomposer):
            def supported_type(self):
                return Interval

            def decompose(self, target):
                return [target.low, target.high]

            def recompose(self, data):
                return Interval(*data)
    """

    @abstractmethod
    def supported_type(self) -> type:
        """Return the type that this decomposer handles. A class attribute of this name also works."""

    @abstractmethod
    def decompose(self, target: Any) -> Any:
        """Return a recordable value, such as a dict of numbers and tensors, that represents ``target``."""

    @abstractmethod
    def recompose(self, data: Any) -> Any:
        """Return the instance that ``data``, a result of ``decompose``, represents."""


class PredicateDispatch:
    """A function that calls the first registered handler whose predicate accepts the argument.

    Args:
        default: The handler for an argument that no predicate accepts. If None, that argument is returned.

    Attributes:
        handlers: Each predicate and its handler, in the order of registration.
        classes: The classes given to ``register_class``. Files may construct them without ``trusted=``.
        decomposers: The registered decomposers, by type.

    Example::

        negate = PredicateDispatch()
        negate.register_class(int)(lambda number: -number)
        assert (negate(2), negate("a")) == (-2, "a")
    """

    def __init__(self, default: Handler | None = None) -> None:
        self.default = default
        self.handlers: list[tuple[Callable[[Any], Any], Handler]] = []
        self.classes: set[type] = set()
        self.decomposers: dict[type, Decomposer] = {}

    def register[H: Handler](self, predicate: Callable[[Any], Any]) -> Callable[[H], H]:
        """Register a handler for the objects that satisfy a predicate.

        Args:
            predicate: Returns a true value for each object that the handler accepts.

        Returns:
            A decorator that registers the handler and returns it unchanged.
        """

        def add_handler(handler: H) -> H:
            self.handlers.append((predicate, handler))
            return handler

        return add_handler

    def register_class[H: Handler](self, cls: type) -> Callable[[H], H]:
        """Register a handler for a class.

        Args:
            cls: The handler accepts instances of this class and of its subclasses.

        Returns:
            A decorator that registers the handler and returns it unchanged.
        """
        self.classes.add(cls)
        return self.register(lambda target: isinstance(target, cls))

    def register_decomposer(self, decomposer: Decomposer) -> None:
        """Register ``decomposer`` for its supported type."""
        supported_type: Any = decomposer.supported_type
        cls = supported_type if isinstance(supported_type, type) else supported_type()
        self.decomposers[cls] = decomposer
        self.register(lambda target: type(target) is cls)(
            lambda target: Composed(cls, self.decomposers[cls].decompose(target))
        )

    def find_handler(self, target: Any) -> Handler | None:
        """Return the first handler whose predicate accepts ``target``, or None."""
        return next((handler for predicate, handler in self.handlers if predicate(target)), None)

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the handler for ``target`` with all arguments, and return its result."""
        handler = self.find_handler(target)
        if handler is None or type(target) in self.decomposers:
            handler = self.default
        return target if handler is None else handler(target, *args, **kwargs)


#: The registry that is public as `to_config`.
registry = PredicateDispatch()
